"""Lesions in a scan, predicted by a logit for each voxel."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit
from torch import Tensor

from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.lesion import Extraction, score_cases
from fedbench.metrics.metric import Metric
from fedbench.metrics.overlap import dice_of
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import cross_entropy, log_odds, mean_risk

EXTRACTION = Extraction("dynamic")
"""From a map of probabilities to candidate lesions."""
_SMOOTHING = 1e-5
_ONE_CLASS = "the drawn patients are all of one class"


def _dice(logits: np.ndarray, masks: np.ndarray) -> np.ndarray:
    return mean_of_defined(np.array([list(map(dice_of, *pair)) for pair in zip(logits >= 0, masks, strict=True)]))


def _detection(figure: str, logits: np.ndarray, masks: np.ndarray) -> np.ndarray:
    names = list(map(str, range(masks.shape[1])))
    cohorts = (
        score_cases(zip(names, *pair, strict=True), EXTRACTION) for pair in zip(expit(logits), masks, strict=True)
    )
    return np.array([getattr(cohort, figure) for cohort in cohorts])


_METRICS = {
    "score": Metric(partial(_detection, "score"), "score", undefined_when=_ONE_CLASS),
    "auroc": Metric(partial(_detection, "auroc"), "AUROC", undefined_when=_ONE_CLASS),
    "ap": Metric(partial(_detection, "ap"), "AP", undefined_when=_ONE_CLASS),
    "dice": Metric(_dice, "Dice", undefined_when="no drawn patient has a lesion, and none is predicted"),
}


@dataclass(frozen=True)
class Segmentation(Outcome):
    """Outputs and targets have a scan's own shape. An imaging benchmark scores one study at a time, to spare memory."""

    name = "segmentation"
    criterion = "score"

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return _METRICS

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return np.array([mask.any() for mask in targets], np.uint8)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each study's soft Dice loss, plus its voxels' mean cross-entropy."""
        logits, masks = outputs.flatten(1), targets.flatten(1)
        risks = logits.sigmoid()
        overlap = (2 * (risks * masks).sum(1) + _SMOOTHING) / (risks.sum(1) + masks.sum(1) + _SMOOTHING)
        return (1 - overlap + cross_entropy(logits, masks).mean(1)).sum()

    def base_rate(self, targets: np.ndarray) -> np.ndarray:
        return log_odds(np.count_nonzero(targets, axis=1), targets.shape[1])

    def blend(self, outputs: Tensor, shares: Tensor) -> Tensor:
        return mean_risk(outputs, shares)
