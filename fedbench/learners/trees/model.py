"""Trees for any table outcome, on every column that some member has."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedbench.columns import Column
from fedbench.core import Learner, Strategy, Training
from fedbench.learners.rows import TableRows
from fedbench.learners.trees import bins, kernels
from fedbench.outcomes.base import Outcome
from fedbench.utils.errors import FedbenchError
from fedbench.utils.randomness import Random


@dataclass(frozen=True, eq=False)
class Trees(Learner):
    columns: tuple[Column, ...]
    outcome: Outcome
    offers = frozenset({"tabular", "trees"})

    def repeats_at_once(self, sizes: Collection[int]) -> int:
        return 25

    def needs_survey(self, strategy: Strategy) -> int:
        return bins.EXCHANGES

    def survey(self, rows: TableRows, *earlier: Tensor) -> Tensor:
        return bins.survey(self.values(rows), earlier)

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> "Forest":
        assert survey is not None
        return Forest(self, bins.cuts_of(survey, self._plan.shape[1]))

    def values(self, rows: TableRows) -> Tensor:
        """Return the values to split on. Levels without an order get an indicator each, and unknown stays NaN."""
        positions, levels = self._plan
        x = rows.x[:, positions]
        return torch.where((levels < 0) | x.isnan(), x, x == levels)

    @cached_property
    def _plan(self) -> Tensor:
        """Each value's position in the table, and the level that it indicates, or -1."""
        plan = []
        for position, column in enumerate(self.columns):
            unordered = column.kind == "categorical" and len(column.levels) > 2
            plan += [(position, level) for level in (range(len(column.levels)) if unordered else [-1])]
        return torch.tensor(plan).T


class Forest:
    """Implements `TreeModel`."""

    def __init__(self, learner: Trees, cuts: Tensor) -> None:
        self.outcome, self.cuts = learner.outcome, cuts
        self._learner, self._bins = learner, dict[TableRows, Tensor]()

    @property
    def head(self) -> Tensor:
        return torch.zeros(0, dtype=torch.bool)

    def initial_weights(self, random: Random) -> Tensor:
        return self.empty_tree(1)[None][:0]

    def empty_tree(self, depth: int) -> Tensor:
        node = torch.tensor([0, bins.BINS, 1, *[0] * self.outcome.outputs], dtype=torch.float64)
        return node.repeat(2 ** (depth + 1) - 1, 1)

    def predict(self, weights: Tensor, rows: TableRows) -> Tensor:
        self._check(weights, 3)
        return kernels.outputs_of(weights, self._binned(rows)).reshape(len(rows), *self.outcome.shape)

    def loss(self, weights: Tensor, rows: TableRows) -> Tensor:
        return self.outcome.loss(self.predict(weights, rows), rows.y) / len(rows)

    def train(self, weights: Tensor, rows: TableRows, training: Training) -> Tensor:
        raise FedbenchError("Trees take no gradient steps.")

    def slopes(self, outputs: Tensor, rows: TableRows) -> Tensor:
        return torch.cat([part.reshape(len(rows), -1) for part in self.outcome.slopes(outputs, rows.y)], 1)

    def histograms(self, tree: Tensor, level: int, slopes: Tensor, rows: TableRows) -> Tensor:
        self._check(tree, 2, level)
        if slopes.shape != (len(rows), 2 * self.outcome.outputs):
            raise FedbenchError(f"The slopes have shape {tuple(slopes.shape)}, so they are not these rows'.")
        return kernels.histograms(tree, level, slopes, self._binned(rows))

    def grown(self, tree: Tensor, level: int, sums: Tensor, penalty: float, shrinkage: float) -> Tensor:
        self._check(tree, 2, level)
        if sums.shape != (2**level, len(self.cuts), bins.BINS + 1, 2 * self.outcome.outputs):
            raise FedbenchError(f"The sums have shape {tuple(sums.shape)}, so they are not those of level {level}.")
        return kernels.grown(tree, level, sums, float(penalty), float(shrinkage))

    def _check(self, trees: Tensor, axes: int, level: int = 0) -> None:
        # The kernels do not check bounds.
        width = kernels.VALUES + self.outcome.outputs
        if trees.ndim != axes or trees.shape[-1] != width or trees.shape[-2] < 2 ** (level + 2) - 1:
            raise FedbenchError(f"A tensor of shape {tuple(trees.shape)} holds no trees with a level {level}.")

    def _binned(self, rows: TableRows) -> Tensor:
        if rows not in self._bins:
            self._bins[rows] = bins.binned(self._learner.values(rows), self.cuts)
        return self._bins[rows]
