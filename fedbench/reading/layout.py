"""Finding the table in a file: its sheet or separator, and its header below any title."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median_low

from fedbench.reading.cells import MISSING, key_of, text_of, tidy
from fedbench.reading.remedies import Unsettled
from fedbench.reading.report import quoted
from fedbench.reading.sources import CellGrid
from fedbench.utils.errors import FedbenchError

HEAD_ROWS = 100
_UNIT = re.compile(r"y|yrs?|years?|months?|days?|%|[cm]m[23]?|cc|ccm|ml|k?g|kgm2|mmhg|bpm|[nmup](?:g|mol)[md]?l")
_OTHER_UNIT = re.compile(r"[$€£¥]|eur|usd|° ?[cf]|(?:[x×]? ?10\^?\d+|[^\W\d]*)/[^\W\d][^ ]*")

Score = Callable[[Sequence[str]], int]
"""How many of the columns that the caller needs a row of headers has."""


@dataclass(frozen=True)
class Layout:
    grid: CellGrid
    headers: tuple[str, ...]
    skip: int
    """The number of rows before the data."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Candidate:
    grid: CellGrid
    head: list[list[str]]
    position: int
    score: int

    @property
    def fit(self) -> tuple[int, bool, float, int]:
        """The right separator cuts the header in pieces, and the rows below it in as many."""
        width, below = len(self.head[self.position]), [row for row in self.head[self.position :] if any(row)]
        return self.score, width > 1, Counter(map(len, below))[width] / len(below), width


def find_layout(path: Path, grids: Sequence[CellGrid], score: Score | None) -> Layout:
    candidates = [candidate for grid in grids if (candidate := _candidate(grid, score))]
    if not candidates:
        raise FedbenchError(f"{path} holds no table: it begins with a stray quote, or with {HEAD_ROWS} empty rows.")
    best = max(candidates, key=lambda candidate: candidate.fit)
    notes = []
    if others := [other for other in candidates if other.grid.sheet != best.grid.sheet]:
        rivals = [other for other in others if other.score == best.score and other.fit[1]]
        if rivals and (best.score or not score):
            sheets = quoted([str(candidate.grid.sheet) for candidate in (best, *rivals)])
            cause = f"{path} has a table in each of the sheets {sheets}."
            raise Unsettled(cause, "Keep only one, or choose it: for the first", "sheet", str(best.grid.sheet))
        notes.append(f"Sheets not read: {quoted([str(other.grid.sheet) for other in others])}.")
    if any(map(any, best.head[: best.position])):
        notes.append(f"The header is row {best.position + 1}; what stands above it was not read.")
    headers, skip = best.head[best.position], best.position + 1
    below = best.head[skip] if skip < len(best.head) else []
    if _holds_units(below, best.head[skip + 1 :]):
        units = [*below, *[""] * len(headers)]
        headers = [_with_unit(header, unit) for header, unit in zip(headers, units, strict=False)]
        skip += 1
        notes.append(f"Row {skip} holds units, and was read as part of the header.")
    elif best.score and not best.grid.named and _continues_header(headers, below):
        raise FedbenchError(f"{path}, row {skip + 1}, looks like a second row of headers. Make the header one row.")
    return Layout(best.grid, tuple(headers), skip, tuple(notes))


def _candidate(grid: CellGrid, score: Score | None) -> _Candidate | None:
    head = []
    # Under the wrong separator quotes make no sense. Under the right one, the error comes again when all is read.
    with suppress(csv.Error):
        for row in islice(grid.rows(), 1 if grid.named else HEAD_ROWS):
            head.append([text_of(cell) for cell in row])
    if not any(map(any, head)):
        return None
    scores = [score(row) if score else 0 for row in head]
    position = scores.index(max(scores)) if max(scores) else _first_full_row(head)
    return _Candidate(grid, head, position, max(scores))


def _first_full_row(head: list[list[str]]) -> int:
    """The first row that is as wide as most and nearly as full as any: titles and group names are neither."""
    filled = {
        position: [column for column, cell in enumerate(row) if cell] for position, row in enumerate(head) if any(row)
    }
    if any(len(columns) > 1 for columns in filled.values()):
        filled = {position: columns for position, columns in filled.items() if len(columns) > 1}
    most = max(map(len, filled.values()))
    full = {position: columns for position, columns in filled.items() if len(columns) >= 2 / 3 * most}
    right_edge = median_low(columns[-1] for columns in full.values())
    return next(position for position, columns in full.items() if columns[-1] >= right_edge)


def _holds_units(row: list[str], later: list[list[str]]) -> bool:
    # Above words, `CC` is a genotype or a site.
    units = [cell for position, cell in enumerate(row) if _is_unit(cell) and _above_numbers(position, later)]
    return bool(units) and not any(re.fullmatch(r"[-+.,]*\d[\d.,]*", cell) for cell in row)


def _is_unit(cell: str) -> bool:
    text = tidy(cell).strip("()[] ")
    # A lone `y` is more often yes than years.
    return (
        text not in MISSING
        and key_of(cell) != "y"
        and bool(_UNIT.fullmatch(key_of(cell)) or _OTHER_UNIT.fullmatch(text))
    )


def _above_numbers(position: int, later: list[list[str]]) -> bool:
    cells = [row[position] for row in later if position < len(row) and tidy(row[position]) not in MISSING]
    return 2 * sum(bool(re.search(r"\d", cell)) for cell in cells) >= len(cells)


def _with_unit(header: str, unit: str) -> str:
    unit = unit.strip("()[] ")
    return header if tidy(unit) in MISSING or not header else with_one_unit(f"{header} ({unit})")


def with_one_unit(header: str) -> str:
    """`Volume (ml)` for `Volume (ml) (ml)`, which a header and a row of units make together."""
    if parts := re.fullmatch(r"(.+) \((.+)\)", header):
        endings = (parts[1][gap.end() :] for gap in re.finditer(r"[(\[_, ]", parts[1]))
        if key_of(parts[2]) in filter(None, map(key_of, endings)):
            return parts[1]
    return header


def without_unit(header: str) -> str:
    return re.sub(r" \([^()]*\)$", "", header)


def _continues_header(headers: list[str], row: list[str]) -> bool:
    words = [cell for cell in row if tidy(cell) not in MISSING]
    return len(words) > 1 and row != headers and not re.search(r"\d", "".join(words))
