"""Any table learner, on targets that are centred and scaled by the federation's training rows.

Learning rates and penalties then mean the same in every unit. Predictions come back in the targets' own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from fedbench.core import ConvexModel, HiddenLayerModel, Learner, Model, NetworkModel, Strategy, Training
from fedbench.learners.linear import LinearModel, Units
from fedbench.learners.rows import TableRows
from fedbench.outcomes.base import Outcome
from fedbench.utils.batching import differentiated
from fedbench.utils.randomness import Random


@dataclass(frozen=True, eq=False)
class Rescaled:
    inner: Learner
    """It must take two surveys."""

    @property
    def may_diverge(self) -> bool:
        return getattr(self.inner, "may_diverge", False)

    def repeats_at_once(self, sizes: Sequence[int]) -> float:
        return getattr(self.inner, "repeats_at_once", lambda _: math.inf)(sizes)

    def needs_survey(self, strategy: Strategy) -> int:
        return 2

    def survey(self, rows: TableRows, *earlier: Tensor) -> Tensor:
        """The targets' count and sum open the first, and their scatter closes the second."""
        if earlier:
            (patients, total), rest = earlier[0][:2], earlier[0][2:]
            scatter = (rows.y - total / patients).square().sum(0, keepdim=True)
            return torch.cat([self.inner.survey(rows, rest).flatten(), scatter])
        total = rows.y.sum(0, keepdim=True)
        return torch.cat([torch.full_like(total, len(rows)), total, self.inner.survey(rows).flatten()])

    def needed_of(self, survey: Tensor, strategy: Strategy) -> Tensor:
        trimmed = getattr(self.inner, "needed_of", None)
        return torch.cat([survey[:2], trimmed(survey[2:-1], strategy), survey[-1:]]) if trimmed else survey

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> Model:
        assert survey is not None
        inner = self.inner.model(strategy, survey[2:-1], patients)
        convex = hasattr(inner, "solve")
        if convex and not (strategy.preconditioned or strategy.standardized):
            # Such a method takes the weights for the coefficients of `rows.y` on `rows.x`.
            return inner
        spread = (survey[-1] / patients).sqrt()
        kind = _ConvexModel if convex else _NetworkModel if hasattr(inner, "part") else _Model
        return kind(inner, survey[1] / patients, torch.where(spread > 0, spread, 1.0))


class _Model:
    def __init__(self, inner: Model, centre: Tensor, spread: Tensor) -> None:
        self._inner, self._centre, self._spread = inner, centre, spread
        self._kept: dict[TableRows, TableRows] = {}

    @property
    def outcome(self) -> Outcome:
        return self._inner.outcome

    @property
    def head(self) -> Tensor:
        return self._inner.head

    def initial_weights(self, random: Random) -> Tensor:
        return self._inner.initial_weights(random)

    def train(self, weights: Tensor, rows: TableRows, training: Training) -> Tensor:
        return self._inner.train(weights, self._standardized(rows), training)

    def loss(self, weights: Tensor, rows: TableRows) -> Tensor:
        return self._inner.loss(weights, self._standardized(rows))

    def predict(self, weights: Tensor, rows: TableRows) -> Tensor:
        return self._centre + self._spread * self._inner.predict(weights, rows)

    def with_head_refitted(self, weights: Tensor, rows: TableRows, penalty: float) -> Tensor:
        return cast(HiddenLayerModel, self._inner).with_head_refitted(weights, self._standardized(rows), penalty)

    def _standardized(self, rows: TableRows) -> TableRows:
        if rows in self._kept:
            return self._kept[rows]
        standardized = TableRows(rows.table, rows.index, (rows.y - self._centre) / self._spread, rows.averaged)
        if not differentiated(rows.table):
            self._kept[rows] = standardized
        return standardized


class _NetworkModel(_Model):
    def part(self, name: str) -> Tensor:
        return cast(NetworkModel, self._inner).part(name)

    def with_statistics_of(self, weights: Tensor, rows: TableRows) -> Tensor:
        return cast(NetworkModel, self._inner).with_statistics_of(weights, rows)


class _ConvexModel(_Model):
    def derivatives(self, weights: Tensor, rows: TableRows) -> tuple[Tensor, Tensor, Tensor]:
        return cast(ConvexModel, self._inner).derivatives(weights, self._standardized(rows))

    def solve(self, rows: TableRows, mean: Tensor | None, precision: Tensor | None) -> Tensor:
        return cast(ConvexModel, self._inner).solve(self._standardized(rows), mean, precision)

    def units(self) -> Units:
        inner = cast(LinearModel, self._inner).units()
        return inner._replace(matrix=self._spread * inner.matrix, level=float(self._centre))

    def inputs(self, rows: TableRows) -> Tensor:
        return cast(ConvexModel, self._inner).inputs(rows)

    def with_terms(self, count: int, terms: Callable[[TableRows], Tensor]) -> "_ConvexModel":
        return _ConvexModel(cast(ConvexModel, self._inner).with_terms(count, terms), self._centre, self._spread)


def in_any_unit(learner: Learner, outcome: Outcome) -> Learner:
    return Rescaled(learner) if outcome.in_units else learner
