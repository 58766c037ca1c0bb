"""Columns that cannot have been known before the outcome: its copies and consequences, and times of entry."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedbench.columns import LABEL
from fedbench.importing.tables.target import OutcomeColumns
from fedbench.reading.remedies import Remedy

_FEWEST_ROWS = 10
"""The fewest rows on each side of an outcome. Fewer may be set apart by chance."""
_MOST_MISSED = 0.05
"""The errors of a rule on one column, as a share of those made without it."""
_SAME_ORDER = 0.998
_MOST_CODES = 10
_EXPECTED_LATER = 10
"""Where chance would put a column above the time in this many rows, it does so in none once in 20,000 tables."""


def giving_away(rows: pd.DataFrame, names: list[str], target: OutcomeColumns, remedy: Remedy) -> Iterator[str]:
    """A doubt for each of the features `names` that alone tells the outcome, or that may be the time of entry."""
    sides = list(_sides(rows, target))
    for name in names:
        column = rows[name]
        is_number = pd.api.types.is_float_dtype(column)
        values = column.to_numpy() if is_number else np.where(column.isna(), np.nan, pd.factorize(column)[0])
        told = [header for header, side in sides if _tells(values, is_number, side)]
        if is_number:
            told += [header for own, header in target.measured.items() if _same_order(column, rows[own])]
        if told:
            yield (
                f"{name!r} gives {told[0]!r} away: it alone tells nearly every patient's. If it was not known before "
                f"the outcome, {remedy('ignore', name)}. If it was, {remedy('keep', name)}."
            )
        elif is_number and target.kind == "survival" and _never_later(values, rows[target.names[0]].to_numpy()):
            yield (
                f"{name!r} never exceeds the time {target.headers[0]!r}, though by chance it often would. If it is the "
                f"time of entry, from which follow-up counts, {remedy('start', name)}. If it was not known at the "
                f"start, {remedy('ignore', name)}. If it was, {remedy('keep', name)}."
            )


def _sides(rows: pd.DataFrame, target: OutcomeColumns) -> Iterator[tuple[str, np.ndarray]]:
    """Each yes-or-no part of the outcome with its header, as 0, 1 or NaN."""
    for name, header in zip(target.names, target.headers, strict=True):
        if header in target.codings:
            yield header, rows[name].to_numpy(float)
    for one in target.classes:
        yield target.headers[0], (rows[LABEL] == one).to_numpy(float)


def _tells(values: np.ndarray, is_number: bool, side: np.ndarray) -> bool:
    values, side = values[~np.isnan(side)], side[~np.isnan(side)]
    known = ~np.isnan(values)
    # A cause of death tells who died by being filled in at all.
    if _sorts(known.astype(int), side, ordered=False):
        return True
    distinct, codes = np.unique(values[known], return_inverse=True)
    return _sorts(codes, side[known], ordered=is_number and len(distinct) > _MOST_CODES)


def _sorts(codes: np.ndarray, side: np.ndarray, ordered: bool) -> bool:
    """Whether one cut through ordered codes, or a verdict for each of the others, nearly always gives the side."""
    ones, zeros = np.bincount(codes, side), np.bincount(codes, 1 - side)
    fewer = min(ones.sum(), zeros.sum())
    if fewer < _FEWEST_ROWS:
        return False
    if ordered:
        missed = ones.cumsum() + zeros.sum() - zeros.cumsum()
        errors = min(missed.min(), len(side) - missed.max())
    else:
        # A value that one patient has is always right about him, and shows nothing.
        errors = np.minimum(ones, zeros).sum() + (ones + zeros == 1).sum()
    return bool(errors <= _MOST_MISSED * fewer)


def _same_order(column: pd.Series, outcome: pd.Series) -> bool:
    both = column.notna() & outcome.notna()
    ranks = [part[both].rank().to_numpy() for part in (column, outcome)]
    return min(len(np.unique(part)) for part in ranks) >= _FEWEST_ROWS and abs(np.corrcoef(ranks)[0, 1]) > _SAME_ORDER


def _never_later(values: np.ndarray, times: np.ndarray) -> bool:
    values, times = values[~np.isnan(values)], times[~np.isnan(values)]
    if len(np.unique(values)) <= 2 or (values > times).any():
        return False
    return bool(np.searchsorted(np.sort(times), values).sum() / len(times) >= _EXPECTED_LATER)
