"""What is particular to advice on prostate biopsies: the model's terms, the calculators, and the patients' profile."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from torch import Tensor

from fedbench.advice.rule import ETTALA, NOH
from fedbench.benchmarks.prostate import ETTALA_INTERCEPT, ETTALA_SLOPES, NOH_INTERCEPT, NOH_SLOPES, PSA_KNOTS
from fedbench.columns import LABEL
from fedbench.final.performance import merged

PIRADS_LEVELS = (2, 3, 4, 5)
STEPS = tuple(f"pirads_{score}" for score in PIRADS_LEVELS[1:])
CALCULATORS = {
    ETTALA: {"intercept": ETTALA_INTERCEPT, **ETTALA_SLOPES},
    NOH: {"intercept": NOH_INTERCEPT, **NOH_SLOPES},
}
CONTRASTS = {
    "age": ("are younger", "are older"),
    "psa": ("have lower PSA", "have higher PSA"),
    "volume": ("have smaller prostates", "have larger prostates"),
    "pirads": ("have lower PI-RADS scores", "have higher PI-RADS scores"),
    LABEL: ("have significant cancer less often", "have significant cancer more often"),
}


def terms(patient: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """PI-RADS enters as steps, so the penalty pulls a score toward its neighbour, and not toward the lowest."""
    steps = {name: patient["pirads"] >= score for name, score in zip(STEPS, PIRADS_LEVELS[1:], strict=True)}
    return {"age": patient["age"], "log_psa": patient["psa"].log(), "log_volume": patient["volume"].log(), **steps}


def _spline(first: float) -> str:
    third, last = PSA_KNOTS[2:]
    return (
        f"max(psa - {first}, 0)^3 - (max(psa - {third}, 0)^3 * {last - first:.2f} "
        f"- max(psa - {last}, 0)^3 * {third - first:.2f}) / {last - third:.2f}"
    )


_PSA, _VOLUME = "PSA in ng/ml, doubled under 5-ARI use", "prostate volume in ml, divided by 0.7 under 5-ARI use"
DEFINITIONS = {
    "age": "age in years",
    "psa": _PSA,
    "volume": _VOLUME,
    "log_psa": f"the natural logarithm of {_PSA}",
    "log_volume": f"the natural logarithm of {_VOLUME}",
    **{f"psa_spline_{i}": _spline(PSA_KNOTS[i]) for i in (0, 1)},
    **{f"pirads_{score}": f"1 if PI-RADS is {score}, else 0" for score in PIRADS_LEVELS[1:]},
    "suspicion": "0 if PI-RADS is 2 or less, else PI-RADS - 1",
    "density": "1, plus how many of 0.06, 0.09, 0.14, 0.19 and 0.24 lie below PSA / volume",
}


def profiles(cohorts: Mapping[str, pd.DataFrame], least: int) -> pd.DataFrame:
    """Return each cohort's profile as text.

    A score that fewer than `least` of the first cohort have is joined to its neighbour.
    """
    runs = merged(_pirads_counts(next(iter(cohorts.values())))[:, None], (least,))
    rows = []
    for name, frame in cohorts.items():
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


def scaled(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(psa=np.log(frame["psa"]), volume=np.log(frame["volume"]), pirads=frame["pirads"].clip(2))


def _pirads_counts(frame: pd.DataFrame) -> np.ndarray:
    return np.array([(frame["pirads"].clip(2) == level).sum() for level in PIRADS_LEVELS])


def _pirads_title(run: slice) -> str:
    low, high = PIRADS_LEVELS[run.start], PIRADS_LEVELS[run.stop - 1]
    if run.start == 0:
        return f"PI-RADS ≤ {high}"
    return f"PI-RADS {low}" if low == high else f"PI-RADS {low}–{high}"
