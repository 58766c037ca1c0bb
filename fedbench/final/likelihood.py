"""A site's likelihood as a function of the slopes alone: the site solves for its own intercepts, and keeps them.

Arrays have a first axis of completed tables. Slopes are (tables, outputs, terms), and flat in that order in a Hessian.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit, log_softmax

from fedbench.outcomes.base import Outcome
from fedbench.outcomes.survival import EVENT, TIME

_MOST_STEPS = 200


class Derivatives(NamedTuple):
    loss: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    intercepts: np.ndarray
    """(tables, outputs), at their optimum."""
    response: np.ndarray
    """(tables, outputs, slopes): how far the intercepts fall for a unit of each slope."""
    variance: np.ndarray
    """(tables, outputs, outputs): that of the intercepts, were the slopes known."""
    meat: np.ndarray
    """The summed products of each patient's gradient, or 0 where no patients are named."""
    products: np.ndarray
    """(tables, 2, outputs, 1 + terms, outputs, 1 + terms): the Hessian and the meat with an intercept still in them."""


@dataclass(frozen=True, eq=False)
class Likelihood:
    outcome: Outcome
    targets: np.ndarray
    """As the outcome gives them."""
    observed: np.ndarray
    """(rows, outputs): the number, or 1 for an event, a label or a class. An unknown label is 0."""
    known: np.ndarray
    informative: np.ndarray
    """(rows, outputs): what bears on the slopes. Nothing does where a site's patients all have the same outcome."""

    @staticmethod
    def of(outcome: Outcome, targets: np.ndarray) -> "Likelihood":
        values = targets.astype(float)
        if outcome.name == "classes":
            values = (values[:, None] == np.arange(outcome.outputs)).astype(float)
        elif outcome.name == "survival":
            values = values[:, EVENT]
        values = values.reshape(len(values), outcome.outputs)
        known = informative = ~np.isnan(values)
        if outcome.name == "survival":
            informative = targets[:, [TIME]] >= targets[values[:, 0] > 0, TIME].min(initial=np.inf)
        elif outcome.name != "number":
            informative = known & (values == 0).any(0) & (values == 1).any(0)
        return Likelihood(outcome, targets, np.nan_to_num(values), known, informative)

    @property
    def sides(self) -> np.ndarray:
        """(rows, 2 * outputs): the informative rows with each output's event, and then those without."""
        sides = np.concatenate([self.informative & (self.observed > 0), self.informative & (self.observed == 0)], 1)
        return sides & (self.outcome.name != "number")

    def with_finite_intercepts(self) -> "Likelihood":
        """Return this likelihood with half a patient added to a side that has none."""
        count, events = self.known.sum(0), self.observed.sum(0)
        if self.outcome.name == "survival" or (self.informative == self.known).all():
            return self
        if self.outcome.name == "classes":
            observed = self.observed + 0.5 * (events == 0) / np.maximum(count, 1)
            observed /= observed.sum(1, keepdims=True)
        else:
            observed = np.where(self.informative, self.observed, (events + 0.5) / (count + 1))
        return replace(self, observed=observed, informative=self.known)

    def derivatives(self, x: np.ndarray, slopes: np.ndarray, patients: np.ndarray | None = None) -> Derivatives:
        """Return the sums over (tables, rows, terms) `x`. With `patients`, variances allow for a patient's rows."""
        (tables, outputs, terms), rows = slopes.shape, self.informative.any(1)
        size = outputs * terms
        shapes = ((), (size,), (size, size), (outputs,), (outputs, size), (outputs, outputs), (size, size))
        products = np.zeros((tables, 2, outputs, 1 + terms, outputs, 1 + terms))
        zeros = Derivatives._make([*(np.zeros((tables, *shape)) for shape in shapes), products])
        if not rows.any():
            return zeros
        x, groups = x[:, rows], None if patients is None else np.unique(patients[rows], return_inverse=True)[1]
        design, whole = np.concatenate([np.ones((*x.shape[:2], 1)), x], 2), products[:, 0]
        offsets, observed, counts = x @ slopes.mT, self.observed[rows], self.informative[rows]
        if self.outcome.name == "survival":
            targets, intercepts = self.targets[rows], zeros.intercepts
            each = [self.outcome.gradient(torch.from_numpy(own), torch.from_numpy(targets)) for own in offsets[..., 0]]
            residuals = torch.stack(each).numpy()[..., None]
            loss, weights = zeros.loss, residuals + observed
        else:
            intercepts = self._intercepts(offsets, observed, counts)
            loss, residuals, weights = self._each_row(offsets + intercepts[:, None], observed, counts)
        if self.outcome.name != "classes":
            for one in range(outputs):
                whole[:, one, :, one] = (design * weights[..., [one]]).mT @ design
        else:
            # A class's own block is minus the sum of its blocks with the others, and so free of cancellation.
            for one, other in zip(*np.triu_indices(outputs, 1), strict=True):
                block = (design * (weights[..., [one]] * weights[..., [other]])).mT @ design
                whole[:, one, :, other] = whole[:, other, :, one] = -block
                whole[:, one, :, one] += block
                whole[:, other, :, other] += block
        if groups is not None:
            scores = _by_group(residuals[..., None] * design[:, :, None], groups)
            flat = scores.reshape(*scores.shape[:2], -1)
            products[:, 1] = (flat.mT @ flat).reshape(whole.shape)
        if self.outcome.name == "survival":
            return self._cox(x - x.mean(1, keepdims=True), slopes, targets, groups, zeros)
        mixed = whole[:, :, 0, :, 1:].reshape(tables, outputs, size)
        variance = self._inverse(whole[:, :, 0, :, 0])
        response, meat = variance @ mixed, zeros.meat
        hessian = whole[:, :, 1:, :, 1:].reshape(tables, size, size) - mixed.mT @ response
        gradient = (residuals.mT @ x).reshape(tables, size) - (residuals.sum(1)[:, None] @ response)[:, 0]
        if groups is not None:
            own = scores[..., 0]
            profiled = scores[..., 1:].reshape(tables, -1, size) - own @ response
            meat, variance = profiled.mT @ profiled, variance @ own.mT @ own @ variance
        return Derivatives(loss, gradient, hessian, intercepts, response, variance, meat, products)

    def _each_row(self, outputs: np.ndarray, observed: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the summed loss, its derivative by each output, and each output's weight: for classes, its chance."""
        if self.outcome.name == "number":
            return np.square(outputs - observed).sum((1, 2)) / 2, outputs - observed, np.ones_like(outputs)
        if self.outcome.name == "classes":
            logs = log_softmax(np.where(counts, outputs, -np.inf), 2)
            return -(np.where(counts, logs, 0.0) * observed).sum((1, 2)), np.exp(logs) - observed, np.exp(logs)
        risks, rests = expit(outputs), expit(-outputs)
        losses = observed * np.logaddexp(0, -outputs) + (1 - observed) * np.logaddexp(0, outputs)
        residuals = (1 - observed) * risks - observed * rests
        return (losses * counts).sum((1, 2)), residuals * counts, risks * rests * counts

    def _intercepts(self, offsets: np.ndarray, observed: np.ndarray, counts: np.ndarray) -> np.ndarray:
        if self.outcome.name == "number":
            return (observed - offsets).mean(1)
        events = (observed * counts).sum(0) + 0.5
        odds = events if self.outcome.name == "classes" else events / (counts.sum(0) + 1 - events)
        intercepts = np.log(odds) - np.median(offsets, 1)
        reach, last = np.ones((len(offsets), 1)), np.zeros_like(intercepts)
        for _ in range(_MOST_STEPS):
            _, residuals, weights = self._each_row(offsets + intercepts[:, None], observed, counts)
            curvature = weights.sum(1)[..., None] * np.eye(len(events))
            if self.outcome.name == "classes":
                curvature = curvature - weights.mT @ weights
            step = (self._inverse(curvature) @ residuals.sum(1)[..., None])[..., 0]
            # Newton's step overshoots on the flat parts of a logistic curve, so its reach shrinks when it turns back.
            agreement = (step * last).sum(1, keepdims=True)
            reach, last = np.where(agreement > 0, 1.5 * reach, np.maximum(reach / 2, 1.0)), step
            intercepts = intercepts - step / np.maximum(np.abs(step).max(1, keepdims=True) / reach, 1.0)
            if np.abs(step).max() < 1e-7:
                break
        return intercepts

    def _inverse(self, curvature: np.ndarray) -> np.ndarray:
        if self.outcome.name == "classes":
            return np.linalg.pinv(curvature, 1e-11, hermitian=True)
        return np.divide(1.0, curvature, out=np.zeros_like(curvature), where=curvature > 1e-200)

    def _cox(
        self, x: np.ndarray, slopes: np.ndarray, targets: np.ndarray, groups: np.ndarray | None, zeros: Derivatives
    ) -> Derivatives:
        assert self.outcome.kernel
        arrays = (np.ascontiguousarray(one) for one in (x.mT, targets[None], slopes[:, 0]))
        loss, gradient, hessian = self.outcome.kernel(*arrays, True)  # type: ignore[call-arg, arg-type]
        found = zeros._replace(loss=loss, gradient=gradient, hessian=hessian)
        if groups is None:
            return found
        scores = _by_group(_score_residuals(x, x @ slopes.mT, targets), groups)
        return found._replace(meat=scores.mT @ scores)


def _by_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (tables, groups, ...) sums of (tables, rows, ...)."""
    order = np.argsort(groups, kind="stable")
    return np.add.reduceat(values[:, order], np.unique(groups[order], return_index=True)[1], 1)


def _score_residuals(x: np.ndarray, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each row's share of a Cox model's score (Lin and Wei 1989), with Breslow's handling of ties."""
    times, events = np.unique(targets[:, TIME], return_inverse=True)[1], targets[None, :, [EVENT]]
    hazards = np.exp(np.maximum(outputs - outputs.max(1, keepdims=True), -600))
    at_risk, summed = (_by_group(one, times)[:, ::-1].cumsum(1)[:, ::-1] for one in (hazards, hazards * x))
    means, increments = summed / at_risk, _by_group(events, times) / at_risk
    expected = x * increments.cumsum(1)[:, times] - (means * increments).cumsum(1)[:, times]
    return events * (x - means[:, times]) - hazards * expected


def cumulative_hazard(targets: np.ndarray) -> np.ndarray:
    """Return the Nelson-Aalen estimate at each row's own time."""
    _, times, counts = np.unique(targets[:, TIME], return_inverse=True, return_counts=True)
    return (np.bincount(times, targets[:, EVENT], len(counts)) / counts[::-1].cumsum()[::-1]).cumsum()[times]
