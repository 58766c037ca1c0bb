"""One hospital's table, read for a benchmark that is already defined, with the checks that defined it."""

import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from fedbench.columns import LABEL, Column
from fedbench.importing.tables import files, labels, loading, unknowns
from fedbench.importing.tables.definition import NO_IDS, Definition, of_reading
from fedbench.importing.tables.doubts import LISTS, Doubts, in_file
from fedbench.importing.tables.target import FlagWords, code_of
from fedbench.reading.cells import (
    Cell,
    Notation,
    Unreadable,
    identifier,
    parse_number,
    text_of,
    tidy,
)
from fedbench.reading.file_table import FileTable
from fedbench.reading.headers import check_mapping, match_headers, needs_met
from fedbench.reading.mapping import FileMapping, MappingSource, entries_of, read_mapping
from fedbench.reading.report import Report, RowFinding, quoted
from fedbench.reading.schema import Field, Schema
from fedbench.reading.sources import grids_of
from fedbench.reading.table import table_in
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError

if TYPE_CHECKING:
    from fedbench.outcomes.base import Outcome

_PATIENT = "patient"
_EVENT = FlagWords(("1:DECEASED",), ("0:LIVING",))


class SiteTable(NamedTuple):
    frame: pd.DataFrame
    """The rows that have an outcome, by row number, in every column that was asked for. Gaps stay unknown."""
    patient_ids: np.ndarray | None
    report: Report
    times: np.ndarray | None
    """When each row was recorded, if the benchmark is split by that."""


class _Answers(msgspec.Struct):
    """The entries of a mapping file that settle doubts, as the options of the same names do."""

    missing: list[str] = []
    keep: list[str] = []
    positive: list[str] = []
    negative: list[str] = []


def read_site(
    path: Path,
    columns: tuple[Column, ...],
    outcome: "Outcome",
    reading: Mapping[str, Any] | None,
    mapping: MappingSource = None,
    silo: str | None = None,
    any_columns: bool = False,
    **options: str | None,
) -> SiteTable:
    """The hospital's rows, or one refusal with all the doubts about them.

    `reading` is `Definition.reading`. Without it, the outcome's columns have their own names, and hold 0/1 or yes/no.
    Of a table with several sites' rows, those of `silo` are taken. With `any_columns`, a file needs only one of
    `columns`, and no IDs or times. `options` are those of `read_mapping`.
    """
    entries = entries_of(mapping)
    answers = schema.parse({key: entries.pop(key) for key in LISTS if key in entries}, _Answers, "The mapping file")
    stated = read_mapping(entries, **options)
    doubts = Doubts(lambda name, value: stated.remedy(name, value) if name in options else in_file(None, name, value))
    with doubts.gathered():
        defined = of_reading(reading or _usual_reading(outcome), columns)
        grids = grids_of(path, stated.sheet, stated.encoding)
        table = table_in(path, grids, stated.decimal, score=partial(needs_met, _schema(defined, stated), stated))
        definition = _answered(defined, table, stated, answers, any_columns)
        table, sources = _mapped(table, definition, stated, any_columns)
        named = [*filter(None, table.headers), *definition.used]
        table = _rows_of(silo, unknowns.emptied(table, unknowns.declared(definition.missing, named)), defined.site)
        sites = {silo or path.stem: files.rows_at(table, np.arange(len(table.rows)))}
        rows = loading.read_rows(definition, sites, doubts)
        doubts.extend(loading.doubts_about(definition, sites, rows, doubts.remedy))
    (frame,), findings = rows.frames.values(), tuple(rows.findings[table])
    if frame.empty:
        raise FedbenchError(f"{table.source} has no row with an outcome.")
    dropped = sum(len(finding.rows) for finding in findings if finding.action == "dropped")
    unused = [header for header in table.headers if header and header not in sources]
    lacking = ", ".join(name for name in definition.used if name not in sources)
    notes = (
        *table.notes,
        *[f"Columns not used: {quoted(unused)}."] * bool(unused),
        *[f"No column for {lacking}, which is taken as unknown in every row."] * bool(lacking),
    )
    report = Report(table.source, len(frame) + dropped, len(frame), sources, notes, findings)
    absent = {column.name: _unknown(column, frame.index) for column in columns if column.name not in frame}
    frame = frame.assign(**absent)[[*(column.name for column in columns), *definition.target.names]]
    patient_ids, times = (next(iter(own.values())) if own else None for own in (rows.patient_ids, rows.times))
    return SiteTable(frame, patient_ids, report, times)


def _usual_reading(outcome: "Outcome") -> dict[str, Any]:
    names, words = [column.name for column in outcome.columns], {"positive": ["1"], "negative": ["0"]}
    by_kind: dict[str, dict[str, Any]] = {
        "binary": {"label": LABEL, **words},
        "classes": {"label": LABEL, "classes": list(outcome.columns[0].levels)},
        "labels": {"labels": dict.fromkeys(names, words)},
        "survival": {"time": names[0], "event": names[-1], **words},
    }
    kind = outcome.name if outcome.name in by_kind else "number"
    return {"outcome": kind, **by_kind.get(kind, {"label": LABEL})}


def _schema(
    definition: Definition, stated: FileMapping, any_columns: bool = False, table: FileTable | None = None
) -> Schema:
    """Return the definition's columns as fields. A row of units may have added to a role's header in `table`."""
    target, features = definition.target, tuple(column.name for column in definition.columns)
    longer = {name: header for name in definition.roles if table and (header := files.role_header(table, name))}
    fields = tuple(
        Field(name, identifier, (longer[name],) if longer.get(name, name) != name else ()) for name in definition.used
    )
    groups = [features] * any_columns + [target.headers] * (target.kind == "labels")
    optional = {*(name for group in groups for name in group), *stated.columns.keys() & features}
    return Schema("study", fields, (*((name,) for name in definition.used if name not in optional), *groups), ())


def _answered(
    defined: Definition, table: FileTable, stated: FileMapping, answers: _Answers, any_columns: bool
) -> Definition:
    """The definition for this table, which may call the outcome by its name in the dataset, `label`."""
    target = defined.target
    first, mapped = target.headers[0], {*stated.columns, *stated.values}
    only_label = first not in mapped and not files.role_header(table, first) and files.role_header(table, LABEL)
    if target.names == (LABEL,) and (LABEL in mapped or only_label):
        coded = {LABEL: target.codings[first]} if target.codings else {}
        target = dataclasses.replace(target, headers=(LABEL,), codings=coded)
    codings = {}
    for header, coding in target.codings.items():
        renamed = header in stated.values or header not in defined.target.headers
        coding = labels.with_usual_words(coding, always=renamed)
        if target.kind == "survival" and "1" in coding.positive:
            coding = FlagWords(coding.positive + _EVENT.positive, coding.negative + _EVENT.negative)
        codings[header] = FlagWords((*coding.positive, *answers.positive), (*coding.negative, *answers.negative))
    patient = defined.patient
    if _PATIENT in stated.columns and not files.is_among(_PATIENT, [column.name for column in defined.columns]):
        patient = (defined.id_column or _PATIENT) if stated.columns[_PATIENT] else NO_IDS
    elif any_columns and patient and patient not in stated.columns and not files.role_header(table, patient):
        patient = None
    return dataclasses.replace(
        defined,
        split_at=None if any_columns else defined.split_at,
        target=dataclasses.replace(target, codings=codings),
        site=None,
        patient=patient,
        missing=(*defined.missing, *answers.missing),
        keep=(*defined.keep, *answers.keep),
    )


def _mapped(
    table: FileTable, definition: Definition, stated: FileMapping, any_columns: bool
) -> tuple[FileTable, dict[str, tuple[str, ...]]]:
    """Return the table under the definition's names and with the mapping's values, and the header of each name."""
    given = dict(stated.columns)
    if _PATIENT not in definition.used and (ids := given.pop(_PATIENT, None)) and definition.id_column:
        given[definition.id_column] = ids
    stated, wanted = dataclasses.replace(stated, columns=given), _schema(definition, stated, any_columns, table)
    check_mapping(wanted, stated)
    matches = {
        name: found[0] for name, found in match_headers(table.source, wanted, stated, table.headers).items() if found
    }
    if len(names := {match.position: name for name, match in matches.items()}) < len(matches):
        raise FedbenchError(f"{table.source} has one column for two of the study's. Name each in a mapping file.")
    passed_over = {header for name in definition.used for header in table.headers_like(name)}
    headers = (names.get(place, "" if header in passed_over else header) for place, header in enumerate(table.headers))
    mapped = dataclasses.replace(table, headers=tuple(headers))
    for name, (place, factor) in matches.items():
        if name in stated.values:
            mapped = mapped.replaced(place, partial(_meant, stated.values[name]), "replaced, as the mapping file says")
        if factor != 1:
            scaled = partial(_scaled, factor, table.notation(place))
            mapped = mapped.replaced(place, scaled, f"multiplied by {factor:.6g}, for its unit")
    return mapped, {name: (table.headers[match.position],) for name, match in matches.items()}


def _meant(replacements: Mapping[str, str], cell: Cell) -> Cell | None:
    """Return the mapping's value for a cell. It writes numbers with a point, whatever the table's decimal mark."""
    new = replacements.get(code_of(text_of(cell)))
    return float(new) if new and re.fullmatch(r"-?\d+\.\d+", new) else new


def _scaled(factor: float, notation: Notation, cell: Cell) -> float | None:
    """Return a number in the study's unit. Any other cell stays, to be taken as unknown or refused."""
    with suppress(Unreadable):
        number = cell if isinstance(cell, float) else parse_number(tidy(text_of(cell)), notation)
        return float(f"{number * factor:.12g}")
    return None


def _rows_of(silo: str | None, table: FileTable, site: str | None) -> FileTable:
    """The table without the rows that its column `site` gives to other sites."""
    if silo is None or site is None or not (header := files.role_header(table, site)):
        return table
    ours = files.cells_of(table, header).fillna("").map(tidy).to_numpy() == tidy(silo)
    if ours.all() or not ours.any():
        return table
    return dataclasses.replace(
        table,
        rows=table.rows[ours],
        columns={place: column.of_rows(ours) for place, column in table.columns.items()},
        findings=(*table.findings, RowFinding("dropped", f"{site} is not {silo}", table.rows[~ours])),
    )


def _unknown(column: Column, index: pd.Index) -> pd.Series:
    values = pd.Series(np.nan, index)
    return values.astype(pd.CategoricalDtype(column.levels, column.kind == "ordinal")) if column.levels else values
