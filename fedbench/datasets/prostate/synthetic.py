"""Made-up patients, drawn from rounded summary figures of the 11 real hospitals. The true risk is known."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from fedbench.columns import LABEL
from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.prostate.release import COLUMNS
from fedbench.datasets.tabular import TabularDataset
from fedbench.utils.errors import FedbenchError
from fedbench.utils.scalars import number, whole


@dataclass(frozen=True)
class CohortProfile:
    """A hospital's summary figures. Pairs are a mean and a standard deviation."""

    patients: int
    prevalence: float
    age: tuple[float, float]
    log_psa: tuple[float, float]
    log_volume: tuple[float, float]
    pirads_shares: tuple[float, float, float, float]
    """The shares of PI-RADS 2 or less, 3, 4 and 5."""


PROFILES = {
    "es": CohortProfile(1640, 0.46, (67.8, 7.9), (2.21, 0.85), (4.00, 0.51), (0.14, 0.19, 0.43, 0.24)),
    "kr": CohortProfile(999, 0.33, (66.2, 8.4), (2.06, 0.84), (3.71, 0.42), (0.08, 0.38, 0.38, 0.16)),
    "de1": CohortProfile(774, 0.43, (64.6, 9.2), (2.13, 0.58), (3.86, 0.51), (0.03, 0.23, 0.49, 0.25)),
    "ch2": CohortProfile(530, 0.33, (67.4, 8.4), (2.44, 0.67), (3.72, 0.49), (0.29, 0.28, 0.29, 0.13)),
    "ch1": CohortProfile(312, 0.27, (66.1, 9.0), (2.29, 0.77), (3.84, 0.53), (0.42, 0.15, 0.22, 0.21)),
    "us2": CohortProfile(310, 0.48, (65.4, 7.6), (2.04, 0.67), (3.84, 0.46), (0.11, 0.07, 0.63, 0.19)),
    "us1": CohortProfile(280, 0.45, (62.0, 8.3), (1.73, 0.49), (3.82, 0.50), (0.15, 0.23, 0.49, 0.13)),
    "nl": CohortProfile(266, 0.26, (65.4, 6.5), (2.47, 0.60), (4.00, 0.55), (0.54, 0.11, 0.19, 0.17)),
    "it": CohortProfile(218, 0.12, (64.8, 7.1), (2.08, 0.60), (4.00, 0.46), (0.20, 0.42, 0.26, 0.12)),
    "de2": CohortProfile(162, 0.47, (64.2, 8.3), (1.98, 0.72), (3.73, 0.53), (0.10, 0.20, 0.33, 0.36)),
    "gb": CohortProfile(133, 0.29, (63.7, 8.9), (2.21, 0.90), (3.83, 0.48), (0.17, 0.35, 0.22, 0.26)),
}
TYPICAL = CohortProfile(2000, 0.4, (65.0, 8.0), (2.2, 0.8), (3.8, 0.5), (0.2, 0.25, 0.35, 0.2))
"""No hospital in particular: round figures for men referred for biopsy."""

TRUE_SLOPES = {"age": 0.05, "log_psa": 0.7, "log_volume": -1.5, "pirads_3": 1.0, "pirads_4": 2.5, "pirads_5": 3.7}
TRUE_INTERCEPTS = {
    "es": -1.4,
    "kr": -2.17,
    "de1": -1.75,
    "ch2": -2.1,
    "ch1": -2.33,
    "us2": -1.47,
    "us1": -0.86,
    "nl": -1.9,
    "it": -3.08,
    "de2": -1.65,
    "gb": -2.33,
}
"""Each makes the hospital's expected prevalence that of its profile."""

# Within hospitals, between age, log PSA, log volume and PI-RADS.
_CORRELATION = np.array([[1, 0.15, 0.1, 0.25], [0.15, 1, 0.2, 0.2], [0.1, 0.2, 1, -0.15], [0.25, 0.2, -0.15, 1]])
MAX_SCALE = 1000

CARD = Card(
    name="prostate-synthetic",
    title="Synthetic prostate biopsy cohorts",
    summary="Generated patients in the shape of the 11 `prostate` hospitals. It needs no download.",
    source="Generated from rounded means, spreads and shares of the real cohorts. It holds no real patient.",
    terms="MIT, as fedbench.",
    silos={silo: SiloCard(f"Synthetic {silo}") for silo in PROFILES},
    notes=(
        "The true logit is linear in age, log PSA, log volume and PI-RADS indicators. All hospitals share the slopes, "
        "and each has its own intercept.",
        "Real hospitals differ in their slopes too, so results here do not say which method is best for them.",
    ),
    synthetic=True,
)


def draw_patients(profile: CohortProfile, count: int, random: np.random.RandomState) -> pd.DataFrame:
    """Unlabelled patients. RandomState is used because NumPy has frozen its stream."""
    age, psa, volume, suspicion = np.linalg.cholesky(_CORRELATION) @ random.standard_normal((4, count))
    edges = np.cumsum(profile.pirads_shares)[:3] / sum(profile.pirads_shares)
    return pd.DataFrame(
        {
            "age": np.round(profile.age[0] + profile.age[1] * age),
            "psa": np.exp(profile.log_psa[0] + profile.log_psa[1] * psa).round(2).clip(min=0.01),
            "volume": np.exp(profile.log_volume[0] + profile.log_volume[1] * volume).round(1),
            "pirads": 2 + np.searchsorted(edges, ndtr(suspicion)),
        }
    )


def risk_terms(patients: pd.DataFrame) -> pd.DataFrame:
    """The columns that `TRUE_SLOPES` multiply."""
    terms = {"age": patients["age"], "log_psa": np.log(patients["psa"]), "log_volume": np.log(patients["volume"])}
    return pd.DataFrame(terms | {f"pirads_{score}": patients["pirads"] == score for score in (3, 4, 5)}, dtype=float)


def load(seed: int = 0, scale: float = 1.0) -> TabularDataset:
    """`scale` multiplies every hospital's size."""
    seed = whole("seed", seed)
    scale = number("scale", scale)
    if not 0 <= seed < 2**32:
        raise FedbenchError(f"seed must be from 0 to {2**32 - 1}, not {seed}.")
    if not 0 < scale <= MAX_SCALE:
        raise FedbenchError(f"scale must be above 0 and at most {MAX_SCALE}, not {scale}.")
    frames, true_risk = {}, {}
    for position, (silo, profile) in enumerate(PROFILES.items()):
        random = np.random.RandomState([seed, position])
        patients = draw_patients(profile, max(round(profile.patients * scale), 1), random)
        true_risk[silo] = expit(TRUE_INTERCEPTS[silo] + (risk_terms(patients) @ pd.Series(TRUE_SLOPES)).to_numpy())
        frames[silo] = patients.assign(**{LABEL: (random.uniform(size=len(patients)) < true_risk[silo]).astype(int)})
    return TabularDataset(CARD, frames, dict.fromkeys(frames, COLUMNS), true_risk)
