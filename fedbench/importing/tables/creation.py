"""Making a definition from a user's tables and options, or refusing with all the doubts about them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from fedbench.columns import Column
from fedbench.datasets.tabular import TabularDataset
from fedbench.importing.tables import files, inference, loading, review, target_inference, unknowns
from fedbench.importing.tables.definition import NO_IDS, Definition, check_roles
from fedbench.importing.tables.doubts import Doubts
from fedbench.importing.tables.target import UNREAD
from fedbench.reading.remedies import as_option
from fedbench.reading.report import quoted
from fedbench.utils import limits
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user says of the tables, by the names of `new_benchmark`."""

    outcome: target_inference.Request
    site: str | None
    patient: str | None
    columns: Sequence[str]
    ignore: Sequence[str]
    missing: Sequence[str]
    keep: Sequence[str]
    references: Sequence[str]
    reading: Mapping[str, str | None]
    """The sheet, the encoding and the decimal mark."""


def define(name: str, data: Path, choices: Choices, fewest_patients: int) -> tuple[Definition, TabularDataset]:
    """The definition of the tables at `data`, and their dataset."""
    request, site, doubts = choices.outcome, choices.site, Doubts()
    ids = None if choices.patient == NO_IDS else choices.patient
    roles = [role for role in (*request.headers, request.start, site, ids) if role is not None]
    check_roles(*roles)
    check_width = None if choices.columns else partial(inference.check_width, len(roles) + len(choices.ignore))
    with doubts.gathered():
        tables = files.read_tables(data, site, request.headers, **choices.reading, check_headers=check_width)
        headers = files.headers_of(tables.values())
        codes = unknowns.declared(choices.missing, headers.values())
        tables = unknowns.emptied(tables, codes)
        sites = files.site_rows(tables, site, request.headers, request.kind)
        taken = {header for table in tables.values() for role in roles if (header := files.role_header(table, role))}
        taken |= {
            files.required_header(table, role) for table in tables.values() for role in (request.start, ids) if role
        }
        features = inference.feature_names(tables.values(), taken, choices.columns, choices.ignore)
        keep = tuple(inference.full_name(one, headers) for one in choices.keep)
        target = UNREAD
        with doubts.noting():
            target = target_inference.infer_target(request, sites)
        outputs = target.outcome.outputs if target.outcome else 1
        limits.check_model_columns(len(features), outputs)
        columns = inference.infer_columns(sites, features, bool(choices.columns), keep, doubts)
        limits.check_model_columns(sum(len(one.levels[1:] or [1]) + one.may_be_unknown for one in columns), outputs)
        if doubts.found and not columns:
            raise FedbenchError(doubts.found[0])
        definition = Definition(
            name=name,
            data=data,
            target=target,
            columns=tuple(_as_chosen(columns, choices.references, codes, features)),
            site=site,
            patient=choices.patient,
            missing=tuple(choices.missing),
            keep=keep,
            **choices.reading,  # type: ignore[arg-type]
        )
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
    numbers = pd.concat(rows.frames).drop(columns=list(target.names)).select_dtypes(float)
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
    rows: loading.Rows, definition: Definition, sites: Mapping[str, files.SiteRows], fewest: int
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
