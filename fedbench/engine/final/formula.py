"""A linear model as coefficients in its columns' own units, with their standard errors."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedbench.core import Model, Strategy
from fedbench.engine.tables.features import Features
from fedbench.engine.tables.indicators import Indicators
from fedbench.learners.linear import LinearModel, Units
from fedbench.learners.rows import TableRows

# Information below this, summed over all patients, is a variance of over 1,000 in a standardized slope.
_NO_INFORMATION = 1e-3


@dataclass(frozen=True)
class Formula:
    coefficients: np.ndarray
    """(outputs, 1 + columns): the intercept, and then the slopes."""
    weights: Tensor
    """The same model, as `Model.predict` takes it."""


def formula_of(model: Model, strategy: Strategy, weights: Tensor, features: Features | None) -> Formula | None:
    """None unless the strategy predicts with one linear model. Its weights may be the first row of a stack."""
    if not hasattr(model, "units") or weights.ndim not in (1, 2) or weights.shape[-1:] != model.head.shape:
        return None
    plain, units = weights.reshape(-1, len(model.head))[0].double(), cast(LinearModel, model).units()
    coefficients = (units.matrix @ units.to_design @ plain).reshape(model.outcome.outputs, -1).numpy()
    coefficients[:, 0] += units.level
    made_up = units.centres + units.spreads * torch.from_numpy(np.random.RandomState(0).rand(8, len(units.centres)))
    if isinstance(features, Indicators):
        made_up[:, [flag for _, flag in features.flags]] = 0.0
    predicted = strategy.predict(model, weights, TableRows(made_up, torch.arange(8, dtype=torch.int32)))
    expected = coefficients[:, 0] + made_up.numpy() @ coefficients[:, 1:].T
    agrees = np.allclose(predicted.reshape(8, -1), expected, rtol=1e-6, atol=1e-6)
    return Formula(coefficients, plain) if agrees else None


@dataclass(frozen=True)
class Errors:
    se: np.ndarray
    """Shaped as the coefficients, with NaN for one that the data does not determine. Classes are against the first."""
    freedom: float
    """Of their t distribution. It is infinite unless the outcome is a number."""
    distance: float
    """From the estimates to the exact fit, in standard errors."""


def errors_of(model: Model, summed: tuple[Tensor, ...], patients: int) -> Errors:
    """From the sums of the sites' losses, gradients and Hessians at the formula's weights."""
    units: Units = cast(LinearModel, model).units()
    outcome, (loss, gradient, hessian), to_weights = model.outcome, summed, torch.linalg.inv(units.to_design)
    information, directions = torch.linalg.eigh(to_weights.mT @ hessian @ to_weights)
    known, matrix = information > _NO_INFORMATION, units.matrix.reshape(outcome.outputs, -1, len(information))
    matrix = (matrix - matrix[0] if outcome.name == "classes" else matrix).flatten(0, 1)
    freedom = max(patients - int(known.sum()), 1) if outcome.in_units else np.inf
    noise = 2 * float(loss) / freedom if outcome.in_units else 1.0
    loadings = (matrix @ directions).square()
    variances = noise * loadings[:, known] @ (1 / information[known])
    determined = (loadings[:, ~known].sum(1) < 1e-6 * loadings.sum(1)) & (variances > 0)
    decrement = (gradient @ to_weights @ directions)[known].square() @ (1 / information[known])
    se = torch.where(determined, variances.sqrt(), torch.nan).reshape(outcome.outputs, -1).numpy()
    return Errors(se, freedom, float((decrement / max(noise, 1e-300)).sqrt()))
