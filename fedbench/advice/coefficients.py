"""An option's final model, fitted on all the hospital's patients, as a formula that a spreadsheet can compute."""

import dataclasses

import numpy as np
import pandas as pd

from fedbench.advice.assessment import STRATEGIES, Assessment, arm
from fedbench.advice.rule import ETTALA, NOH
from fedbench.benchmarks.prostate import (
    ETTALA_INTERCEPT,
    ETTALA_SLOPES,
    NOH_INTERCEPT,
    NOH_SLOPES,
    PSA_KNOTS,
    paper_columns,
)
from fedbench.datasets.prostate.release import COLUMNS
from fedbench.engine.tables.features import apply_features
from fedbench.engine.tables.holding import predictions
from fedbench.engine.tables.splits import Split


def _spline(first: float) -> str:
    third, last = PSA_KNOTS[2:]
    return (
        f"max(psa - {first}, 0)^3 - (max(psa - {third}, 0)^3 * {last - first:.2f} "
        f"- max(psa - {last}, 0)^3 * {third - first:.2f}) / {last - third:.2f}"
    )


_DEFINITIONS = {
    "intercept": "1",
    "age": "age in years",
    "psa": "PSA in ng/ml, doubled under 5-ARI use",
    "volume": "prostate volume in ml, divided by 0.7 under 5-ARI use",
    **{f"psa_spline_{i}": _spline(PSA_KNOTS[i]) for i in (0, 1)},
    **{f"pirads_{score}": f"1 if PI-RADS is {score}, else 0" for score in (3, 4, 5)},
    "suspicion": "0 if PI-RADS is 2 or less, else PI-RADS - 1",
    "density": "1, plus how many of 0.06, 0.09, 0.14, 0.19 and 0.24 lie below PSA / volume",
}
_CALCULATORS = {
    ETTALA: {"intercept": ETTALA_INTERCEPT, **ETTALA_SLOPES},
    NOH: {"intercept": NOH_INTERCEPT, **NOH_SLOPES},
}


def coefficients(assessment: Assessment, option: str) -> pd.DataFrame:
    """`term, coefficient, definition`. The logit is the sum of each coefficient times its term."""
    values = _CALCULATORS.get(option) or _fitted(assessment, option)
    rows = [(term, value, _DEFINITIONS[term]) for term, value in values.items()]
    return pd.DataFrame(rows, columns=["term", "coefficient", "definition"])


def _fitted(assessment: Assessment, option: str) -> dict[str, float]:
    experiment, terms = assessment.experiment, list(apply_features(paper_columns, assessment.patients[:1], COLUMNS))
    # A strategy may store its weights in any form, but its logits are linear: read them at 0 and at each unit vector.
    probes = np.eye(len(terms) + 1)[:, 1:]
    probed = dataclasses.replace(
        experiment,
        tables={silo: np.vstack([table, probes]) for silo, table in experiment.tables.items()},
        labels={silo: np.pad(labels, (0, len(probes))) for silo, labels in experiment.labels.items()},
        splits=_LastRows(len(probes)),
    )
    intercept, *logits = predictions(STRATEGIES[option], [arm(option)], probed, np.arange(1))[0][0].tolist()
    return {"intercept": intercept} | {term: logit - intercept for term, logit in zip(terms, logits, strict=True)}


@dataclasses.dataclass(frozen=True)
class _LastRows:
    """Splits that score a table's last rows, and train on all others."""

    count: int

    def draw(
        self, silo: str, labels: np.ndarray, seed: int, repeats: np.ndarray, patients: np.ndarray | None = None
    ) -> Split:
        return Split(*np.split(np.arange(len(labels), dtype=np.int32)[None], [-self.count], axis=1))

    def train_size(self, patients: int) -> int:
        return patients - self.count
