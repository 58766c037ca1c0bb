"""Telling a row of totals from a patient whose first cell is `total`, as a resection may be."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fedbench.reading.cells import Cell, ColumnCells, Notation, Unreadable, parse_number, text_of, tidy

REASON = "a total or an average, not a patient"
WORDS = frozenset(
    case(word) + ending
    for word in ("total", "totals", "grand total", "subtotal", "sum", "mean", "average", "median")
    for case in (str.lower, str.upper, str.title, str.capitalize)
    for ending in ("", ":", " ")
)
_MOST_ROWS_CHECKED = 50
_MOST_CODES = 10


class Suspect(NamedTuple):
    """A row whose first filled cell is one of `WORDS`."""

    place: int
    """The row's position among the rows of data."""
    column: int
    word: Cell


def summary_places(columns: Mapping[int, ColumnCells], suspects: Sequence[Suspect]) -> list[int]:
    """The suspects that are no patients.

    Once among numbers or IDs, such a word can only head a summary. Otherwise it may be a category, so the rows
    that begin with it must show what they are: most of them add up the rows above, or are mostly empty.
    """
    ordinary = np.ones(len(next(iter(columns.values())).codes), dtype=bool)
    ordinary[[suspect.place for suspect in suspects]] = False
    by_word: dict[tuple[int, Cell], list[int]] = defaultdict(list)
    for suspect in suspects:
        by_word[suspect.column, suspect.word].append(suspect.place)
    found: list[int] = []
    # The commonest word first: if it is a category, its patients are among those that later totals add up.
    for (position, _), places in sorted(by_word.items(), key=lambda item: -len(item[1])):
        out_of_place = len(places) == 1 and position in columns and _holds_no_categories(columns[position], ordinary)
        others = [column for other, column in columns.items() if other != position]
        if out_of_place or np.mean(_summarize(others, ordinary, places[:_MOST_ROWS_CHECKED])) > 0.5:
            found += places
        else:
            ordinary[places] = True
    return sorted(found)


def _holds_no_categories(column: ColumnCells, ordinary: np.ndarray) -> bool:
    present = np.unique(column.codes[ordinary])
    numeric = len(present) > 0 and not any(np.isnan(_number(column.distinct[code])) for code in present[:_MOST_CODES])
    # In a short table, a category's words may well all differ. IDs have digits.
    are_ids = all(re.search(r"\d", text_of(column.distinct[code])) for code in present[:_MOST_CODES])
    return numeric or len(present) > max(2 if are_ids else _MOST_CODES, ordinary.sum() / 2)


def _summarize(columns: Sequence[ColumnCells], ordinary: np.ndarray, places: list[int]) -> np.ndarray:
    """Return, for each row at `places`, whether most of its numbers sum up others, or it is mostly empty."""
    numbers, matches, emptied = np.zeros((3, len(places)))
    for column in columns:
        values = np.array([_number(cell) for cell in column.distinct])[column.codes]
        empty = np.array([not text_of(cell) for cell in column.distinct])[column.codes]
        if ordinary.any() and empty[ordinary].mean() < 0.5:
            emptied += empty[places]
        # A 0 or a 1 is the median of half of all such columns, and so shows nothing.
        usual = np.unique(values[ordinary])
        codes = usual if len(usual) <= _MOST_CODES else ()
        for turn, place in enumerate(places):
            if not np.isnan(values[place]) and values[place] not in codes:
                numbers[turn] += 1
                matches[turn] += any(_sums_up(values[place], group) for group in _groups(values, ordinary, place))
    return (matches > numbers / 2) | (emptied > len(columns) / 2)


def _groups(values: np.ndarray, ordinary: np.ndarray, place: int) -> tuple[np.ndarray, np.ndarray]:
    """What a summary may be of: the whole column, or the run of patients above it."""
    above = np.flatnonzero(ordinary[:place])
    start = np.flatnonzero(np.diff(above, prepend=-2) > 1)[-1] if len(above) else 0
    return values[ordinary], values[above[start:]]


def _sums_up(value: float, group: np.ndarray) -> bool:
    known = group[~np.isnan(group)]
    if len(known) < 2:
        return False
    decimals = len(np.format_float_positional(value).partition(".")[2])
    figures = [known.sum(), known.mean(), np.median(known), len(group)]
    return bool(np.isclose(figures, value, rtol=1e-9, atol=0.5 * 10.0**-decimals).any())


def _number(cell: Cell) -> float:
    text = tidy(text_of(cell))
    with suppress(Unreadable):
        return parse_number(text, Notation("," if "," in text else "."))
    return np.nan
