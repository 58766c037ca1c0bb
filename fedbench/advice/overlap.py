"""Finds the cohorts that hold a hospital's own patients, on whom every shared model would look too good."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedbench.columns import Column, as_numbers
from fedbench.datasets.tabular import TabularDataset

# Not one year, by which two records of the same man can differ.
_AGE_SHIFTS = (-3, -2, 2, 3)
_SPARE_MATCHES, _DEVIATIONS = 4, 5


def overlapping(
    patients: pd.DataFrame, cohorts: TabularDataset, columns: tuple[Column, ...] | None = None
) -> list[str]:
    """The cohorts in which far more rows match one of `patients` than chance would give. None stands for biopsies."""
    counts = _among_biopsies(patients, cohorts) if columns is None else _in_columns(patients, cohorts, columns)
    return [
        silo
        for silo, (matches, chance) in zip(cohorts, counts, strict=True)
        if matches > chance + _DEVIATIONS * math.sqrt(chance) + _SPARE_MATCHES
    ]


def _in_columns(
    patients: pd.DataFrame, cohorts: TabularDataset, columns: tuple[Column, ...]
) -> Iterator[tuple[int, float]]:
    """A stranger matches someone in a cohort about as often as its own patients match each other."""

    def keys(frame: pd.DataFrame) -> pd.Series:
        values = as_numbers(frame, (*columns, *cohorts.outcome_columns))
        # Five digits or so survive another export of the same records.
        fractions, powers = np.frexp(np.nan_to_num(values, nan=-np.pi) + 0.0)
        return pd.util.hash_pandas_object(pd.DataFrame(np.ldexp(fractions.round(5), powers)), index=False)

    ours = keys(patients)
    for frame in cohorts.values():
        theirs = keys(frame)
        yield int(ours.isin(theirs).sum()), len(ours) * float(theirs.duplicated(keep=False).mean())


def _among_biopsies(patients: pd.DataFrame, cohorts: TabularDataset) -> Iterator[tuple[int, float]]:
    """Chance is measured by matching again with the ages shifted, which keeps the habits of rounding on both sides."""
    ours = _keys(patients)
    shifted = [_keys(patients.assign(age=patients["age"] + years)) for years in _AGE_SHIFTS]
    for frame in cohorts.values():
        theirs = _keys(frame)
        yield len(ours & theirs), sum(len(keys & theirs) for keys in shifted) / len(shifted)


def _keys(patients: pd.DataFrame) -> set[tuple[float, ...]]:
    """Coarse enough to survive another export of the same records. The label is left out, as it may be redefined."""
    coarse = (patients["age"] // 1, patients["psa"].round(1), patients["volume"].round(), patients["pirads"].clip(2))
    return set(zip(*coarse, strict=True))
