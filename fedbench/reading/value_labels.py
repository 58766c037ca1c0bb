"""Telling a scale with some labelled points, such as 0 = no pain and 10 = worst pain, from a list of categories."""

import re
from collections.abc import Sequence

import numpy as np

from fedbench.reading.cells import MISSING, Cell, Labelled, tidy

_NO_ANSWER = re.compile(r"know|refus|declin|missing|applicable|answer|not (?:done|record|assess|ask|avail)")
_REACH = 0.25
"""How far beyond the unlabelled values a scale's end may lie, as a share of their range."""


def scale_as_numbers(cells: Sequence[Cell]) -> list[Cell]:
    """A column's distinct cells, with the labelled points of a scale as their codes. Any other label stays."""
    numbers = [_number(cell.code) if isinstance(cell, Labelled) else _number(cell) for cell in cells]
    plain = [n for cell, n in zip(cells, numbers, strict=True) if not isinstance(cell, Labelled) and n is not None]
    points = {cell: n for cell, n in zip(cells, numbers, strict=True) if n is not None and _names_a_point(cell)}
    if not plain or not points:
        return list(cells)
    low, high = min(plain), max(plain)
    both_ends = min(points.values()) < low and max(points.values()) > high
    if len(plain) < len(points) - both_ends:
        return list(cells)
    reach = max(_REACH * (high - low), 1 + both_ends)
    return [points[cell] if low - reach <= points.get(cell, np.nan) <= high + reach else cell for cell in cells]


def _names_a_point(cell: Cell) -> bool:
    return isinstance(cell, Labelled) and tidy(cell.label) not in MISSING and not _NO_ANSWER.search(tidy(cell.label))


def _number(code: object) -> float | None:
    """Whole numbers of Stata and R come as text."""
    if isinstance(code, str):
        return float(code) if re.fullmatch(r"-?[0-9]{1,15}", code) else None
    return float(code) if isinstance(code, int | float) else None
