"""One hospital's table, read for a benchmark that is already defined, with the checks that defined it."""

import dataclasses
from collections.abc import Mapping, Sequence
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
from fedbench.importing.tables.doubts import LISTS, Doubts, in_mapping_file
from fedbench.importing.tables.target import Coding, code_of
from fedbench.reading.cells import Cell, Cells, key_of, text_of, tidy
from fedbench.reading.headers import naming_a_column, position_of
from fedbench.reading.layout import without_unit
from fedbench.reading.mapping import FileMapping, MappingSource, entries_of, read_mapping
from fedbench.reading.report import Finding, Report, quoted
from fedbench.reading.sources import grids_of
from fedbench.reading.table import Table, table_in
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError, unknown_name

if TYPE_CHECKING:
    from fedbench.outcomes.base import Outcome

_PATIENT = "patient"
_EVENT = Coding(("1:DECEASED",), ("0:LIVING",))


class SiteTable(NamedTuple):
    frame: pd.DataFrame
    """The rows that have an outcome, by row number, in every column that was asked for. Gaps stay unknown."""
    patient_ids: np.ndarray | None
    report: Report

    @property
    def rows_read(self) -> int:
        return self.report.rows_read

    @property
    def left_out(self) -> dict[str, int]:
        """The number of rows for each reason."""
        return self.report.counts()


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
    `columns`, and no IDs. `options` are those of `read_mapping`.
    """
    entries = entries_of(mapping)
    answers = schema.parse({key: entries.pop(key) for key in LISTS if key in entries}, _Answers, "The mapping file")
    stated = read_mapping(entries, **options)
    doubts = Doubts(lambda name, value: (stated.remedy if name in options else in_mapping_file)(name, value))
    with doubts.gathered():
        defined = of_reading(reading or _usual_reading(outcome), columns)
        grids = grids_of(path, stated.sheet, stated.encoding)
        table = table_in(path, grids, stated.decimal, score=partial(_columns_found, defined, stated))
        definition = _answered(defined, table, stated, answers)
        if any_columns and (ids := definition.id_column) and not (stated.columns or files.role_header(table, ids)):
            definition = dataclasses.replace(definition, patient=None)
        table, sources = _mapped(table, definition, stated)
        doubts.extend(_lacking(definition, table, stated, any_columns))
        named = [*filter(None, table.headers), *definition.used]
        (table,) = unknowns.emptied({"": table}, unknowns.declared(definition.missing, named)).values()
        table = _rows_of(silo, table, defined.site)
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
    return SiteTable(frame, next(iter(rows.patient_ids.values())) if rows.patient_ids else None, report)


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


def _columns_found(definition: Definition, stated: FileMapping, headers: Sequence[str]) -> int:
    wanted = {key_of(name) for name in (*definition.used, *(name for own in stated.columns.values() for name in own))}
    return len(wanted & {key_of(without_unit(header)) for header in headers} | wanted & set(map(key_of, headers)))


def _answered(defined: Definition, table: Table, stated: FileMapping, answers: _Answers) -> Definition:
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
            coding = Coding(coding.positive + _EVENT.positive, coding.negative + _EVENT.negative)
        codings[header] = Coding((*coding.positive, *answers.positive), (*coding.negative, *answers.negative))
    patient = defined.patient
    if _PATIENT in stated.columns and not files.is_among(_PATIENT, [column.name for column in defined.columns]):
        patient = (defined.id_column or _PATIENT) if stated.columns[_PATIENT] else NO_IDS
    return dataclasses.replace(
        defined,
        target=dataclasses.replace(target, codings=codings),
        site=None,
        patient=patient,
        missing=(*defined.missing, *answers.missing),
        keep=(*defined.keep, *answers.keep),
    )


def _position(table: Table, name: str, is_role: bool) -> int | None:
    """The place of the column with this name, in any case or punctuation. A feature must also have the same unit."""
    if header := (files.role_header if is_role else files.header_of)(table, name):
        return table.headers.index(header)
    alike = [place for place, header in enumerate(table.headers) if key_of(header) == key_of(name)]
    return alike[0] if len(alike) == 1 else None


def _mapped(table: Table, definition: Definition, stated: FileMapping) -> tuple[Table, dict[str, tuple[str, ...]]]:
    """The table under the definition's names and with the mapping's values, and the file's header for each name."""
    given = dict(stated.columns)
    if _PATIENT not in definition.used and (ids := given.pop(_PATIENT, None)) and definition.id_column:
        given[definition.id_column] = ids
    for name in (*given, *stated.units, *stated.values):
        if name not in definition.used:
            raise unknown_name("column in the mapping file", name, definition.used)
    places = {name: position_of(table.source, name, own[0], table.headers) for name, own in given.items() if own}
    if len(set(places.values())) < sum(map(len, given.values())):
        raise FedbenchError("In the mapping file, each name below [columns] takes one column, which no other has.")
    # The exact names first, so that a site that lacks `CD4-` does not give its `CD4+` for it.
    for name in sorted(definition.used, key=lambda name: not table.headers_like(name)):
        place = None if name in given else _position(table, name, name in definition.roles)
        if place is not None and place not in places.values():
            places[name] = place
    passed_over = {header for name in definition.used for header in table.headers_like(name)}
    headers = ["" if header in passed_over else header for header in table.headers]
    columns, findings = dict(table.columns), list(table.findings)
    for name, place in places.items():
        headers[place] = name
        if replacements := stated.values.get(name):
            old = columns[place]
            new = [replacements.get(code_of(text_of(cell)), cell) for cell in old.distinct]
            hit = np.array([one is not other for one, other in zip(new, old.distinct, strict=True)])[old.codes]
            columns[place] = Cells([_exact(*pair) for pair in zip(new, old.distinct, strict=True)], old.codes)
            findings += [Finding("changed", "replaced, as the mapping file says", table.rows[hit], name)] * bool(
                hit.any()
            )
    renamed = dataclasses.replace(table, headers=tuple(headers), columns=columns, findings=tuple(findings))
    for name in stated.units.keys() & places.keys():
        renamed = _converted(renamed, name, stated.units[name])
    return renamed, {name: (table.headers[places[name]],) for name in definition.used if name in places}


def _exact(new: Cell, old: Cell) -> Cell:
    """A mapping file writes numbers with a point, whatever the table's decimal mark."""
    with suppress(ValueError):
        if new is not old and np.isfinite(number := float(str(new))):
            return number
    return new


def _converted(table: Table, name: str, factor: str | float) -> Table:
    values = files.cells_of(table, name, numbers=True).to_numpy()
    if isinstance(factor, str) or not files.is_numeric(values):
        raise FedbenchError("In the mapping file, [units] takes a column of numbers, and a factor without quotes.")
    distinct, codes = np.unique(values, return_inverse=True)
    cells = Cells(["" if np.isnan(value) else float(f"{value * factor:.12g}") for value in distinct], codes)
    notes = (*table.notes, f"{name!r} was multiplied by {factor:.6g}, for its unit.")
    return dataclasses.replace(table, columns={**table.columns, table.headers.index(name): cells}, notes=notes)


def _lacking(definition: Definition, table: Table, stated: FileMapping, any_columns: bool) -> list[str]:
    """The doubt about features that the table lacks. Without its outcome, nothing more can be read."""
    target, features = definition.target, [column.name for column in definition.columns]
    needed = [name for name in definition.used if name not in features and name not in table.headers]
    if target.kind == "labels" and not set(target.headers) <= set(needed):
        needed = [name for name in needed if name not in target.headers]
    absent = [name for name in features if name not in table.headers]
    if any_columns and absent != features:
        absent = []
    if not (lacking := [*needed, *(name for name in absent if name not in stated.columns)]):
        return []
    has = quoted([header for header in table.headers if header])
    doubt = f"{table.source} has no column for {', '.join(lacking)}. It has {has}. {naming_a_column(lacking[0])}"
    if needed:
        raise FedbenchError(doubt)
    return [doubt]


def _rows_of(silo: str | None, table: Table, site: str | None) -> Table:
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
        findings=(*table.findings, Finding("dropped", f"{site} is not {silo}", table.rows[~ours])),
    )


def _unknown(column: Column, index: pd.Index) -> pd.Series:
    values = pd.Series(np.nan, index)
    return values.astype(pd.CategoricalDtype(column.levels, column.kind == "ordinal")) if column.levels else values
