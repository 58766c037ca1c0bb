"""Applying a schema to a file."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedbench.reading.cells import (
    MISSING,
    Ambiguous,
    Cell,
    Changed,
    Labelled,
    Notation,
    UnclearMark,
    Unreadable,
    Value,
    text_of,
    tidy,
)
from fedbench.reading.file_table import FileTable
from fedbench.reading.headers import Match, check_mapping, match_headers, needs_met
from fedbench.reading.layout import Layout, find_layout
from fedbench.reading.ledger import PATIENT, KeptRows, is_widespread
from fedbench.reading.mapping import FileMapping, value_key
from fedbench.reading.remedies import Unsettled, toml_key, unclear_mark
from fedbench.reading.report import Action, Report, quoted
from fedbench.reading.schema import Field, Schema
from fedbench.reading.sources import grids_of
from fedbench.reading.table import collect
from fedbench.utils.errors import FedbenchError


class Harmonized(NamedTuple):
    frame: pd.DataFrame
    """A row for each patient, indexed by the number of the file's row that it came from."""
    report: Report


def apply_schema(
    path: Path,
    schema: Schema,
    mapping: FileMapping | None = None,
    layout: Layout | None = None,
    whole_rows: bool = False,
) -> Harmonized:
    """Harmonize a file. `layout` is for files without a header. With `whole_rows`, no row may end early."""
    mapping = mapping or FileMapping()
    check_mapping(schema, mapping)
    try:
        return _harmonized(path, schema, mapping, layout, whole_rows)
    except Unsettled as error:
        raise FedbenchError(error.with_remedy(mapping.remedy)) from error


def _harmonized(
    path: Path, schema: Schema, mapping: FileMapping, layout: Layout | None, whole_rows: bool
) -> Harmonized:
    if layout is None:
        layout = find_layout(path, grids_of(path, mapping.sheet, mapping.encoding), partial(needs_met, schema, mapping))
    matches = match_headers(str(path), schema, mapping, layout.headers)
    positions = {match.position for found in matches.values() for match in found}
    levels = {match.position: schema.fields[name].levels for name, found in matches.items() for match in found}
    table = collect(path, layout, positions, mapping.decimal, whole_rows, schema.every_row, levels)
    del layout  # It holds a whole workbook.

    columns = {name: tuple(table.headers[match.position] for match in found) for name, found in matches.items()}
    frame = pd.DataFrame(index=pd.Index(table.rows, name="row"))
    ledger = KeptRows(table.source, frame, columns, list(table.notes), list(table.findings))
    if unused := [header for position, header in enumerate(table.headers) if header and position not in positions]:
        ledger.notes.append(f"Columns not used: {quoted(unused)}.")
    for item in schema.plan:
        if isinstance(item, Field):
            _read_field(ledger, table, item, matches.get(item.name, ()), mapping.values.get(item.name, {}))
        else:
            item(ledger)

    not_data = sum(len(finding.rows) for finding in table.findings if finding.action == "dropped")
    report = Report(
        table.source,
        len(table.rows) + not_data,
        len(ledger.frame),
        {name: headers for name, headers in columns.items() if headers},
        tuple(ledger.notes),
        tuple(ledger.findings),
    )
    if ledger.frame.empty:
        causes = ", ".join(f"{count:,} ({reason})" for reason, count in report.counts().items())
        raise FedbenchError(f"{table.source} has no patient left. Every row was dropped: {causes}.")
    return Harmonized(ledger.frame[list(schema.output)].astype(dict.fromkeys(schema.whole_numbers, "int64")), report)


def _read_field(
    ledger: KeptRows, table: FileTable, field: Field, matches: Sequence[Match], replacements: Mapping[str, str]
) -> None:
    ledger.frame[field.name] = np.nan
    for match in matches:
        notation = replace(table.notation(match.position), factor=match.factor, units=field.factors)
        if match.factor != 1:
            ledger.notes.append(
                f"{table.headers[match.position]!r} was multiplied by {match.factor:.6g}, for its unit."
            )
        values = _read_column(ledger, table, match.position, _Interpreter(field, notation, replacements))
        earlier = ledger.frame[field.name]
        ledger.frame[field.name] = np.fmax(earlier, values) if field.several == "highest" else earlier.fillna(values)
    if field.levels:
        codes = ledger.frame[field.name].fillna(-1).to_numpy(dtype=int)
        ledger.frame[field.name] = pd.Categorical.from_codes(codes, field.levels, ordered=field.ordered)


@dataclass(frozen=True)
class _Interpreter:
    field: Field
    notation: Notation
    replacements: Mapping[str, str]

    def __call__(self, cell: Cell) -> Value | Changed:
        text = tidy(text_of(cell))
        if self.replacements and (key := value_key(text)) in self.replacements:
            read = self._read(self.replacements[key], exact=True)
            return Changed(read.value if isinstance(read, Changed) else read, "replaced, as the mapping file says")
        if isinstance(cell, Labelled):
            # 1 = no, 2 = yes can only be read by its labels; 4 = "likely cancer" only by its code.
            with suppress(Unreadable):
                return self(cell.label)
        return self._read(text, exact=not isinstance(cell, str))

    def _read(self, text: str, exact: bool) -> Value | Changed:
        if text in MISSING and text not in map(tidy, self.field.levels):
            return None
        return self.field.read(text, replace(self.notation, decimal=".") if exact else self.notation)


def _read_column(ledger: KeptRows, table: FileTable, position: int, interpret: _Interpreter) -> pd.Series:
    """The column's values as floats, for the rows that are still kept after its unreadable cells are dealt with."""
    field, column = interpret.field, table.columns[position]
    codes = pd.Series(column.codes, table.rows).loc[ledger.frame.index]
    values = np.full(len(column.distinct), np.nan)
    numbering = {level: number for number, level in enumerate(field.levels)}
    remarks: dict[tuple[Action, str], list[int]] = defaultdict(list)
    faults: dict[int, Unreadable] = {}
    for code in codes.unique().tolist():
        try:
            value: Any = interpret(column.distinct[code])
        except Unreadable as error:
            faults[code] = error.with_traceback(None)
            remarks["dropped", f"the cell {error}"].append(code)
            continue
        if isinstance(value, Changed):
            remarks["changed", value.reason].append(code)
            value = value.value
        if isinstance(value, str):
            value = numbering[value] if field.levels else numbering.setdefault(value, len(numbering))
        values[code] = np.nan if value is None else value

    faulty = codes.isin(list(faults))
    too_many = is_widespread(faulty)
    fatal = [code for code in faults if too_many or not field.lenient or isinstance(faults[code], Ambiguous)]
    if fatal:
        fault, cell = faults[fatal[0]], quoted([text_of(column.distinct[fatal[0]])])
        if isinstance(fault, UnclearMark):
            where = f"{ledger.source}, row {(codes == fatal[0]).idxmax()}"
            raise unclear_mark(f"{where}: {cell} in column {table.headers[position]!r} {fault}.")
        advice = f"Correct it, or say what it means below [values.{toml_key(field.name)}] in a mapping file."
        if too_many and field.lenient:
            advice = "Too many cells are like it. Check the column and its unit; a mapping file can give either."
        advice = "" if isinstance(fault, Ambiguous) else f" {advice}"
        ledger.refuse(codes.isin(fatal), f"{cell} in column {table.headers[position]!r} {fault}.{advice}")

    affected = ledger.frame[PATIENT][faulty].dropna() if PATIENT in ledger.frame else ()
    for (action, reason), members in remarks.items():
        left = codes.loc[ledger.frame.index]
        hit = left.isin(members)
        ledger.record(action, hit, reason, field.name, [text_of(column.distinct[code]) for code in left[hit]])
    if len(affected):
        # The row that was lost may have been the patient's worst lesion.
        ledger.record("dropped", ledger.frame[PATIENT].isin(affected), "another row of this patient was dropped")
    return pd.Series(values[codes.loc[ledger.frame.index]], ledger.frame.index)
