"""Several labels of 0 or 1, each predicted by a logit. One that is unknown counts in neither loss nor score."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
from torch import Tensor

from fedbench.columns import Column
from fedbench.metrics import calibration, ranking
from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.metric import Metric
from fedbench.outcomes.base import Kernel, Outcome, Profile
from fedbench.outcomes.binary import cross_entropy, log_odds, mean_risk
from fedbench.outcomes.kernels import gram, zeros_for
from fedbench.utils.errors import FedbenchError
from fedbench.utils.jit import kernel

MAX_LABELS = 50
_ONE_CLASS = "the scored patients' known labels are all of one class"
_UNKNOWN = "no scored patient has a known label"


@dataclass(frozen=True)
class Labels(Outcome):
    """Each of `labels` names a column. A silo that never records one may lack the column."""

    name = "labels"
    criterion = "log_loss"
    curvature = 0.25

    labels: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", tuple(self.labels))
        if not 2 <= len(set(self.labels)) == len(self.labels) <= MAX_LABELS:
            raise FedbenchError(f"An outcome needs from 2 to {MAX_LABELS} labels, each named once.")

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(Column(name, may_be_unknown=True) for name in self.labels)

    @property
    def flags(self) -> tuple[Column, ...]:
        return self.columns

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.labels),)

    @cached_property
    def metrics(self) -> Mapping[str, Metric]:
        each = {
            f"auc_{name}": Metric(partial(_of_label, ranking.auc, label), f"AUC of {name}", undefined_when=_ONE_CLASS)
            for label, name in enumerate(self.labels)
        }
        return {
            "auc": Metric(partial(_over_labels, ranking.auc), "AUC", undefined_when=_ONE_CLASS),
            "ap": Metric(partial(_over_labels, ranking.average_precision), "AP", undefined_when=_ONE_CLASS),
            "log_loss": Metric(partial(_over_known, calibration.log_loss), "log loss", "lower", "plain", _UNKNOWN),
            "brier": Metric(partial(_over_known, calibration.brier), "Brier", "lower", undefined_when=_UNKNOWN),
        } | each

    @property
    def profile(self) -> Profile:
        return Profile("AUC by label", "label", {name: f"auc_{name}" for name in self.labels})

    def fault_in(self, frame: pd.DataFrame) -> str | None:
        return None if np.isin(np.nan_to_num(self.targets(frame)), [0, 1]).all() else "0, 1 or unknown"

    def summary(self, frame: pd.DataFrame) -> dict[str, float]:
        positives = np.nansum(self.targets(frame), 0)
        return {f"{name} positive": int(count) for name, count in zip(self.labels, positives, strict=True)}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (cross_entropy(outputs, targets.nan_to_num(0.0)) * ~targets.isnan()).sum()

    @property
    def kernel(self) -> Kernel:
        return _derivatives

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.sigmoid() - targets).masked_fill(targets.isnan(), 0.0)

    def slopes(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        risks = outputs.sigmoid()
        return self.gradient(outputs, targets), risks * (1 - risks) * ~targets.isnan()

    def unbounded(self, targets: np.ndarray) -> np.ndarray:
        return ~((targets == 0).any(1) & (targets == 1).any(1))

    def base_rate(self, targets: np.ndarray) -> np.ndarray:
        return log_odds(np.nansum(targets, 1), (~np.isnan(targets)).sum(1))

    def blend(self, outputs: Tensor, shares: Tensor) -> Tensor:
        return mean_risk(outputs, shares)


BinaryMetric = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _over_known(compute: BinaryMetric, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    values = np.full(len(logits), np.nan)
    for r, known in enumerate(~np.isnan(targets)):
        if known.any():
            values[r] = compute(logits[r][known][None], targets[r][known][None].astype(np.uint8))[0]
    return values


def _of_label(compute: BinaryMetric, label: int, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return _over_known(compute, logits[..., label], targets[..., label])


def _over_labels(compute: BinaryMetric, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    each = [_of_label(compute, label, logits, targets) for label in range(logits.shape[-1])]
    return mean_of_defined(np.array(each), 0)


@kernel
def _derivatives(
    design: np.ndarray, targets: np.ndarray, weights: np.ndarray, curved: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    loss, gradient, hessian = zeros_for(weights, curved)
    _, width, patients = design.shape
    labels = targets.shape[2]
    residuals, curvatures = np.empty((labels, patients)), np.empty(patients)
    for r in range(len(weights)):
        x, y = design[r % len(design)], targets[r % len(targets)]
        logits = np.dot(weights[r].reshape(labels, width), x)
        for k in range(labels):
            for i in range(patients):
                residuals[k, i] = curvatures[i] = 0.0
                if not np.isnan(y[i, k]):
                    z = logits[k, i]
                    small = np.exp(-abs(z))
                    loss[r] += max(z, 0.0) - y[i, k] * z + np.log1p(small)
                    residuals[k, i] = (1.0 if z > 0 else small) / (1 + small) - y[i, k]
                    curvatures[i] = small / (1 + small) ** 2
            if curved:
                hessian[r, k * width : (k + 1) * width, k * width : (k + 1) * width] = gram(x, curvatures)
        gradient[r] = np.dot(residuals, x.T).ravel()
    return loss, gradient, hessian
