"""A method's linear model as coefficients in its columns' own units, with their standard errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedbench.benchmarks.own import names_references
from fedbench.core import Model, Strategy
from fedbench.data.features import Features
from fedbench.data.indicators import Indicators
from fedbench.final.counts import Counts
from fedbench.final.entries import restated
from fedbench.final.plan import FinalPlan, against_the_first
from fedbench.learners.linear import LinearModel, Units
from fedbench.learners.rows import TableRows
from fedbench.outcomes.base import Outcome

CLOSE_ENOUGH = 0.1
"""In standard errors. Estimates further from the exact fit get none."""
# Information below this, summed over all patients, is a variance of over 1,000 in a standardized slope.
_NO_INFORMATION = 1e-3
# A standardized outcome with less noise than this is an exact function of the columns.
_EXACT = 1e-7


@dataclass(frozen=True)
class Formula:
    coefficients: np.ndarray
    """(outputs, 1 + columns): the intercept, and then the slopes."""
    weights: Tensor
    """The weights of the same model, as `Model.predict` takes them."""


def formula_of(model: Model, strategy: Strategy, weights: Tensor, features: Features | None) -> Formula | None:
    """Return the strategy's formula, or None unless it predicts with one linear model.

    Its weights may be the first row of a stack.
    """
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
    """Shaped as the coefficients, with NaN for one that gets no interval. Classes are against the first."""
    freedom: np.ndarray
    """The degrees of freedom of each error's t distribution. It may be infinite."""
    distance: float
    """From the estimates to the exact fit, in standard errors."""
    missing_information: np.ndarray | None = None
    """The share of each variance that is due to imputed values."""
    covariance: np.ndarray | None = None
    """The covariance of the default fit's slopes, if it has one output. A curve's interval needs it."""


def class_contrasts(outcome: Outcome) -> np.ndarray:
    """Return the matrix that sets each class against the first, and leaves other outputs as they are."""
    identity = np.eye(outcome.outputs)
    return identity - identity[0] if against_the_first(outcome) else identity


def sandwich_factor(rows: float, patients: float, parameters: float) -> tuple[float, float]:
    """Return the usual small-sample factor of a variance that is clustered by patient, and its degrees of freedom."""
    freedom = max(patients - 1, 1)
    return patients / freedom * (rows - 1) / max(rows - parameters, 1), freedom


def references_of(plan: FinalPlan, counts: Counts, commonest: bool = False) -> dict[str, str]:
    """Return each column's reference level: the first, if the benchmark's author chose that, or else the commonest."""
    if plan.formula:
        return {one.name: one.levels[0] for one in plan.variables if one.levels}
    first = names_references(plan.benchmark) and not commonest
    sizes = {at: counts.ones[plan.counted.of_column(at)] for at, one in enumerate(plan.columns) if one.levels}
    chosen = {at: 0 if first and own[0] else int(own.argmax()) for at, own in sizes.items()}
    return {plan.columns[at].name: plan.columns[at].levels[level] for at, level in chosen.items()}


def term_names(plan: FinalPlan) -> list[str]:
    """Return every term that a method's linear model can have, whatever the reference levels."""
    return plan.terms if plan.has_formula else plan.counted.names


def method_terms(plan: FinalPlan, references: dict[str, str]) -> tuple[list[str], np.ndarray]:
    """Return the terms of a method's linear model against these levels, and the matrix for their coefficients."""
    if not isinstance(plan.features, Indicators):
        return plan.terms, np.eye(1 + len(plan.terms))
    return restated(plan.features.columns, plan.terms, references, plan.terms)


def errors_of(
    model: Model, summed: Sequence[np.ndarray], counts: Counts, contrasts: np.ndarray
) -> tuple[Errors, np.ndarray]:
    """Return the errors of `contrasts` of each output's coefficients, and which of them the data determines.

    `summed` has the sites' losses, gradients and Hessians, and the products of the patients' gradients, if a patient
    has several rows.
    """
    units: Units = cast(LinearModel, model).units()
    outcome, (loss, gradient, hessian, meat), to_weights = model.outcome, summed, np.linalg.inv(units.to_design.numpy())
    information, directions = np.linalg.eigh(to_weights.T @ hessian @ to_weights)
    known = information > _NO_INFORMATION
    loadings = np.kron(class_contrasts(outcome), contrasts) @ units.matrix.numpy() @ directions
    freedom = max(counts.rows - known.sum(), 1) if outcome.in_units else np.inf
    noise = max(2 * float(loss) / freedom, _EXACT) if outcome.in_units else 1.0
    variances = noise * np.square(loadings[:, known]) @ (1 / information[known])
    determined = np.square(loadings[:, ~known]).sum(1) <= 1e-6 * np.square(loadings).sum(1)
    determined &= (variances > 0) | (np.arange(len(variances)) < len(contrasts) * against_the_first(outcome))
    if meat.size:
        factor, freedom = sandwich_factor(float(counts.rows), float(counts.patients), known.sum() / outcome.outputs)
        influence = loadings[:, known] / information[known] @ (to_weights @ directions[:, known]).T
        variances = factor * ((influence @ meat) * influence).sum(1)
    distance = np.sqrt(np.square(gradient @ to_weights @ directions)[known] @ (1 / information[known]) / noise)
    usable = determined & (variances > 0) & (distance <= CLOSE_ENOUGH) & (noise > _EXACT)
    se = np.sqrt(np.where(usable, variances, np.nan))
    shape = (outcome.outputs, -1)
    errors = Errors(se.reshape(shape), np.full(len(se), freedom).reshape(shape), float(distance))
    return errors, determined.reshape(shape)
