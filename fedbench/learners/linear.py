"""A linear model of any outcome, in float64. Each output has an intercept, and then a weight for each column."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fedbench.core import Learner, Noise, Strategy, Training, privacy_of
from fedbench.learners import logistic_descent
from fedbench.learners import logistic_kernels as kernels
from fedbench.learners.descent import checked, descend, minibatches, private_mean
from fedbench.learners.objective import Objective, outputs_of
from fedbench.learners.rows import TableRows
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary
from fedbench.utils.batching import differentiated
from fedbench.utils.errors import FedbenchError
from fedbench.utils.randomness import Random


@dataclass(frozen=True, eq=False)
class Linear(Learner):
    """Minimizes the summed loss + penalty/2 · ‖slopes‖². For classes, penalty is scikit-learn's 1/C."""

    columns: int
    penalty: float = 1.0
    public_table: Tensor | None = None
    """Made-up patients on the scale of the real ones. Private methods whiten by these, and spend no privacy on it."""
    outcome: Outcome = field(default_factory=Binary)
    offers = frozenset({"tabular", "convex"})

    def needs_survey(self, strategy: Strategy) -> int:
        return int(strategy.preconditioned and not privacy_of(strategy))

    def survey(self, rows: TableRows, *earlier: Tensor) -> Tensor:
        """The summed second moments."""
        # At zero weights every patient's logistic curvature is a quarter, whatever the label.
        zero, labels = torch.zeros(self.columns + 1, dtype=torch.float64), torch.zeros(len(rows), dtype=torch.float64)
        return rows.keep("moments", lambda: 4 * kernels.derivatives(_plain_design(rows), labels, zero)[2])

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> "LinearModel":
        ridge = torch.diag(self.penalties + 1e-9)
        if survey is not None:
            return LinearModel(self, patients, whitening((survey + ridge) / patients))
        if strategy.preconditioned and self.public_table is not None:
            design = torch.nn.functional.pad(self.public_table, (1, 0), value=1.0)
            return LinearModel(self, patients, whitening((design.T @ design + ridge) / len(design)))
        return LinearModel(self, patients, None)

    @cached_property
    def objective(self) -> Objective:
        return (_Logistic if type(self.outcome) is Binary else Objective)(self.outcome, self.columns + 1)

    @cached_property
    def penalties(self) -> Tensor:
        """The penalty on each of one output's weights."""
        return torch.tensor([0.0] + [self.penalty] * self.columns, dtype=torch.float64)


class _Logistic(Objective):
    """The binary outcome's objective, compiled all the way through."""

    derivatives = staticmethod(kernels.derivatives)
    fit = staticmethod(kernels.fit_design)
    descend = staticmethod(logistic_descent.descend)

    def pinning(self, coefficients: Tensor) -> float:
        return 0.0


def _plain_design(rows: TableRows) -> Tensor:
    return rows.keep("design", lambda: kernels.design_of(rows.table, rows.index))


def whitening(moments: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix from coefficients to coordinates in which columns with these second moments are white, and back.

    It is triangular, so weight 0 stays an intercept, and the other columns become centred.
    """
    factor, failed = torch.linalg.cholesky_ex(moments)
    # Large columns that repeat each other drown the penalty in rounding. Any nearby basis serves as well.
    lifted = torch.linalg.cholesky_ex(moments + 1e-10 * torch.diag(moments.diagonal())).L
    from_raw = torch.where(failed == 0, factor, lifted).mT
    identity = torch.eye(len(moments), dtype=torch.float64)
    return from_raw, torch.linalg.solve_triangular(from_raw, identity, upper=True).contiguous()


def _for_each_output(matrix: Tensor, outputs: int) -> Tensor:
    if outputs == 1:
        return matrix
    blocks = torch.eye(outputs, dtype=matrix.dtype)[:, None, :, None] * matrix[None, :, None, :]
    return blocks.reshape(outputs * len(matrix), -1)


class Units(NamedTuple):
    """How a model's weights become coefficients in the units of its table's columns, and of the outcome."""

    to_design: Tensor
    """The matrix from the weights to the coefficients of the design, whose columns may be standardized."""
    matrix: Tensor
    """The matrix from the design's coefficients to each output's intercept and slopes."""
    centres: Tensor
    """For each column, the value that an unknown number counts as."""
    spreads: Tensor
    """For each column, a step of about the size that the data has."""
    level: float = 0.0
    """The amount that is added to the intercepts."""


class LinearModel:
    """Weights are coordinates in a `basis`: a matrix from the design's coefficients to them, and its inverse.

    The objective is the same in every basis. Without one, the weights are the coefficients.
    """

    def __init__(self, learner: Linear, patients: int, basis: tuple[Tensor, Tensor] | None) -> None:
        self.outcome, outputs = learner.outcome, learner.outcome.outputs
        self._learner, self._objective = learner, learner.objective
        self._ridge = learner.penalty / patients
        self._summed_penalties = learner.penalties.repeat(outputs)
        self._penalties = self._summed_penalties / patients
        self._rebased = basis is not None
        matrices = basis or (torch.eye(learner.columns + 1, dtype=torch.float64),) * 2
        self._from_raw, self._to_raw = (_for_each_output(matrix, outputs) for matrix in matrices)

    @property
    def head(self) -> Tensor:
        return torch.arange(len(self._penalties)) % (self._learner.columns + 1) == 0

    def initial_weights(self, random: Random) -> Tensor:
        return torch.zeros_like(self._penalties)

    def coefficients(self, weights: Tensor) -> Tensor:
        """Each output's intercept and slopes on the design's columns."""
        weights = checked(weights, self._penalties)
        return (self._to_raw * weights).sum(-1) if self._rebased else weights

    def units(self) -> Units:
        zeros = torch.zeros(self._learner.columns, dtype=torch.float64)
        return Units(self._to_raw, torch.eye(len(self._to_raw), dtype=torch.float64), zeros, zeros + 1)

    def _design(self, rows: TableRows) -> Tensor:
        return _plain_design(rows)

    def _traced_design(self, rows: TableRows) -> Tensor:
        """`_design` in plain torch."""
        return torch.nn.functional.pad(rows.x, (1, 0), value=1.0).T

    def inputs(self, rows: TableRows) -> Tensor:
        return self._design(rows)[1:]

    def with_terms(self, count: int, terms: Callable[[TableRows], Tensor]) -> "LinearModel":
        return _OnTerms(Linear(count, 0.0, outcome=self.outcome), terms)

    def predict(self, weights: Tensor, rows: TableRows) -> Tensor:
        if differentiated(weights):
            return outputs_of(self.outcome, self._traced_design(rows), self.coefficients(weights))
        design, raw = self._design(rows), self.coefficients(weights)
        if not self.outcome.shape:
            return kernels.logits_of(design, raw)
        return torch.stack([kernels.logits_of(design, own) for own in raw.reshape(self.outcome.outputs, -1)], -1)

    def loss(self, weights: Tensor, rows: TableRows) -> Tensor:
        raw = self.coefficients(weights)
        fit = self.outcome.loss(self.predict(weights, rows), rows.y) / len(rows)
        return fit + self._objective.pinning(raw) + (self._penalties * raw.square()).sum() / 2

    def derivatives(self, weights: Tensor, rows: TableRows) -> tuple[Tensor, Tensor, Tensor]:
        raw = self.coefficients(weights)
        if differentiated(weights):
            summed = self._objective.traced_derivatives(self._traced_design(rows), rows.y, raw)
        else:
            summed = self._objective.derivatives(self._design(rows), rows.y, raw)
        if rows.averaged is not None and rows.averaged.any():
            summed = (*summed[:2], self._averaged_hessian(raw.detach(), rows, rows.averaged))
        loss, gradient, hessian = (part / len(rows) for part in summed)
        pull = self._penalties * raw
        loss, gradient, hessian = loss + (pull * raw).sum() / 2, gradient + pull, hessian + torch.diag(self._penalties)
        if self._rebased:
            return loss, gradient @ self._to_raw, self._to_raw.mT @ hessian @ self._to_raw
        return loss, gradient, hessian

    def _averaged_hessian(self, raw: Tensor, rows: TableRows, averaged: Tensor) -> Tensor:
        """Return the summed Hessian, with the `averaged` rows at the mean outputs.

        The gradient is exact, so Newton's method still ends at the exact fit.
        """
        design, count = self._design(rows), self.outcome.outputs
        width, coefficients = len(design), raw.reshape(count, -1)
        outputs = coefficients @ design
        # Each output gets a further column with a coefficient of 1, which moves it to the mean.
        wider = torch.cat([design, (outputs.mean(1, keepdim=True) - outputs) * averaged])
        coefficients = torch.cat([coefficients, torch.eye(count, dtype=raw.dtype)], 1).flatten()
        objective = Linear(len(wider) - 1, outcome=self.outcome).objective
        hessian = objective.derivatives(wider, rows.y, coefficients)[2].reshape(count, len(wider), count, -1)
        return hessian[:, :width, :, :width].reshape(count * width, -1)

    def solve(self, rows: TableRows, mean: Tensor | None, precision: Tensor | None) -> Tensor:
        if mean is None and precision is None:
            raw = self._own_fit(rows)
        elif mean is None or precision is None or precision.shape != self._to_raw.shape:
            raise FedbenchError(f"A prior needs a mean, and a precision of shape {tuple(self._to_raw.shape)}.")
        else:
            raw = self._fit(rows, self.coefficients(mean), self._from_raw.mT @ precision.double() @ self._from_raw)
        return (self._from_raw * raw).sum(-1) if self._rebased else raw.clone()

    def _fit(self, rows: TableRows, mean: Tensor, precision: Tensor) -> Tensor:
        if isinstance(self._objective, _Logistic):
            return kernels.fit(rows.table, rows.index, rows.labels, mean, precision)
        return self._objective.fit(self._design(rows), rows.y, mean, precision)

    def _penalized_fit(self, rows: TableRows) -> Tensor:
        penalties = self._summed_penalties
        return self._fit(rows, torch.zeros_like(penalties), torch.diag(penalties))

    def _own_fit(self, rows: TableRows) -> Tensor:
        """Return the silo's own fit, which on columns as they are is the same in every federation."""
        return rows.keep("fit", lambda: self._penalized_fit(rows))

    def train(self, weights: Tensor, rows: TableRows, training: Training) -> Tensor:
        weights = checked(weights, self._penalties)
        if training.noise is not None:
            return self._train_privately(weights, rows, training, training.noise)
        order, steps = minibatches(len(rows), training), self._objective.descend
        if order is None:
            x, y = self._design(rows)[None], rows.y[None]
        else:
            x, y = self._design(rows).T[order].mT, rows.y[order]
        if training.adjust is None:
            return steps(x, y, weights, self._to_raw, self._ridge, training.rate, training.steps)[0]

        def gradient(at: Tensor, step: int) -> Tensor:
            batch = (x, y) if order is None else (x[step, None], y[step, None])
            return steps(*batch, checked(at, self._penalties), self._to_raw, self._ridge, 0.0, 1)[1]

        return descend(weights, gradient, training)

    def _train_privately(self, weights: Tensor, rows: TableRows, training: Training, noise: Noise) -> Tensor:
        white = self._to_raw.mT @ self._design(rows)
        lengths = white.square().sum(0).sqrt()

        def gradient(at: Tensor, step: int) -> Tensor:
            residuals = torch.sigmoid(kernels.logits_of(white, at)) - rows.y
            mean = private_mean(
                residuals.abs() * lengths,
                lambda factors: (white * (factors * residuals)).sum(-1),
                noise,
                training.random.about(step),
            )
            return mean + (self._penalties * self.coefficients(at)) @ self._to_raw

        return descend(weights, gradient, training)


class DerivedDesignModel(LinearModel):
    """A linear model whose design is not the table's columns, so a fit cannot read the table or be kept with it."""

    def _fit(self, rows: TableRows, mean: Tensor, precision: Tensor) -> Tensor:
        return self._objective.fit(self._design(rows), rows.y, mean, precision)

    def _own_fit(self, rows: TableRows) -> Tensor:
        return self._penalized_fit(rows)


class _OnTerms(DerivedDesignModel):
    def __init__(self, learner: Linear, terms: Callable[[TableRows], Tensor]) -> None:
        super().__init__(learner, 1, None)
        self._terms = terms

    def _design(self, rows: TableRows) -> Tensor:
        terms, shape = self._terms(rows), (self._learner.columns, len(rows))
        if terms.shape != shape:
            raise FedbenchError(f"The terms have shape {tuple(terms.shape)}, not {shape}.")
        return torch.nn.functional.pad(terms.double(), (0, 0, 1, 0), value=1.0)

    _traced_design = _design
