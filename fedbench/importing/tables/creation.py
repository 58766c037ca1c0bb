"""Making a definition from a user's tables and options, or refusing with all the doubts about them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from fedbench.columns import Column
from fedbench.datasets.tabular import TabularDataset
from fedbench.importing.tables import files, inference, loading, review, target_inference, unknowns
from fedbench.importing.tables.definition import Definition, Settings
from fedbench.importing.tables.doubts import Doubts
from fedbench.importing.tables.target import UNREAD
from fedbench.reading.remedies import as_option
from fedbench.reading.report import quoted
from fedbench.utils import limits
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log


def define(
    name: str,
    data: Path,
    settings: Settings,
    request: target_inference.OutcomeOptions,
    chosen: Sequence[str],
    ignore: Sequence[str],
    references: Sequence[str],
    fewest_patients: int,
) -> tuple[Definition, TabularDataset]:
    """Return the definition of the tables at `data`, and their dataset. `chosen` are the features, if not all."""
    roles, doubts = settings.roles_with(request.headers, request.start), Doubts()

    def check_width(headers: Sequence[str]) -> None:
        limits.check_model_columns(len(chosen) or sum(map(bool, headers)) - len(roles) - len(ignore))

    with doubts.gathered():
        sites = loading.sites_of(data, settings, request.headers, request.kind, check_headers=check_width)
        tables = files.tables_of(sites)
        headers = files.headers_of(tables)
        codes = unknowns.declared(settings.missing, headers.values())
        find = {role: files.role_header if role in request.headers else files.required_header for role in roles}
        taken = {header for table in tables for role in roles if (header := find[role](table, role))}
        features = inference.feature_names(tables, taken, chosen, ignore)
        keep = tuple(inference.full_name(one, headers) for one in settings.keep)
        target = UNREAD
        with doubts.noting():
            target = target_inference.infer_target(request, sites)
        outputs = target.outcome.outputs if target.outcome else 1
        limits.check_model_columns(len(features), outputs)
        columns = inference.infer_columns(sites, features, bool(chosen), keep, doubts)
        limits.check_model_columns(sum(len(one.levels[1:] or [1]) + one.may_be_unknown for one in columns), outputs)
        if doubts.found and not columns:
            raise FedbenchError(doubts.found[0])
        columns = tuple(_as_chosen(columns, references, codes, features))
        definition = Definition(name=name, data=data, target=target, columns=columns, **vars(settings))
        rows = loading.read_rows(definition, sites, doubts)
        if not doubts.found:
            files.check_site_count(len(rows.frames), data)
        doubts.extend(_too_small(rows, definition, sites, fewest_patients))
        doubts.extend(loading.doubts_about(definition, sites, rows, as_option))
    # As a warning, because Python shows no lower level unless asked, and a wrong mapping spoils every result.
    for counts in target_inference.counts_by_site(target, sites):
        log.warning("%s", counts)
    definition = _with_gaps(definition, rows.frames)
    dataset = loading.dataset_of(definition, rows)
    numbers = pd.concat(dict(dataset)).drop(columns=list(target.names)).select_dtypes(float)
    for notice in (*review.twins(numbers), *review.uneven_columns(dataset)):
        log.warning("%s", notice)
    return definition, dataset


def _as_chosen(
    columns: Sequence[Column], references: Sequence[str], codes: Sequence[tuple[str, str]], features: Sequence[str]
) -> Iterator[Column]:
    """A column with a declared code may be unknown, even if these tables never use the code."""
    levels = unknowns.assignments(references, features, "--reference")
    for column in columns:
        for name, level in levels:
            column = inference.with_reference(column, level) if files.is_among(name, [column.name]) else column
        has_code = files.is_among(column.name, [name for name, _ in codes])
        yield dataclasses.replace(column, may_be_unknown=column.may_be_unknown or has_code)


def _with_gaps(definition: Definition, frames: files.Frames) -> Definition:
    """A site may have recorded a column only in rows that were left out."""
    everywhere = set.intersection(*(set(frame.columns) for frame in frames.values()))
    columns = (
        one if one.name in everywhere else dataclasses.replace(one, may_be_unknown=True) for one in definition.columns
    )
    return dataclasses.replace(definition, columns=tuple(columns))


def _too_small(
    rows: loading.Rows, definition: Definition, sites: Mapping[str, files.RowsOfSite], fewest: int
) -> Iterator[str]:
    for site, frame in rows.frames.items():
        count = len(set(rows.patient_ids[site])) if rows.patient_ids else len(frame)
        if count < fewest:
            cause = (
                f"Each site needs at least {fewest} patients with a known outcome, and {quoted([site])} has {count}."
            )
            if definition.site is None:
                yield f"{cause} Add its rows to another site's table, or remove {sites[site].table.source}."
            else:
                leave_out = as_option("missing", f"{definition.site}={site}")
                yield f"{cause} Give its rows another site's name, or to leave them out, {leave_out}."
    for name, header in definition.target.measured.items():
        if len({value for frame in rows.frames.values() for value in frame[name].dropna().unique()}) == 1:
            yield f"Every patient has the same {header!r}, so there is nothing to predict."
