"""The contract of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedbench.core import Budget, Learner, Strategy
from fedbench.data.features import Encoder
from fedbench.outcomes.base import Outcome
from fedbench.strategies.fedavg import FedAvg


class Problem(NamedTuple):
    """All that a learner is built from. It holds no patient."""

    schema: Any
    """A `TableSchema`, or the `Form` of torch datasets."""
    outcome: Outcome
    budget: Budget
    device: str | None


def _same_budget(budget: Budget, silos: int) -> Budget:
    return budget


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A learner, with what it offers to methods and how much it may train."""

    kind: str
    learner: Callable[[Problem], Learner]
    offers: frozenset[str]
    """What strategies may need of it, such as "convex" and "tabular"."""
    budget: Budget
    alone: Strategy = FedAvg()  # noqa: RUF009
    """How a single silo trains, in the `local` and `centralized` arms."""
    encoder: Encoder | None = None
    """For a learner that takes only numbers. Others encode a table's levels and unknown values for themselves."""
    pooled_budget: Callable[[Budget, int], Budget] = _same_budget
    """The budget of the `centralized` arm, from that of a federation and its number of silos."""
    devices: tuple[str, ...] = ()
    """The devices that the model can run on, beside the CPU."""
