"""Bootstrap intervals and a paired test. Patients are drawn whole, because a patient's studies are alike."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedbench.metrics.lesion.cohort import Cohort
from fedbench.utils.errors import FedbenchError, listed

METRICS = ("auroc", "ap", "score")
MAX_DRAWS = 1_000_000
DRAWS_AT_ONCE = 50


@dataclass(frozen=True)
class Intervals:
    """Percentile intervals, as (low, high)."""

    auroc: tuple[float, float]
    ap: tuple[float, float]
    score: tuple[float, float]
    draws: int
    undefined_draws: int
    """Draws that held one class only. They are left out of each interval for which they have no value."""


@dataclass(frozen=True)
class Difference:
    """One model's figure minus another's, on the same patients."""

    value: float
    low: float
    high: float
    p_value: float
    """Two-sided: twice the share of draws on the rarer side of zero."""


def patient_of(case: str) -> str:
    """The patient in a PI-CAI name such as `10000_1000000`. Any other case is taken as a patient of its own."""
    return case[:5] if re.fullmatch(r"\d{5}_\d{7}", case) else case


def bootstrap(
    cohort: Cohort, draws: int = 1000, *, seed: int = 0, level: float = 0.95, patients: Mapping[str, str] | None = None
) -> Intervals:
    """Intervals for AUROC, AP and the score. `patients` maps cases to patients; by default `patient_of` does."""
    (values,) = _resample([cohort], draws, seed, patients)
    auroc, ap, score = (_interval(row, level) for row in values)
    return Intervals(auroc, ap, score, draws, int(np.isnan(values[2]).sum()))


def compare(
    cohort: Cohort,
    baseline: Cohort,
    draws: int = 10_000,
    *,
    seed: int = 0,
    level: float = 0.95,
    patients: Mapping[str, str] | None = None,
) -> dict[str, Difference]:
    """`cohort` minus `baseline` in `auroc`, `ap` and `score`. Each draw scores both on the same patients."""
    if unpaired := sorted(cohort.cases.keys() ^ baseline.cases.keys()):
        raise FedbenchError(f"A paired test needs the same cases on both sides. Only one has {listed(unpaired)}.")
    if unlike := [name for name in cohort.cases if _truth(cohort, name) != _truth(baseline, name)]:
        raise FedbenchError(f"A paired test needs the same masks and weights. They differ in {listed(unlike)}.")
    ours, theirs = _resample([cohort, baseline], draws, seed, patients)
    return {
        metric: Difference(getattr(cohort, metric) - getattr(baseline, metric), *_interval(row, level), _p_value(row))
        for metric, row in zip(METRICS, ours - theirs, strict=True)
    }


def check_draws(draws: int, seed: int) -> None:
    if not 1 <= draws <= MAX_DRAWS or seed < 0:
        raise FedbenchError(f"The bootstrap needs 1 to {MAX_DRAWS:,} draws and a seed from 0 up.")


def _truth(cohort: Cohort, name: str) -> tuple[int, float]:
    case = cohort.cases[name]
    return sum(record.is_lesion for record in case.records), case.weight


def _resample(cohorts: Sequence[Cohort], draws: int, seed: int, patients: Mapping[str, str] | None) -> np.ndarray:
    """(cohorts, metrics, draws)."""
    check_draws(draws, seed)
    cases = cohorts[0].cases
    if patients is not None and (absent := [case for case in cases if case not in patients]):
        raise FedbenchError(f"No patient is given for {listed(absent)}.")
    names, patient_of_case = np.unique([patients[c] if patients else patient_of(c) for c in cases], return_inverse=True)
    random = np.random.default_rng(seed)
    blocks = []
    for start in range(0, draws, DRAWS_AT_ONCE):
        drawn = random.integers(len(names), size=(min(DRAWS_AT_ONCE, draws - start), len(names)))
        copies = np.stack([np.bincount(row, minlength=len(names)) for row in drawn])
        blocks.append([cohort.resampled(copies, patient_of_case) for cohort in cohorts])
    return np.concatenate(blocks, axis=-1)


def _interval(values: np.ndarray, level: float) -> tuple[float, float]:
    if not 0 < level < 1:
        raise FedbenchError(f"The level of an interval lies between 0 and 1, such as 0.95, not {level}.")
    if np.isnan(values).all():
        return math.nan, math.nan
    low, high = np.nanquantile(values, [(1 - level) / 2, (1 + level) / 2])
    return float(low), float(high)


def _p_value(differences: np.ndarray) -> float:
    defined = differences[~np.isnan(differences)]
    if not len(defined):
        return math.nan
    return float(min(1, 2 * (min((defined <= 0).sum(), (defined >= 0).sum()) + 1) / (len(defined) + 1)))
