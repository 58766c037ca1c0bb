"""A label of 0 or 1, predicted by one logit."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn.functional import logsigmoid

from fedbench.columns import LABEL, Column
from fedbench.metrics import calibration, clinical, ranking
from fedbench.metrics.metric import Metric
from fedbench.outcomes.base import Outcome
from fedbench.utils.errors import unknown_name

_ONE_CLASS = "the scored patients are all of one class"
_calibration = partial(Metric, better=None, scale="plain", by_median=True, needs_both_classes=True)
_METRICS = {
    "auc": Metric(ranking.auc, "AUC", undefined_when=_ONE_CLASS, needs_both_classes=True),
    "ap": Metric(ranking.average_precision, "AP", undefined_when=_ONE_CLASS, needs_both_classes=True),
    "brier": Metric(calibration.brier, "Brier", "lower"),
    "log_loss": Metric(calibration.log_loss, "log loss", "lower", "plain"),
    "calibration_intercept": _calibration(
        calibration.calibration_intercept, "calibration intercept", undefined_when=_ONE_CLASS
    ),
    "calibration_slope": _calibration(
        calibration.calibration_slope, "calibration slope", undefined_when="the two classes' predictions do not overlap"
    ),
    "accuracy": Metric(clinical.accuracy, "accuracy"),
    "balanced_accuracy": Metric(
        clinical.balanced_accuracy, "balanced accuracy", undefined_when=_ONE_CLASS, needs_both_classes=True
    ),
    "prevalence": Metric(clinical.prevalence, "prevalence", None),
}


@dataclass(frozen=True)
class Binary(Outcome):
    """An outcome of 0 or 1. Its linear model has kernels of its own, in `learners.logistic_kernels`."""

    name = "binary"
    criterion = "log_loss"
    curvature = 0.25

    @property
    def flags(self) -> tuple[Column, ...]:
        return self.columns

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return _METRICS

    def metric(self, name: str) -> Metric:
        """`net_benefit_10`, `avoided_10` and `missed_10` act at a risk of 10%, and so for 1 to 99."""
        if name in _METRICS:
            return _METRICS[name]
        family, _, percent = name.rpartition("_")
        if percent.isdecimal() and 0 < int(percent) < 100:
            title, threshold = f"{family.replace('_', ' ')} at {percent}%", int(percent) / 100
            if family == "net_benefit":
                return Metric(partial(clinical.net_benefit, threshold=threshold), title)
            if family == "avoided":
                return Metric(partial(clinical.avoided, threshold=threshold), title)
            if family == "missed":
                missed = partial(clinical.missed, threshold=threshold)
                return Metric(missed, title, "lower", undefined_when="no scored patient is positive")
        raise unknown_name("metric", name, [*_METRICS, "net_benefit_PERCENT", "avoided_PERCENT", "missed_PERCENT"])

    def targets(self, frame: pd.DataFrame) -> np.ndarray:
        return frame[LABEL].to_numpy(np.uint8, copy=True)

    def fault_in(self, frame: pd.DataFrame) -> str | None:
        return None if frame[LABEL].isin([0, 1]).all() else "0 or 1"

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def summary(self, frame: pd.DataFrame) -> dict[str, float]:
        return {"positive": int(frame[LABEL].sum())}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(outputs, targets).sum()

    def slopes(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        risks = outputs.sigmoid()
        return risks - targets, risks * (1 - risks)

    def base_rate(self, targets: np.ndarray) -> np.ndarray:
        return log_odds(targets.sum(1), targets.shape[1])

    def blend(self, outputs: Tensor, shares: Tensor) -> Tensor:
        return mean_risk(outputs, shares)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return (1 - targets) * logits - logsigmoid(logits)


def log_odds(positives: np.ndarray, patients: np.ndarray | int) -> np.ndarray:
    """Return the log odds. Half a patient in each class keeps the odds of a one-class silo finite."""
    return np.log((positives + 0.5) / (patients - positives + 0.5))


def mean_risk(logits: Tensor, shares: Tensor) -> Tensor:
    """The logit of the mean probability, in a form that stays finite when every member is certain."""
    return (shares.log() + logsigmoid(logits)).logsumexp(0) - (shares.log() + logsigmoid(-logits)).logsumexp(0)


def thresholds_in(names: tuple[str, ...], family: str) -> list[int]:
    """The percentages at which `names` hold a metric of this family."""
    return [int(name.removeprefix(f"{family}_")) for name in names if name.startswith(f"{family}_")]
