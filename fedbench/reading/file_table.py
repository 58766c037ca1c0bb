"""A file's table, cell for cell. Each column keeps its distinct cells once, so that each is interpreted once."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedbench.reading import cells, value_labels
from fedbench.reading.cells import Cell, ColumnCells, Labelled, Notation, text_of, tidy
from fedbench.reading.layout import with_one_unit
from fedbench.reading.remedies import Unsettled, unclear_mark
from fedbench.reading.report import RowFinding, quoted
from fedbench.utils.errors import FedbenchError

_WHOLE = re.compile(r"-?[0-9]{1,30}|NA|")
_WITH_POINT = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]+)?|NA|")
_BAND = re.compile(r"\d+ ?[-–] ?\d+|\d+ ?\+|(?:[<>]=?|[≤≥]) ?\d+")
_MOST_BANDS = 10
"""So few values, of which some are ranges as in 0, 1-2 and 3+, are categories."""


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
