"""A file's table, cell for cell. Each column keeps its distinct cells once, so that each is interpreted once."""

import csv
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedbench.reading import cells, summaries, value_labels
from fedbench.reading.cells import Cell, ColumnCells, Labelled, Notation, text_of, tidy
from fedbench.reading.layout import Layout, Score, find_layout, with_one_unit
from fedbench.reading.remedies import Unsettled, unclear_mark
from fedbench.reading.report import Action, RowFinding, quoted
from fedbench.reading.sources import CellGrid, Row, check_shape, grids_of
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import progress_bar

CHUNK_ROWS = 512
_DASHES = frozenset(("", "-", "--", "---", "–", "—"))
_WHOLE = re.compile(r"-?[0-9]{1,30}|NA|")
_WITH_POINT = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]+)?|NA|")
_BAND = re.compile(r"\d+ ?[-–] ?\d+|\d+ ?\+|(?:[<>]=?|[≤≥]) ?\d+")
_MOST_BANDS = 10
"""So few values, of which some are ranges as in 0, 1-2 and 3+, are categories."""
_REMARK = re.compile(r"[*#`].*|.*[^\W\d]{2}\W* \W*\w.*", re.DOTALL)


@dataclass(frozen=True, eq=False)
class FileTable:
    """The rows below a file's header, less those that are empty or hold no data."""

    source: str
    headers: tuple[str, ...]
    columns: Mapping[int, ColumnCells]
    rows: np.ndarray
    """Each row's number, as a spreadsheet shows it."""
    notes: tuple[str, ...]
    findings: tuple[RowFinding, ...]
    separator: str | None
    decimal: str | None

    def notation(self, position: int) -> Notation:
        """The decimal mark is the one stated, or else the only one that the column, or failing that the file, uses."""
        if self.decimal:
            return Notation(self.decimal, stated=True)
        marks = self._marks[position] or self._all_marks or set("." * (self.separator == ","))
        return Notation(min(marks) if len(marks) == 1 else None)

    @cached_property
    def _marks(self) -> dict[int, set[str]]:
        return {position: cells.decimal_marks(column.distinct) for position, column in self.columns.items()}

    @cached_property
    def _all_marks(self) -> set[str]:
        return set().union(*self._marks.values())

    def headers_like(self, name: str) -> list[str]:
        """Return the headers that differ from `name` only in letter case, spaces or a repeated unit."""
        return self._headers_by_key.get(tidy(with_one_unit(name)), [])

    @cached_property
    def _headers_by_key(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for header in self.headers:
            found[tidy(with_one_unit(header))].append(header)
        return found

    def replaced(self, position: int, new: Callable[[Cell], Cell | None], reason: str) -> "FileTable":
        """Return the table with each cell of a column for which `new` has another, and a finding of those rows."""
        column = self.columns[position]
        others = list(map(new, column.distinct))
        if not (hit := np.array([other is not None for other in others])[column.codes]).any():
            return self
        distinct = [cell if other is None else other for cell, other in zip(column.distinct, others, strict=True)]
        findings = (*self.findings, RowFinding("changed", reason, self.rows[hit], self.headers[position]))
        return replace(self, columns={**self.columns, position: ColumnCells(distinct, column.codes)}, findings=findings)

    def frame(self, text: Collection[str] = ()) -> pd.DataFrame:
        """The table indexed by row number, with unknown cells missing.

        A column of numbers becomes floats. Any other stays text, as do those named in `text`, in which only an empty
        cell is missing. A column that is mostly numbers and holds something else is refused.
        """
        values = {}
        for position, column in self.columns.items():
            header = self.headers[position]
            if not header and not any(map(text_of, column.distinct)):
                continue
            header = header or f"column {position + 1}"
            if header in values:
                raise FedbenchError(f"{self.source} has two columns named {header!r}. Rename or delete one.")
            values[header] = self.column(position, as_text=header in text)
        return pd.DataFrame(values, index=pd.Index(self.rows, name="row"))

    def column(self, position: int, as_text: bool = False) -> pd.Series:
        """One column of `frame`."""
        column = self.columns[position]
        values = None if as_text else self._simple_numbers(position)
        if values is None:
            values = self._interpreted(position, as_text)
        return pd.Series(values[column.codes], pd.Index(self.rows, name="row"), name=self.headers[position])

    def _simple_numbers(self, position: int) -> np.ndarray | None:
        """Most columns need none of the rules for marks and groups, which take ten times as long."""
        distinct: list[Any] = self.columns[position].distinct
        simple = _WITH_POINT if self.notation(position).decimal == "." else _WHOLE
        if set(map(type, distinct)) != {str} or not all(map(simple.fullmatch, distinct)):
            return None
        return np.array([np.nan if cell in ("", "NA") else float(cell) for cell in distinct])

    def _interpreted(self, position: int, as_text: bool) -> np.ndarray:
        """The value of each distinct cell."""
        distinct = self.columns[position].distinct
        if not as_text:
            distinct = value_labels.scale_as_numbers(distinct)
        words = [cell.label if isinstance(cell, Labelled) else text_of(cell) for cell in distinct]
        if not as_text:
            words = ["" if tidy(word) in cells.MISSING else word for word in words]
        values = None if as_text else self._numbers(position, distinct, words)
        return np.array([word or np.nan for word in words], dtype=object) if values is None else values

    def _numbers(self, position: int, distinct: list[Cell], words: list[str]) -> np.ndarray | None:
        column, notation = self.columns[position], self.notation(position)
        numbers, faults = np.full(len(words), np.nan), {}
        for code, (cell, word) in enumerate(zip(distinct, words, strict=True)):
            try:
                if word:
                    numbers[code] = cells.parse_number(tidy(word), Notation(".") if type(cell) is float else notation)
            except cells.Unreadable as error:
                faults[code] = error
        if not faults:
            return numbers
        if len(words) <= _MOST_BANDS and all(_BAND.fullmatch(tidy(words[code])) for code in faults):
            return None
        faulty = np.isin(column.codes, list(faults))
        unsure = np.isin(column.codes, [code for code in faults if isinstance(faults[code], cells.Ambiguous)])
        if (faulty & ~unsure).sum() >= (np.isfinite(numbers[column.codes]) | unsure).sum():
            return None
        first = int(faulty.argmax())
        code = column.codes[first]
        where = f"{self.source}, row {self.rows[first]}, column {self.headers[position]!r}"
        cause = f"{where}: {quoted([words[code]])} {faults[code]}."
        if unsure[first]:
            raise unclear_mark(cause)
        cause += " The rest of the column is mostly numbers: correct the cell, or empty it."
        raise Unsettled(cause, "If it stands for unknown", "missing", f"{self.headers[position]}={words[code]}")


def read_table(
    path: str | Path,
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    check_headers: Callable[[Sequence[str]], None] | None = None,
) -> FileTable:
    """Read any table from CSV, TSV (either perhaps gzipped), a workbook, Parquet, SPSS, Stata, SAS or R.

    `check_headers` may refuse the table before its rows are read. `FileTable.frame` gives its values.
    """
    return table_in(Path(path), grids_of(Path(path), sheet, encoding), decimal, check_headers)


def table_in(
    path: Path,
    grids: Sequence[CellGrid],
    decimal: str | None,
    check_headers: Callable[[Sequence[str]], None] | None = None,
    score: Score | None = None,
) -> FileTable:
    """The table in the one of `grids` that fits best."""
    layout = find_layout(path, grids, score)
    if not layout.grid.named and not any(re.search(r"[^\W\d]", header) for header in layout.headers):
        raise FedbenchError(f"{path} has no header: its first full row holds only numbers. Add a row of column names.")
    if check_headers:
        check_headers(layout.headers)
    return collect(path, layout, None, decimal)


def collect(
    path: Path,
    layout: Layout,
    positions: Iterable[int] | None,
    decimal: str | None,
    whole_rows: bool = False,
    every_row: bool = False,
    levels: Mapping[int, Collection[str]] | None = None,
) -> FileTable:
    """Read the columns at `positions`, or all. `levels` are the words that each is known to hold.

    With `whole_rows`, a row that ends early is an error. With `every_row`, one of empty cells is a finding.
    """
    if decimal not in (None, ".", ","):
        raise FedbenchError(f"The decimal mark is '.' or ',', not {decimal!r}.")
    source = f"{path}, sheet {layout.grid.sheet!r}" if layout.grid.sheet else str(path)
    wanted = range(len(layout.headers)) if positions is None else sorted(set(positions))
    # The first column shows what a row that begins with `Total` is.
    gathered = {0, *wanted}
    distinct: dict[int, dict[Cell, int]] = {position: defaultdict(count().__next__) for position in gathered}
    codes = {position: array("i") for position in gathered}
    numbers = array("q")
    remarks: dict[tuple[Action, str], list[int]] = defaultdict(list)
    suspects: list[summaries.Suspect] = []
    rows = _data_rows(source, layout, whole_rows, every_row, numbers, remarks, suspects)
    with progress_bar(path.name, None, " rows", unit_scale=True) as bar:
        while chunk := list(islice(rows, CHUNK_ROWS)):
            check_shape(path, len(numbers), len(layout.headers))
            by_column = list(zip(*chunk, strict=True))
            for position in gathered:
                codes[position].extend(map(distinct[position].__getitem__, by_column[position]))
            bar.update(len(chunk))
    columns = {position: ColumnCells(list(distinct[position]), np.asarray(codes[position])) for position in gathered}
    kept = np.ones(len(numbers), dtype=bool)
    suspects = [one for one in suspects if tidy(str(one.word)) not in map(tidy, (levels or {}).get(one.column, ()))]
    if suspects and (places := summaries.summary_places(columns, suspects)):
        kept[places] = False
        columns = {position: column.of_rows(kept) for position, column in columns.items()}
        remarks["dropped", summaries.REASON] += [numbers[place] for place in places]
    if not kept.any():
        raise FedbenchError(f"{source} has no rows of data below its header.")
    return FileTable(
        source,
        layout.headers,
        {position: columns[position] for position in wanted},
        np.asarray(numbers)[kept],
        layout.notes,
        tuple(RowFinding(action, reason, np.sort(found)) for (action, reason), found in remarks.items()),
        layout.grid.separator,
        decimal,
    )


def _data_rows(
    source: str,
    layout: Layout,
    whole_rows: bool,
    every_row: bool,
    numbers: MutableSequence[int],
    remarks: dict[tuple[Action, str], list[int]],
    suspects: list[summaries.Suspect],
) -> Iterator[Row]:
    """The rows, padded to the header's width. `numbers`, `remarks` and `suspects` are filled on the way."""
    headers, named = list(layout.headers), layout.grid.named
    width, number = len(headers), 0
    try:
        for number, row in enumerate(layout.grid.rows(), 0 if named else 1):
            if number + named <= layout.skip:
                continue
            filled = len(row) - row.count("")
            first = next(filter(None, row), "")
            if filled <= 1 and not any(map(text_of, row)):
                if every_row and max(len(row), 1) >= min(width, 2):
                    remarks["dropped", "every cell is empty"].append(number)
                continue
            if not named and (reason := _not_data(row, headers, first, filled)):
                remarks["dropped", reason].append(number)
                continue
            if len(row) != width:
                _check_width(f"{source}, row {number},", row, width, whole_rows)
                if len(row) < width:
                    remarks["changed", "it ends early, so its last cells were taken as empty"].append(number)
                row = [*row, *[""] * width][:width]
            if not named and first in summaries.WORDS:
                suspects.append(summaries.Suspect(len(numbers), row.index(first), first))
            numbers.append(number)
            yield row
    except csv.Error as error:
        raise FedbenchError(
            f"{source}, row {number + 1}, has a stray or unclosed quote ({error}). Delete it."
        ) from error


def _not_data(row: Row, headers: list[str], first: Cell, filled: int) -> str | None:
    if first in summaries.WORDS and len(row) != len(headers) and filled <= len(headers) / 2:
        return summaries.REASON
    if first in _DASHES and _DASHES.issuperset(row):
        return "only dashes"
    if filled == 1 and len(headers) > 2:
        # Alone in a later column, a text such as `Gleason 4+3` is more likely data.
        in_front = not any(headers[: row.index(first)])
        if in_front and _REMARK.fullmatch(text_of(first)[:200]):
            return "a remark, not a patient"
    return "the header again" if row == headers else None


def _check_width(where: str, row: Sequence[Cell], width: int, whole_rows: bool) -> None:
    if any(map(text_of, row[width:])):
        raise FedbenchError(
            f"{where} has {len(row)} cells for {width} columns. "
            "A cell that holds the separator, such as a decimal comma, must stand in quotes."
        )
    if whole_rows and len(row) < width:
        raise FedbenchError(f"{where} has {len(row)} cells for {width} columns. The file may be truncated.")
