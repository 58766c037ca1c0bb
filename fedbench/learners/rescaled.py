"""A table learner on targets that are centred and scaled by the federation's training rows.

Learning rates and penalties then mean the same in every unit. Predictions come back in the targets' own.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedbench.core import Batch, Learner, Model, Strategy, Training
from fedbench.learners.linear import Units
from fedbench.learners.rows import TableRows
from fedbench.outcomes.base import Outcome
from fedbench.utils.batching import differentiated


class Rescaled(Learner):
    """Wraps a learner that takes two surveys."""

    def __init__(self, inner: Learner) -> None:
        self.inner, self.offers, self.device, self.may_diverge = inner, inner.offers, inner.device, inner.may_diverge
        self.interleaves = inner.interleaves

    def repeats_at_once(self, sizes: Collection[int]) -> int:
        return self.inner.repeats_at_once(sizes)

    def needs_survey(self, strategy: Strategy) -> int:
        return 2

    def survey(self, rows: TableRows, *earlier: Tensor) -> Tensor:
        """Return the inner survey. The targets' count and sum open the first, and their scatter closes the second."""
        if earlier:
            (patients, total), rest = earlier[0][:2], earlier[0][2:]
            scatter = (rows.y - total / patients).square().sum(0, keepdim=True)
            return torch.cat([self.inner.survey(rows, rest).flatten(), scatter])
        total = rows.y.sum(0, keepdim=True)
        return torch.cat([torch.full_like(total, len(rows)), total, self.inner.survey(rows).flatten()])

    def needed_of(self, survey: Tensor, strategy: Strategy) -> Tensor:
        return torch.cat([survey[:2], self.inner.needed_of(survey[2:-1], strategy), survey[-1:]])

    def coarsened(self, survey: Tensor, patients: int, least: int, alone: bool) -> Tensor:
        return torch.cat([survey[:2], self.inner.coarsened(survey[2:-1], patients, least, alone), survey[-1:]])

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> Model:
        assert survey is not None
        inner, convex = self.inner.model(strategy, survey[2:-1], patients), "convex" in self.offers
        if convex and not (strategy.preconditioned or strategy.standardized):
            # Such a method takes the weights for the coefficients of `rows.y` on `rows.x`.
            return inner
        spread = (survey[-1] / patients).sqrt()
        kind = _ConvexModel if convex else _NetworkModel
        return kind(inner, survey[1] / patients, torch.where(spread > 0, spread, 1.0))


class _Model:
    def __init__(self, inner: Any, centre: Tensor, spread: Tensor) -> None:
        self.outcome, self.head, self.initial_weights = inner.outcome, inner.head, inner.initial_weights
        self._inner, self._centre, self._spread = inner, centre, spread
        self._kept: dict[TableRows, TableRows] = {}

    def train(self, weights: Tensor, rows: TableRows, training: Training) -> Tensor:
        return self._inner.train(weights, self._standardized(rows), training)

    def loss(self, weights: Tensor, rows: TableRows) -> Tensor:
        return self._inner.loss(weights, self._standardized(rows))

    def predict(self, weights: Tensor, rows: TableRows) -> Tensor:
        return self._centre + self._spread * self._inner.predict(weights, rows)

    def _standardized(self, rows: TableRows) -> TableRows:
        if rows in self._kept:
            return self._kept[rows]
        standardized = replace(rows, labels=(rows.y - self._centre) / self._spread)
        if not differentiated(rows.table):
            self._kept[rows] = standardized
        return standardized


class _NetworkModel(_Model):
    def __getattr__(self, name: str) -> Any:
        """Pass on what does not depend on the targets' unit."""
        if name not in ("part", "with_statistics_of", "columns", "logit_offset"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def restricted_to(self, columns: Collection[str]) -> "_NetworkModel":
        return _NetworkModel(self._inner.restricted_to(columns), self._centre, self._spread)

    def batches(self, rows: TableRows, labelled: bool = True) -> Iterator[Batch]:
        """Yield batches as training sees them, with standardized targets and outputs."""
        return self._inner.batches(self._standardized(rows) if labelled else rows, labelled)

    def embed(self, weights: Tensor, rows: TableRows) -> tuple[Tensor, Tensor]:
        hidden, outputs = self._inner.embed(weights, rows)
        return hidden, self._centre + self._spread * outputs

    def with_head_refitted(self, weights: Tensor, rows: TableRows, penalty: float) -> Tensor:
        return self._inner.with_head_refitted(weights, self._standardized(rows), penalty)


class _ConvexModel(_Model):
    def derivatives(self, weights: Tensor, rows: TableRows) -> tuple[Tensor, Tensor, Tensor]:
        return self._inner.derivatives(weights, self._standardized(rows))

    def solve(self, rows: TableRows, mean: Tensor | None, precision: Tensor | None) -> Tensor:
        return self._inner.solve(self._standardized(rows), mean, precision)

    def units(self) -> Units:
        inner = self._inner.units()
        return inner._replace(matrix=self._spread * inner.matrix, level=float(self._centre))

    def inputs(self, rows: TableRows) -> Tensor:
        return self._inner.inputs(rows)

    def with_terms(self, count: int, terms: Callable[[TableRows], Tensor]) -> "_ConvexModel":
        return _ConvexModel(self._inner.with_terms(count, terms), self._centre, self._spread)


def in_any_unit(learner: Learner, outcome: Outcome) -> Learner:
    return Rescaled(learner) if outcome.in_units else learner
