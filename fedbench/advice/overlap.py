"""Finds the cohorts that hold a hospital's own patients, on whom every shared model would look too good."""

import math

import pandas as pd

from fedbench.datasets.tabular import TabularDataset

# Not one year, by which two records of the same man can differ.
_AGE_SHIFTS = (-3, -2, 2, 3)
_SPARE_MATCHES, _DEVIATIONS = 4, 5


def overlapping(patients: pd.DataFrame, cohorts: TabularDataset) -> list[str]:
    """The cohorts in which far more men match one of `patients` than chance would give.

    Chance is measured by matching again with the ages shifted, which keeps the habits of rounding on both sides.
    """
    ours = _keys(patients)
    shifted = [_keys(patients.assign(age=patients["age"] + years)) for years in _AGE_SHIFTS]
    found = []
    for silo, frame in cohorts.items():
        theirs = _keys(frame)
        chance = sum(len(keys & theirs) for keys in shifted) / len(shifted)
        if len(ours & theirs) > chance + _DEVIATIONS * math.sqrt(chance) + _SPARE_MATCHES:
            found.append(silo)
    return found


def _keys(patients: pd.DataFrame) -> set[tuple[float, ...]]:
    """Coarse enough to survive another export of the same records. The label is left out, as it may be redefined."""
    coarse = (patients["age"] // 1, patients["psa"].round(1), patients["volume"].round(), patients["pirads"].clip(2))
    return set(zip(*coarse, strict=True))
