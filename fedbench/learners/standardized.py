"""A linear model whose fit depends on no column's unit or offset.

An unknown number takes the training mean, and then every column is centred and scaled by the federation's training
rows. The penalty is on the slopes of those columns.

The survey takes two exchanges. Squares of a column such as 20240124 leave no digits for its spread, so the first finds
the means, and the second sums products of what is left without them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedbench.core import Learner, Strategy
from fedbench.learners import logistic_kernels as kernels
from fedbench.learners.linear import DerivedDesignModel, Linear, LinearModel, Units, whitening
from fedbench.learners.rescaled import in_any_unit
from fedbench.learners.rows import TableRows
from fedbench.outcomes.base import Outcome

# A spread below this share of a column's magnitude is what rounding left of a constant.
CONSTANT = 1e-12
# In standard deviations. No training patient can be so far out, and a mistyped test patient keeps a finite output.
FURTHEST = 1e6


@dataclass(frozen=True, eq=False)
class StandardizedLinear(Linear):
    flags: tuple[tuple[int, int], ...] = ()
    """Pairs of a number's column and the later column that is 1 where the number is unknown."""

    def needs_survey(self, strategy: Strategy) -> int:
        return 2

    def survey(self, rows: TableRows, *earlier: Tensor) -> Tensor:
        """Each column's known values, their sum and the sum of their sizes. Then the moments of the deviations."""
        if not earlier:
            sums = rows.keep("sums", lambda: kernels.column_sums(rows.table, rows.index, self._flag_of_each))
            # Sizes only set a scale. Less the plain sum, an exact one would give a column's one negative value away.
            return sums if rows.averaged is None else torch.cat([sums[:2], sums[2:].log2().ceil().exp2()])
        design = self.design(rows, *_centres(earlier[0].reshape(3, -1)))
        return design @ design.mT

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> LinearModel:
        assert survey is not None
        sums, moments = survey.split([3 * self.columns, (self.columns + 1) ** 2])
        means, shrink = _centres(sums.reshape(3, -1))
        moments = moments.reshape(self.columns + 1, -1) / patients
        spread = (moments.diagonal()[1:] - moments[0, 1:].square()).clamp(min=0).sqrt()
        stretch = torch.where(spread > CONSTANT, 1 / spread, 0.0)
        factors, basis = shrink * stretch, None
        if strategy.preconditioned:
            scale = torch.nn.functional.pad(stretch, (1, 0), value=1.0)
            basis = whitening(moments * scale * scale[:, None] + torch.diag(self.penalties + 1e-9) / patients)
        elif not strategy.standardized:
            # A constant column still has a coefficient.
            factors = torch.where(factors > 0, factors, 1.0)
            basis = self._as_recorded(means, factors)
        return _StandardizedModel(self, patients, basis, means, factors)

    def needed_of(self, survey: Tensor, strategy: Strategy) -> Tensor:
        """Return the survey without products of two columns, which can tell of one patient, unless they whiten."""
        if strategy.preconditioned:
            return survey
        needed = torch.eye(self.columns + 1, dtype=torch.bool)
        needed[0] = True
        return torch.cat([survey[: 3 * self.columns], survey[3 * self.columns :] * needed.flatten()])

    def design(self, rows: TableRows, means: Tensor, factors: Tensor) -> Tensor:
        """(weights, rows): ones, and then each column's deviation from its mean times its factor."""
        return kernels.deviations_of(rows.table, rows.index, means, factors, self._flag_of_each, FURTHEST)

    def traced_design(self, rows: TableRows, means: Tensor, factors: Tensor) -> Tensor:
        """`design` in plain torch."""
        known = 1 - rows.x[:, self._flag_of_each] * torch.from_numpy(self._flag_of_each >= 0)
        deviations = ((rows.x - means) * factors).clamp(-FURTHEST, FURTHEST) * known
        return torch.nn.functional.pad(deviations, (1, 0), value=1.0).T

    @cached_property
    def _flag_of_each(self) -> np.ndarray:
        """The position of each column's flag, or -1 if it has none."""
        flags = dict(self.flags)
        return np.array([flags.get(column, -1) for column in range(self.columns)])

    def _as_recorded(self, means: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The basis in which weights are the coefficients of `rows.x`, where an unknown number is 0."""
        lift = torch.nn.functional.pad
        is_flag = torch.from_numpy(self._flag_of_each[:, None] == np.arange(self.columns)).double()
        # With the mean in an unknown number's place, its column is x + mean · flag.
        filled = torch.eye(self.columns, dtype=torch.float64) + (is_flag * means[:, None]).mT
        intercept = lift(-means * factors, (1, 0), value=1.0)
        from_standard = torch.cat([intercept[None], lift(filled * factors, (1, 0))])
        return from_standard, torch.linalg.inv_ex(from_standard).inverse


def linear_learner(
    columns: int, outcome: Outcome, penalty: float = 1.0, flags: tuple[tuple[int, int], ...] = ()
) -> Learner:
    """Return a linear learner whose fit depends on the unit of no column, nor on that of the outcome."""
    return in_any_unit(StandardizedLinear(columns, penalty, outcome=outcome, flags=flags), outcome)


def _centres(sums: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean, and 1 over its mean size, which keeps the squares of any finite values finite."""
    known, total, size = sums
    return total / known.clamp(min=1), torch.where(size > 0, known / size, 0.0)


class _StandardizedModel(DerivedDesignModel):
    def __init__(
        self,
        learner: StandardizedLinear,
        patients: int,
        basis: tuple[Tensor, Tensor] | None,
        means: Tensor,
        factors: Tensor,
    ) -> None:
        super().__init__(learner, patients, basis)
        self._standardizer, self._scale = learner, (means, factors)
        self._designs: dict[TableRows, Tensor] = {}

    def units(self) -> Units:
        means, factors = self._scale
        matrix = torch.diag(torch.nn.functional.pad(factors, (1, 0), value=1.0))
        matrix[0, 1:] = -means * factors
        spreads = torch.where(factors > 0, 1 / factors, 0.0)
        return Units(self._to_raw, torch.block_diag(*[matrix] * self.outcome.outputs), means, spreads)

    def _design(self, rows: TableRows) -> Tensor:
        # Each federation has its own scale, so the design lives and dies with the model.
        if rows not in self._designs:
            self._designs[rows] = self._standardizer.design(rows, *self._scale)
        return self._designs[rows]

    def _traced_design(self, rows: TableRows) -> Tensor:
        return self._standardizer.traced_design(rows, *self._scale)
