"""What may be shown of the hospital's patients: means and shares over groups that are too large to reveal anyone.

There are no medians, quartiles or extremes, because each is one patient's value.
"""

import math

import numpy as np
import pandas as pd

from fedbench.advice import prostate
from fedbench.advice.assessment import MIN_GROUP, Assessment
from fedbench.columns import Column, as_numbers
from fedbench.report.numbers import digits

NOTABLE = 0.25
"""A difference, in pooled standard deviations, that is put into words."""
_MOST_CONTRASTS = 6


def profiles(assessment: Assessment) -> pd.DataFrame:
    """The hospital beside the cohorts, as text."""
    if assessment.is_prostate:
        cohorts = {assessment.names[silo]: frame for silo, frame in assessment.cohorts.items()}
        everyone = {"your hospital": assessment.patients, "all cohorts": assessment.others, **cohorts}
        return prostate.profiles(everyone, MIN_GROUP)
    ours, theirs = _shown(assessment)
    shares = [name for name in ours if pd.concat([ours[name], theirs[name]]).dropna().isin((0, 1)).all()]

    def texts(frame: pd.DataFrame) -> list[str]:
        return [
            f"{own.mean():.0%}" if name in shares else f"{digits(own.mean(), 3)} ({digits(own.std(), 2)})"
            for name, own in frame.items()
        ]

    table = pd.DataFrame({"column": ours.columns, "your hospital": texts(ours), "all cohorts": texts(theirs)})
    return table.assign(**{"all cohorts": table["all cohorts"].where(theirs.count().to_numpy() > 1, "")})


def contrasts(assessment: Assessment) -> list[str]:
    """How the patients stand out, such as "are older". Differences that chance could give are left out."""
    if assessment.is_prostate:
        ours, theirs = (prostate.scaled(one)[[*prostate.CONTRASTS]] for one in (assessment.patients, assessment.others))
        words = prostate.CONTRASTS
    else:
        ours, theirs = _shown(assessment)
        words = {name: (f"have less of “{name}”", f"have more of “{name}”") for name in ours}
    gaps = (ours.mean() - theirs.mean()) / np.sqrt((ours.var() + theirs.var()) / 2)
    least = max(NOTABLE, 1.96 * math.sqrt(1 / len(ours) + 1 / len(theirs)))
    notable = gaps.abs()[gaps.abs() > least].nlargest(_MOST_CONTRASTS)
    return [pair[int(gaps[name] > 0)] for name, pair in words.items() if name in notable]


def _shown(assessment: Assessment) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return both sides' numbers and levels, without any column in which few of the hospital's patients stand apart."""
    columns = [one for one in (*assessment.columns, *assessment.outcome.columns) if _is_safe(assessment.patients, one)]

    def coded(frame: pd.DataFrame) -> pd.DataFrame:
        found: dict[str, np.ndarray] = {}
        for column, values in zip(columns, as_numbers(frame, tuple(columns)).T, strict=True):
            found |= {} if column.levels else {column.name: values}
            for code, level in enumerate(column.levels):
                found[f"{column.name} = {level}"] = np.where(np.isnan(values), np.nan, values == code)
        return pd.DataFrame(found, range(len(frame)))

    return coded(assessment.patients), coded(assessment.others)


def _is_safe(patients: pd.DataFrame, column: Column) -> bool:
    counts = pd.Series(as_numbers(patients, (column,))[:, 0]).value_counts().to_numpy()
    cells = counts if column.levels else np.array([counts.sum(), counts[1:].sum()])
    return bool(len(counts)) and not ((cells > 0) & (cells < MIN_GROUP)).any()
