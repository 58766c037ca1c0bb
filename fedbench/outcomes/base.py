"""The contract of an outcome. Only `name`, `metrics`, `criterion`, `loss` and `base_rate` have no default."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.columns import LABEL, Column, as_numbers
from fedbench.metrics.metric import Metric
from fedbench.utils.errors import unknown_name

Kernel = Callable[[np.ndarray, np.ndarray, np.ndarray, bool], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""A linear model's summed loss, gradient and Hessian in many repeats. `outcomes.kernels` gives the layout."""


class Profile(NamedTuple):
    """A group of an outcome's metrics, which a report draws side by side."""

    title: str
    axis: str
    metrics: Mapping[str, str]
    """Each one's name, by its label on the axis."""


@dataclass(frozen=True)
class Outcome(ABC):
    """What is predicted. Subclass it as a frozen dataclass.

    A model gives each patient `outputs` of this outcome's `shape`, such as a logit. `targets` are what happened.
    """

    name: ClassVar[str]
    """A method that suits only this outcome lists it in `needs`."""
    criterion: ClassVar[str]
    """The metric by which held-out training rows choose a setting. Silos count in it by their patients."""
    curvature: ClassVar[float] = 1.0
    """About the largest second derivative of one patient's loss. Learning rates are inversely proportional to it."""
    shift_free: ClassVar[bool] = False
    """Whether adding one number to all outputs leaves the loss as it is, so that an intercept must be held at 0."""
    in_units: ClassVar[bool] = False
    """Whether outputs are in the targets' own unit. Models then train on standardized targets."""

    def __init_subclass__(cls) -> None:
        # An inherited formula would be that of the parent's loss.
        if "loss" in vars(cls) and "gradient" not in vars(cls):
            cls.gradient = Outcome.gradient  # type: ignore[method-assign]

    @property
    def columns(self) -> tuple[Column, ...]:
        """The columns of a table that hold the outcome."""
        return (Column(LABEL),)

    @property
    def flags(self) -> tuple[Column, ...]:
        """The outcome's columns that hold 0 or 1, which a file may spell as no and yes."""
        return ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one patient's outputs."""
        return ()

    @property
    def outputs(self) -> int:
        return math.prod(self.shape)

    @property
    @abstractmethod
    def metrics(self) -> Mapping[str, Metric]:
        """The metrics, by their names in `scores.parquet`. The first ranks a board."""

    def metric(self, name: str) -> Metric:
        if name not in (known := self.metrics):
            raise unknown_name("metric", name, known)
        return known[name]

    @property
    def profile(self) -> Profile | None:
        return None

    def targets(self, frame: pd.DataFrame) -> np.ndarray:
        """(patients,), or (patients, columns) if there are several columns."""
        values = as_numbers(frame, self.columns)
        return values[:, 0] if len(self.columns) == 1 else values

    def fault_in(self, frame: pd.DataFrame) -> str | None:
        """What every row must have, if some row does not."""
        return None if np.isfinite(self.targets(frame)).all() else "a known, finite value"

    def pooled(self, silos: Sequence[np.ndarray]) -> np.ndarray:
        """Several silos' (repeats, patients, ...) targets, as those of one."""
        return np.concatenate(silos, 1)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A uint8 for each patient. A split takes the same share of each value."""
        return np.zeros(len(targets), np.uint8)

    def summary(self, frame: pd.DataFrame) -> dict[str, float]:
        """A few figures that describe one silo."""
        return {f"mean {column.name}": float(frame[column.name].mean()) for column in self.columns}

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Summed over patients, in plain torch."""

    @property
    def kernel(self) -> Kernel | None:
        """A fast path for linear models. Without it, torch differentiates `loss`."""
        return None

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss's derivative by each output. A formula is quicker than torch's differentiation."""
        return torch.func.grad(self.loss)(outputs, targets)

    def slopes(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The `gradient`, and the second derivative by each output or a bound on that. Trees grow by them."""
        return self.gradient(outputs, targets), torch.full_like(outputs, self.curvature)

    def unbounded(self, targets: np.ndarray) -> np.ndarray:
        """(repeats, outputs): those whose intercept has no finite optimum on these (repeats, patients, ...) targets."""
        return np.zeros((len(targets), self.outputs), bool)

    @abstractmethod
    def base_rate(self, targets: np.ndarray) -> np.ndarray:
        """The `(repeats, *shape)` outputs of a model that knows only these `(repeats, patients, ...)` targets."""

    def blend(self, outputs: Tensor, shares: Tensor) -> Tensor:
        """An ensemble's outputs, from its members' along the first axis. `shares` broadcast over those."""
        return (shares * outputs).sum(0)


@np.errstate(invalid="ignore", over="ignore")
def score(
    outputs: np.ndarray,
    targets: np.ndarray,
    outcome: Outcome,
    metrics: Sequence[str],
    resamples: Sequence[np.ndarray | None] = (None,),
) -> np.ndarray:
    """Return the (repeats, metrics) scores, or those of one repeat on each resample of its rows. None is all rows."""
    pairs = (
        (outputs, targets) if rows is None else (outputs.take(rows, 1), targets.take(rows, 1)) for rows in resamples
    )
    return np.concatenate([np.stack([outcome.metric(name).compute(*pair) for name in metrics], 1) for pair in pairs])
