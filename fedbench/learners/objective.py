"""A linear model's summed loss under any outcome, with its exact fit and its gradient steps.

The outcome's kernel gives the derivatives in all repeats at once, so the loops here cost little. Designs are (width,
rows), and coefficients are the first output's, then the second's, and so on.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedbench.learners.logistic_kernels import CONVERGED, NEWTON_ITERATIONS
from fedbench.outcomes.base import Outcome
from fedbench.utils.batching import batched

Derivatives = tuple[np.ndarray, np.ndarray, np.ndarray]

# Per patient. It moves no fit visibly, and keeps the Hessian regular where no patient says anything of an output.
_FAINT = 1e-9
# The prior on an intercept that has no finite optimum. It settles where the absent class has about half a patient.
_UNBOUNDED = 0.1


def outputs_of(outcome: Outcome, design: Tensor, coefficients: Tensor) -> Tensor:
    return (design.mT @ coefficients.reshape(outcome.outputs, -1).mT).reshape(-1, *outcome.shape)


def _summed_loss(outcome: Outcome, design: Tensor, y: Tensor, coefficients: Tensor) -> Tensor:
    return outcome.loss(outputs_of(outcome, design, coefficients), y)


class Objective:
    def __init__(self, outcome: Outcome, width: int) -> None:
        self._outcome, outputs = outcome, outcome.outputs
        self._intercepts = np.arange(outputs) * width
        self._pin = _FAINT * np.eye(outputs) + outcome.shift_free / outputs

    @property
    def derivatives(self) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
        """The summed loss, its gradient and its Hessian, as a function of `(design, y, coefficients)`."""
        return batched(self._derivatives)

    @property
    def fit(self) -> Callable[..., Tensor]:
        """The best coefficients under a Gaussian prior, as a function of `(design, y, mean, precision)`."""
        return batched(self._newton)

    @property
    def descend(self) -> Callable[..., tuple[Tensor, Tensor]]:
        """Gradient steps, as `logistic_descent.descend` takes them."""
        return batched(self._descend)

    def pinning(self, coefficients: Tensor) -> Tensor | float:
        """Return what each patient's loss gains, to hold intercepts that the outcome leaves free."""
        intercepts = coefficients[self._intercepts]
        return intercepts @ torch.from_numpy(self._pin) @ intercepts / 2

    def traced_derivatives(self, design: Tensor, y: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return what `derivatives` does, in the plain torch that defines it."""

        def loss(at: Tensor) -> Tensor:
            return _summed_loss(self._outcome, design, y, at) + len(y) * self.pinning(at)

        gradient = torch.func.grad(loss)
        return loss(coefficients), gradient(coefficients), torch.func.jacrev(gradient)(coefficients)

    def _derivatives(self, design: np.ndarray, y: np.ndarray, weights: np.ndarray, curved: bool = True) -> Derivatives:
        weights = _for_all_repeats(weights, design, y)
        loss, gradient, hessian = (self._outcome.kernel or self._by_torch)(design, y, weights, curved)
        at, pin = self._intercepts, design.shape[-1] * self._pin
        pull = weights[:, at] @ pin
        gradient[:, at] += pull
        if curved:
            hessian[:, at[:, None], at] += pin
        return loss + (pull * weights[:, at]).sum(1) / 2, gradient, hessian

    def _by_torch(self, design: np.ndarray, y: np.ndarray, weights: np.ndarray, curved: bool) -> Derivatives:
        loss = partial(_summed_loss, self._outcome)
        tensors = [torch.from_numpy(part).expand(len(weights), *part.shape[1:]) for part in (design, y, weights)]
        gradient, value = torch.func.vmap(torch.func.grad_and_value(loss, 2))(*tensors)
        hessian = torch.empty(0)
        if curved:
            hessian = torch.func.vmap(torch.func.jacrev(torch.func.grad(loss, 2), 2))(*tensors)
        return value.numpy(), gradient.numpy().copy(), hessian.numpy().copy()

    @np.errstate(all="ignore")
    def _newton(self, design: np.ndarray, y: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """Return the fit by Newton's method, which halves a step that raises the loss. A converged repeat stays."""
        weights = _for_all_repeats(mean, design, y, precision)
        precision, at = _for_all_repeats(precision, weights), self._intercepts
        precision[:, at, at] += _UNBOUNDED * (self._outcome.unbounded(y) & (precision[:, at, at] == 0))
        step, best, going = np.zeros_like(weights), np.full(len(weights), np.inf), np.ones(len(weights), bool)
        for _ in range(NEWTON_ITERATIONS):
            loss, gradient, hessian = self._derivatives(design, y, weights)
            pull = (precision @ (weights - mean)[..., None])[..., 0]
            loss, gradient = loss + (pull * (weights - mean)).sum(1) / 2, gradient + pull
            better = loss <= best + 1e-9
            best = np.where(better, loss, best)
            newton = torch.linalg.solve_ex(torch.from_numpy(hessian + precision), torch.from_numpy(gradient)).result
            step = np.where(better[:, None], newton.numpy(), step / 2)
            weights = np.where(going[:, None], weights + np.where(better[:, None], -step, step), weights)
            going &= ~(better & ((step * gradient).sum(1) < CONVERGED))
            if not going.any():
                break
        return np.where(going[:, None], np.nan, weights)

    @np.errstate(all="ignore")
    def _descend(
        self,
        batches: np.ndarray,
        y: np.ndarray,
        start: np.ndarray,
        basis: np.ndarray,
        ridge: float,
        rate: float,
        steps: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        weights, penalties = _for_all_repeats(start, batches, y, basis), np.full(start.shape[1], ridge)
        penalties[self._intercepts] = 0.0
        for step in range(steps):
            design, targets = (np.ascontiguousarray(part[:, step % part.shape[1]]) for part in (batches, y))
            raw = (basis @ weights[..., None])[..., 0]
            slopes = self._derivatives(design, targets, raw, curved=False)[1] / design.shape[-1] + penalties * raw
            gradient = (slopes[:, None] @ basis)[:, 0]
            weights = weights - rate * gradient
        return weights, gradient


def _for_all_repeats(array: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """A copy with as many repeats as any of the arrays has."""
    return np.broadcast_to(array, (max(map(len, (array, *others))), *array.shape[1:])).astype(float, order="C")
