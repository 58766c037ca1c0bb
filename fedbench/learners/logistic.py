"""Logistic regression in float64. The weights are the intercept, then one per column."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedbench.core import Noise, Strategy, Training, privacy_of
from fedbench.errors import FedbenchError
from fedbench.learners import logistic_kernels as kernels
from fedbench.learners.descent import descend, minibatches, private_mean
from fedbench.learners.rows import TableRows
from fedbench.randomness import Random


@dataclass(frozen=True, eq=False)
class Logistic:
    """Minimizes the summed log loss + penalty/2 · ‖slopes‖², which is scikit-learn's objective at C = 1/penalty."""

    columns: int
    penalty: float = 1.0
    public_table: Tensor | None = None
    """Made-up patients on the scale of the real ones. Private methods whiten by these, and spend no privacy on it."""

    def needs_survey(self, strategy: Strategy) -> bool:
        return strategy.preconditioned and not privacy_of(strategy)

    def survey(self, rows: TableRows) -> Tensor:
        """The summed second moments."""
        # At zero weights every patient's curvature is a quarter.
        zero = torch.zeros(self.columns + 1, dtype=torch.float64)
        return rows.keep("moments", lambda: 4 * kernels.derivatives(_design(rows), rows.y, zero)[2])

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> "LogisticModel":
        ridge = torch.diag(self.penalties + 1e-9)
        if survey is not None:
            return LogisticModel(self, patients, (survey + ridge) / patients)
        if strategy.preconditioned and self.public_table is not None:
            design = torch.nn.functional.pad(self.public_table, (1, 0), value=1.0)
            return LogisticModel(self, patients, (design.T @ design + ridge) / len(design))
        return LogisticModel(self, patients, None)

    @cached_property
    def penalties(self) -> Tensor:
        return torch.tensor([0.0] + [self.penalty] * self.columns, dtype=torch.float64)


def _design(rows: TableRows) -> Tensor:
    return rows.keep("design", lambda: kernels.design_of(rows.table, rows.index))


class LogisticModel:
    """Weights are coordinates in which the columns with these second `moments` are white; the objective is the same.

    The whitening is triangular, so weight 0 stays an intercept, and the other columns become centred.
    """

    def __init__(self, learner: Logistic, patients: int, moments: Tensor | None) -> None:
        self._learner = learner
        self._ridge = learner.penalty / patients
        self._penalties = learner.penalties / patients
        self._whitened = moments is not None
        identity = torch.eye(learner.columns + 1, dtype=torch.float64)
        self._from_raw = self._to_raw = identity
        if moments is not None:
            self._from_raw = torch.linalg.cholesky(moments).mT
            self._to_raw = torch.linalg.solve_triangular(self._from_raw, identity, upper=True).contiguous()

    @property
    def head(self) -> Tensor:
        return torch.arange(self._learner.columns + 1) == 0

    def initial_weights(self, random: Random) -> Tensor:
        return torch.zeros(self._learner.columns + 1, dtype=torch.float64)

    def coefficients(self, weights: Tensor) -> Tensor:
        """The intercept and slopes on the columns as they are."""
        self._check_shape(weights)
        return (self._to_raw * weights).sum(-1) if self._whitened else weights.double()

    def _check_shape(self, weights: Tensor) -> None:
        # The kernels do not check bounds.
        if weights.shape != self._penalties.shape:
            raise FedbenchError(f"The weights have shape {tuple(weights.shape)}, not {tuple(self._penalties.shape)}.")

    def predict(self, weights: Tensor, rows: TableRows) -> Tensor:
        return kernels.logits_of(_design(rows), self.coefficients(weights))

    def loss(self, weights: Tensor, rows: TableRows) -> Tensor:
        return self.derivatives(weights, rows)[0]

    def derivatives(self, weights: Tensor, rows: TableRows) -> tuple[Tensor, Tensor, Tensor]:
        raw = self.coefficients(weights)
        loss, gradient, hessian = (part / len(rows) for part in kernels.derivatives(_design(rows), rows.y, raw))
        pull = self._penalties * raw
        loss, gradient, hessian = loss + (pull * raw).sum() / 2, gradient + pull, hessian + torch.diag(self._penalties)
        if self._whitened:
            return loss, gradient @ self._to_raw, self._to_raw.mT @ hessian @ self._to_raw
        return loss, gradient, hessian

    def solve(self, rows: TableRows, mean: Tensor | None, precision: Tensor | None) -> Tensor:
        def fit(centre: Tensor, stiffness: Tensor) -> Tensor:
            return kernels.fit(rows.table, rows.index, rows.labels, centre, stiffness)

        penalties = self._learner.penalties
        if mean is None and precision is None:
            raw = rows.keep("fit", lambda: fit(torch.zeros_like(penalties), torch.diag(penalties)))
        elif mean is None or precision is None or precision.shape != self._to_raw.shape:
            raise FedbenchError(f"A prior needs a mean, and a precision of shape {tuple(self._to_raw.shape)}.")
        else:
            raw = fit(self.coefficients(mean), self._from_raw.mT @ precision.double() @ self._from_raw)
        return (self._from_raw * raw).sum(-1) if self._whitened else raw.clone()

    def train(self, weights: Tensor, rows: TableRows, training: Training) -> Tensor:
        self._check_shape(weights)
        if training.noise is not None:
            return self._train_privately(weights, rows, training, training.noise)
        order = minibatches(len(rows), training)
        if order is None:
            x, y = rows.keep("one batch", lambda: (_design(rows)[None], rows.y[None]))
        else:
            x, y = _design(rows).T[order].mT, rows.y[order]
        if training.adjust is None:
            return kernels.descend(x, y, weights.double(), self._to_raw, self._ridge, training.rate, training.steps)[0]

        def gradient(at: Tensor, step: int) -> Tensor:
            self._check_shape(at)
            batch = (x, y) if order is None else (x[step, None], y[step, None])
            return kernels.descend(*batch, at, self._to_raw, self._ridge, 0.0, 1)[1]

        return descend(weights.double(), gradient, training)

    def _train_privately(self, weights: Tensor, rows: TableRows, training: Training, noise: Noise) -> Tensor:
        white = self._to_raw.mT @ _design(rows)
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

        return descend(weights.double(), gradient, training)
