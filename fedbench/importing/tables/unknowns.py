"""Codes for unknown, such as an age of 999: emptying those that the user declares, and noticing any other."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from fedbench.importing.tables import files
from fedbench.reading.cells import Cell, Labelled, Notation, Unreadable, parse_number, text_of, tidy
from fedbench.reading.file_table import FileTable
from fedbench.utils.errors import FedbenchError, unknown_name

NONE = "none"
_NINES = (9, 99, 999, 9999, 99999, 999999, 9.99, 99.9, 99.99, 999.9, 999.99, 9999.9)
_OTHERS = (77, 88, 98, 666, 777, 888, 997, 998, 7777, 8888, 9997, 9998)
USUAL = np.array([-1, -7, -8, *_NINES, *_OTHERS, *(-code for code in (*_NINES, *_OTHERS))])
_TAIL = 20
"""This many of a column's outermost values show how fast it thins out."""
_BEYOND_CHANCE = 6
"""Minus the log of the chance that a tail reaches so far."""
_PILE = 5
"""A code within a column's range is this many times as common as any value near it."""
_NEIGHBOURS = 10


def assignments(given: Sequence[str], headers: Collection[str], option: str) -> list[tuple[str, str]]:
    """The column and the value of each `COLUMN=VALUE`. Either may itself hold an equals sign."""
    pairs = []
    for text in given:
        cuts = [(text[:place].strip(), text[place + 1 :].strip()) for place, mark in enumerate(text) if mark == "="]
        if not cuts:
            raise FedbenchError(f"{option} takes COLUMN=VALUE, and {text!r} has no equals sign.")
        known = [(name, value) for name, value in cuts if files.is_among(name, headers)]
        if not known:
            raise unknown_name(f"column for {option}", cuts[0][0], headers)
        pairs.append(known[-1])
    return pairs


def declared(missing: Sequence[str], headers: Collection[str]) -> list[tuple[str, str]]:
    return assignments([text for text in missing if text != NONE], headers, "--missing")


def emptied(table: FileTable, codes: Sequence[tuple[str, str]]) -> FileTable:
    """Return the table with each declared code as an empty cell, and a finding for each."""
    for name, code in codes:
        if header := files.role_header(table, name):
            position = table.headers.index(header)
            empty = partial(_empty_if, {_key(code, Notation(".")), tidy(code)}, table.notation(position))
            table = table.replaced(position, empty, f"{code} stands for unknown")
    return table


def _empty_if(codes: set[float | str], notation: Notation, cell: Cell) -> str | None:
    spellings = [text_of(cell), *([cell.label] if isinstance(cell, Labelled) else [])]
    own = notation if isinstance(cell, str) else Notation(".")
    return "" if any(tidy(text) in codes or _key(text, own) in codes for text in spellings) else None


def _key(text: str, notation: Notation) -> float | str:
    with suppress(Unreadable):
        return parse_number(tidy(text), notation)
    return tidy(text)


def codes_in(values: np.ndarray) -> list[float]:
    """The usual codes that stand apart from a column's other known values."""
    distinct, counts = np.unique(values, return_counts=True)
    is_code = np.isin(distinct, USUAL)
    if is_code.all() or not is_code.any():
        return []
    found = {
        *_above(distinct, counts, is_code),
        *(-code for code in _above(-distinct[::-1], counts[::-1], is_code[::-1])),
    }
    # A negative age is no tail of the ages, however near. A scale of -1, 0 and 1 has too few other values to tell.
    if (distinct[~is_code] >= 0).all() and (distinct >= 0).sum() >= 4:
        found |= set(distinct[distinct < 0])
    found |= {distinct[place] for place in np.flatnonzero(is_code).tolist() if _piles_up(distinct, counts, place)}
    return sorted(map(float, found))


def _piles_up(distinct: np.ndarray, counts: np.ndarray, place: int) -> bool:
    """Whether a value is far commoner than any near it. People round, so a whole number is set beside whole ones."""
    alike = np.flatnonzero((distinct % 1 == 0) | (distinct[place] % 1 != 0))
    if len(alike) <= _NEIGHBOURS:
        # Among measurements with decimals, a few whole numbers may be round ones on another scale, as 0 and -1 in logs.
        alike = np.arange(len(distinct)) if abs(distinct[place]) > 9 else alike
    near = np.concatenate([alike[alike < place][-_NEIGHBOURS:], alike[alike > place][:_NEIGHBOURS]])
    return len(near) >= _NEIGHBOURS and counts[place] >= _PILE * (counts[near].max() + 1)


def _above(distinct: np.ndarray, counts: np.ndarray, is_code: np.ndarray) -> np.ndarray:
    """The codes beyond a gap that the upper tail, if it thins out exponentially, would not leave by chance."""
    for place in range(np.flatnonzero(~is_code)[-1] + 1, len(distinct)):
        below = distinct[:place][-_TAIL:]
        tail = np.repeat(below, counts[:place][-_TAIL:].clip(max=_TAIL))[-_TAIL:]
        step = np.median(np.diff(below)) if len(below) > 1 else 1.0
        gap, scale = distinct[place] - below[-1], max(tail.mean() - tail[0], step / 2)
        is_wide = gap >= max(3 * step, (below[-1] - distinct[0]) / 10)
        if is_wide and counts[place:].sum() * (gap - step) / scale >= _BEYOND_CHANCE:
            return distinct[place:]
    return distinct[:0]
