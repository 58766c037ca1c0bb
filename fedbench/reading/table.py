"""Reading the rows below a file's header, less those that hold no data."""

import csv
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableSequence, Sequence
from itertools import count, islice
from pathlib import Path

import numpy as np

from fedbench.reading import summaries
from fedbench.reading.cells import Cell, ColumnCells, text_of, tidy
from fedbench.reading.file_table import FileTable
from fedbench.reading.layout import Layout, Score, find_layout
from fedbench.reading.report import Action, RowFinding
from fedbench.reading.sources import CellGrid, Row, check_shape, grids_of
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import progress_bar

CHUNK_ROWS = 512
_DASHES = frozenset(("", "-", "--", "---", "–", "—"))
_REMARK = re.compile(r"[*#`].*|.*[^\W\d]{2}\W* \W*\w.*", re.DOTALL)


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
