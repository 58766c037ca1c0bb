"""One of several classes, predicted by a logit for each."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
from scipy.special import log_softmax
from torch import Tensor

from fedbench.columns import LABEL, Column
from fedbench.metrics import ranking
from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.metric import Metric
from fedbench.outcomes.base import Kernel, Outcome, Profile
from fedbench.outcomes.kernels import gram, zeros_for
from fedbench.utils.errors import FedbenchError
from fedbench.utils.jit import kernel

MAX_CLASSES = 50


@dataclass(frozen=True)
class Classes(Outcome):
    """The column `label` holds a class's name, and the target is its position in `classes`."""

    name = "classes"
    criterion = "log_loss"
    curvature = 0.5
    shift_free = True

    classes: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", tuple(self.classes))
        if not 2 <= len(set(self.classes)) == len(self.classes) <= MAX_CLASSES:
            raise FedbenchError(f"An outcome needs from 2 to {MAX_CLASSES} classes, each named once.")

    @property
    def columns(self) -> tuple[Column, ...]:
        return (Column(LABEL, "categorical", self.classes),)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.classes),)

    @cached_property
    def metrics(self) -> Mapping[str, Metric]:
        recalls = {
            f"recall_{name}": Metric(partial(_recall, code), f"recall of {name}", undefined_when="none is of the class")
            for code, name in enumerate(self.classes)
        }
        return {
            "auc": Metric(_auc, "AUC", undefined_when="the scored patients are all of one class"),
            "balanced_accuracy": Metric(_balanced_accuracy, "balanced accuracy"),
            "accuracy": Metric(_accuracy, "accuracy"),
            "log_loss": Metric(_log_loss, "log loss", "lower", "plain"),
            "brier": Metric(_brier, "Brier", "lower"),
        } | recalls

    @property
    def profile(self) -> Profile:
        return Profile("Recall by class", "class", {name: f"recall_{name}" for name in self.classes})

    def fault_in(self, frame: pd.DataFrame) -> str | None:
        return super().fault_in(frame) and f"one of {', '.join(map(repr, self.classes))}"

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets.astype(np.uint8)

    def summary(self, frame: pd.DataFrame) -> dict[str, float]:
        return {f"class {name}": int((frame[LABEL] == name).sum()) for name in self.classes}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -outputs.log_softmax(-1).gather(-1, targets.long()[:, None]).sum()

    @property
    def kernel(self) -> Kernel:
        return _derivatives

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        is_true = targets[:, None] == torch.arange(self.outputs, device=targets.device)
        return outputs.softmax(-1) - is_true.to(outputs.dtype)

    def slopes(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Twice the Hessian's diagonal bounds the whole of it."""
        chances = outputs.softmax(-1)
        return self.gradient(outputs, targets), 2 * chances * (1 - chances)

    def unbounded(self, targets: np.ndarray) -> np.ndarray:
        return _one_hot(targets, self.outputs).sum(1) == 0

    def base_rate(self, targets: np.ndarray) -> np.ndarray:
        """Half a patient in each class keeps an absent one possible."""
        return np.log(_one_hot(targets, self.outputs).sum(1) + 0.5)

    def blend(self, outputs: Tensor, shares: Tensor) -> Tensor:
        return (shares.log() + outputs.log_softmax(-1)).logsumexp(0)


def _one_hot(targets: np.ndarray, classes: int) -> np.ndarray:
    return targets[..., None] == np.arange(classes)


def _auc(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The mean over the classes that occur, of each against the rest."""
    chances = np.ascontiguousarray(np.moveaxis(log_softmax(logits, -1), -1, 0))
    each = [ranking.auc(own, (targets == code).view(np.uint8)) for code, own in enumerate(chances)]
    return mean_of_defined(np.array(each), 0)


def _recall(code: int, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return ((logits.argmax(-1) == code) & (targets == code)).sum(1) / (targets == code).sum(1)


def _balanced_accuracy(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return mean_of_defined(np.array([_recall(code, logits, targets) for code in range(logits.shape[-1])]), 0)


def _accuracy(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return (logits.argmax(-1) == targets).mean(1)


def _log_loss(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return -np.take_along_axis(log_softmax(logits, -1), targets.astype(int)[..., None], -1).mean((1, 2))


def _brier(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Halved, so that it runs from 0 to 1, and is the usual one for two classes."""
    return np.square(np.exp(log_softmax(logits, -1)) - _one_hot(targets, logits.shape[-1])).sum(-1).mean(1) / 2


@kernel
def _derivatives(
    design: np.ndarray, targets: np.ndarray, weights: np.ndarray, curved: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    loss, gradient, hessian = zeros_for(weights, curved)
    width = design.shape[1]
    classes = weights.shape[1] // width
    for r in range(len(weights)):
        x, y = design[r % len(design)], targets[r % len(targets)]
        chances = np.dot(weights[r].reshape(classes, width), x)
        for i in range(len(y)):
            top, total = chances[0, i], 0.0
            for k in range(1, classes):
                top = max(top, chances[k, i])
            loss[r] += top - chances[int(y[i]), i]
            for k in range(classes):
                chances[k, i] = np.exp(chances[k, i] - top)
                total += chances[k, i]
            loss[r] += np.log(total)
            for k in range(classes):
                chances[k, i] /= total
        for k in range(classes if curved else 0):
            for m in range(k + 1):
                block = gram(x, chances[k] * ((k == m) - chances[m]))
                hessian[r, k * width : (k + 1) * width, m * width : (m + 1) * width] = block
                hessian[r, m * width : (m + 1) * width, k * width : (k + 1) * width] = block
        for i in range(len(y)):
            chances[int(y[i]), i] -= 1
        gradient[r] = np.dot(chances, x.T).ravel()
    return loss, gradient, hessian
