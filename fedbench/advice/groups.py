"""What may be shown of the hospital's patients: means and shares over groups that are too large to reveal anyone.

There are no medians, quartiles or extremes, because each is one patient's value.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import expit

from fedbench.advice.assessment import MIN_GROUP, Assessment
from fedbench.columns import LABEL

PIRADS_LEVELS = (2, 3, 4, 5)
NOTABLE = 0.25
"""A difference, in pooled standard deviations, that is put into words."""
_RISK_GROUPS = 10


def merged(counts: np.ndarray, least: Sequence[float]) -> list[slice]:
    """Joins neighbouring rows of `counts` until each run has `least` in every column. Leftovers join the last run.

    Hiding a small group would not do, because the total gives it away.
    """
    ends, total = [], np.zeros(counts.shape[1])
    for position, row in enumerate(counts, 1):
        total += row
        if (total >= least).all():
            ends.append(position)
            total[:] = 0
    ends[-1:] = [len(counts)]
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def risk_groups(logits: np.ndarray, labels: np.ndarray) -> pd.DataFrame:
    """Groups by predicted risk. Each has patients of both outcomes, so that belonging to it tells nobody's."""
    order = np.argsort(logits, kind="stable")
    risks, positive = expit(logits[order]), labels[order]
    counts = np.column_stack([positive, 1 - positive, np.ones(len(order))])
    runs = merged(counts, (MIN_GROUP, MIN_GROUP, len(order) // _RISK_GROUPS))
    rows = [(run.stop - run.start, risks[run].mean(), positive[run].mean()) for run in runs]
    return pd.DataFrame(rows, columns=["patients", "predicted", "observed"])


def profiles(assessment: Assessment) -> pd.DataFrame:
    """The hospital, all the cohorts together, and each cohort, as text."""
    counts = _pirads_counts(assessment.patients)
    runs = merged(counts[:, None], (MIN_GROUP,))
    rows = []
    cohorts = {assessment.names[silo]: frame for silo, frame in assessment.cohorts.items()}
    for name, frame in {"your hospital": assessment.patients, "all cohorts": assessment.others, **cohorts}.items():
        row = {
            "cohort": name,
            "patients": f"{len(frame):,}",
            "significant cancer": f"{frame[LABEL].mean():.0%}",
            "age (SD)": f"{frame['age'].mean():.0f} ({frame['age'].std():.0f})",
            "PSA, ng/ml": f"{math.exp(np.log(frame['psa']).mean()):.1f}",
            "volume, ml": f"{math.exp(np.log(frame['volume']).mean()):.0f}",
        }
        shares = _pirads_counts(frame) / len(frame)
        rows.append(row | {_pirads_title(run): f"{shares[run].sum():.0%}" for run in runs if len(runs) > 1})
    return pd.DataFrame(rows)


def contrasts(assessment: Assessment) -> list[str]:
    """How the patients stand out, such as "are older". Differences that chance could give are left out."""
    ours, theirs = _scaled(assessment.patients), _scaled(assessment.others)
    gaps = (ours.mean() - theirs.mean()) / np.sqrt((ours.var() + theirs.var()) / 2)
    least = max(NOTABLE, 1.96 * math.sqrt(1 / len(ours) + 1 / len(theirs)))
    words = {
        "age": ("are younger", "are older"),
        "psa": ("have lower PSA", "have higher PSA"),
        "volume": ("have smaller prostates", "have larger prostates"),
        "pirads": ("have lower PI-RADS scores", "have higher PI-RADS scores"),
        LABEL: ("have significant cancer less often", "have significant cancer more often"),
    }
    return [pair[int(gaps[name] > 0)] for name, pair in words.items() if abs(gaps[name]) > least]


def _scaled(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(psa=np.log(frame["psa"]), volume=np.log(frame["volume"]), pirads=frame["pirads"].clip(2))


def _pirads_counts(frame: pd.DataFrame) -> np.ndarray:
    return np.array([(frame["pirads"].clip(2) == level).sum() for level in PIRADS_LEVELS])


def _pirads_title(run: slice) -> str:
    low, high = PIRADS_LEVELS[run.start], PIRADS_LEVELS[run.stop - 1]
    if run.start == 0:
        return f"PI-RADS ≤ {high}"
    return f"PI-RADS {low}" if low == high else f"PI-RADS {low}–{high}"
