"""What a dataset's network is trained and scored by: a built-in outcome, the user's own loss and metrics, or both."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedbench.metrics.metric import Metric
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.segmentation import Segmentation
from fedbench.utils.errors import FedbenchError

LOSS = "loss"
_OF_BINARY = ("auc", "ap", "accuracy", "balanced_accuracy", "brier", "log_loss")


@dataclass(frozen=True, eq=False)
class DatasetOutcome(Outcome):
    """An outcome whose outputs and targets are as the network and the dataset give them."""

    base: Outcome | None
    own_loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """The user's loss of a batch's outputs and targets, as a mean."""
    own_metrics: Mapping[str, Callable[[np.ndarray, np.ndarray], Any]] = field(default_factory=dict)
    """The user's metrics, which take all targets and then all outputs, as in scikit-learn and FLamby."""
    better: Literal["higher", "lower"] = "higher"
    squashing: str | None = None
    """What the network ends in, where that is a sigmoid or a softmax. `base` needs it undone."""
    event_first: bool = False
    """Whether survival targets are (event, time), as FLamby has them."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.base.name if self.base else "own"

    @property
    def criterion(self) -> str:  # type: ignore[override]
        return self.base.criterion if self.base else LOSS

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape if self.base else ()

    @cached_property
    def metrics(self) -> Mapping[str, Metric]:
        found = {
            name: Metric(partial(_own_metric, compute), name, self.better, "plain", "it failed on the drawn patients")
            for name, compute in self.own_metrics.items()
        }
        if self.base is None:
            return found | {LOSS: Metric(self._mean_loss, LOSS, "lower", "plain")}
        names = _OF_BINARY if self.base.name == "binary" else self.base.metrics
        return found | {name: self.base.metric(name) for name in names if name not in found}

    def takes_raw(self, metric: str) -> bool:
        """Whether it takes outputs and targets as they are, and not `for_base`."""
        return self.base is None or metric in self.own_metrics

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.own_loss is None:
            assert self.base is not None
            return self.base.loss(*self.for_base(outputs, targets))
        loss = self.own_loss
        if isinstance(loss, torch.nn.Module) and outputs.device.type != "cpu":
            loss = copy.deepcopy(loss).to(outputs.device)
        return len(targets) * torch.as_tensor(loss(outputs, targets)).mean()

    def for_base(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        assert self.base is not None
        if self.squashing:
            # mps has no float64.
            outputs = outputs.double() if outputs.device.type == "cpu" else outputs.float()
            margin = max(1e-12, torch.finfo(outputs.dtype).eps)
            outputs = outputs.clamp(margin, 1 - margin)
            outputs = outputs.logit() if self.squashing == "sigmoid" else outputs.log()
        targets = shaped(self.base, targets)
        if isinstance(self.base, Segmentation):
            if outputs.shape[1] == 1:
                outputs = torch.cat([torch.zeros_like(outputs), outputs], 1)
            return outputs, targets
        if self.base.name == "survival":
            targets = torch.nn.functional.pad(self.in_order(targets), (0, 1))
        return outputs.reshape(len(outputs), *self.base.shape), targets.to(outputs.dtype)

    def as_arrays(self, outputs: Tensor, targets: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs and targets as the metrics of `base` take them, where that is no mask."""
        logits, truth = self.for_base(outputs.double(), targets)
        return logits.numpy(), truth.numpy().astype("u1" if self.name == "binary" else float)

    def in_order(self, targets: Tensor) -> Tensor:
        """Return targets with survival's time before its event."""
        return targets.flip(-1) if self.event_first else targets

    def strata(self, targets: np.ndarray) -> np.ndarray:
        if self.base is None:
            return super().strata(targets)
        return self.base.strata(self.in_order(shaped(self.base, torch.from_numpy(targets))).numpy())

    def base_rate(self, targets: np.ndarray) -> np.ndarray:
        raise FedbenchError("A dataset's benchmark has no base rate.")

    def _mean_loss(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        pairs = zip(torch.from_numpy(outputs), torch.from_numpy(targets), strict=True)
        return np.array([float(self.loss(*pair)) / len(pair[1]) for pair in pairs])


def base_of(outcome: Outcome) -> Outcome:
    """Return the built-in outcome behind a dataset's, or any other as it is."""
    return getattr(outcome, "base", None) or outcome


def _own_metric(compute: Callable[..., Any], outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.array([float(compute(truth, own)) for own, truth in zip(outputs, targets, strict=True)])


def shaped(outcome: Outcome, targets: Tensor) -> Tensor:
    """Return the targets without an axis of length 1 for the one target, or for a mask's one channel."""
    return targets.squeeze(1) if targets.ndim > 1 and outcome.name != "labels" else targets


def fault_in(outcome: Outcome, targets: Tensor) -> str | None:
    """What every target must be, if one of this batch is not."""
    values = shaped(outcome, targets).double()
    whole = (values == values.round()) & (values >= 0)
    if outcome.name == "binary":
        return None if values.ndim == 1 and (whole & (values <= 1)).all() else "0 or 1"
    if outcome.name in ("classes", "segmentation"):
        sound = (values.ndim == 1) == (outcome.name == "classes") and (whole & (values < outcome.outputs)).all()
        kind = "a class's number" if outcome.name == "classes" else "a mask of classes' numbers"
        return None if sound else f"{kind}, from 0 to {outcome.outputs - 1}"
    if outcome.name == "labels":
        sound = values.shape[1:] == outcome.shape and (values.isnan() | (whole & (values <= 1))).all()
        return None if sound else f"{outcome.outputs} values of 0, 1 or NaN"
    if outcome.name == "survival":
        sound = values.shape[1:] == (2,) and ((values[:, 0] >= 0) & whole[:, 1] & (values[:, 1] <= 1)).all()
        return None if sound else "a time of 0 or more and an event of 0 or 1, in one order at every silo"
    return None if values.isfinite().all() and (values.ndim == 1 or outcome.name != "number") else "one finite number"
