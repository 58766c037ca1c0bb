"""The linear references, which get as much tuning as a method does. Both take a learner that standardizes."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Federation, Model, Silo, Strategy
from fedbench.utils.batching import in_every_repeat

_NEWTON_STEPS = 100
# The squared Newton decrement below which one more step is exact to rounding.
_CONVERGED = 1e-9


def _prior(model: Model, intercept: float, slopes: float) -> Tensor:
    """A precision with one value for the intercept, and one for the slopes."""
    return torch.diag(slopes + (intercept - slopes) * model.head.double())


@dataclass(frozen=True)
class Ridge(Strategy):
    """One silo's exact fit, with penalty/2 · ‖slopes‖² added to its summed loss."""

    needs = frozenset({"convex"})
    preconditioned = False
    standardized = True
    candidates = tuple({"penalty": penalty} for penalty in (1, 3, 10, 30, 100, 0.1))

    penalty: float = 1.0
    scale: float = 1.0
    """Multiplies the penalty, so that the candidates suit a table of any width."""

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        return silo.solve(weights, _prior(silo.model, 0.0, self.scale * self.penalty))

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        yield fed.mean(fed.ask(self.local, torch.zeros_like(fed.initial_weights)))


@dataclass(frozen=True)
class Mixed(Strategy):
    """One model of all rows, in which each silo's weights are the shared ones plus a deviation of its own.

    It minimizes the summed loss + (penalty · ‖shared slopes‖² + pull · ‖slopes' deviations‖² + ‖intercepts'
    deviations‖²) / 2. Silos meet only in the shared weights, so a Newton step is solved silo by silo.
    """

    needs = frozenset({"convex"})
    preconditioned = False
    standardized = True
    candidates = tuple(
        {"penalty": penalty, "pull": pull}
        for penalty, pull in ((1, 30), (1, 100), (1, 10), (10, 30), (10, 1000), (100, 1000))
    )

    penalty: float = 1.0
    pull: float = 30.0
    scale: float = 1.0
    """Multiplies both."""

    def priors(self, silo: Silo) -> tuple[Tensor, Tensor]:
        return _prior(silo.model, 0.0, self.scale * self.penalty), _prior(silo.model, 1.0, self.scale * self.pull)

    def local(self, silo: Silo, weights: Tensor) -> tuple[Tensor, ...]:
        return tuple(silo.size * part for part in silo.derivatives(weights))

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        silos = list(fed.sizes)
        ridge, pull = fed.ask(self.priors, silos=silos[:1])[silos[0]]
        # The shared weights, and below them each silo's deviation.
        weights = torch.zeros_like(fed.initial_weights).expand(1 + len(silos), -1)
        step, best = torch.zeros_like(weights), torch.tensor(torch.inf, dtype=weights.dtype)
        for _ in range(_NEWTON_STEPS):
            shared, deviations = weights[0], weights[1:]
            replies = [
                fed.ask(self.local, shared + own, silos=[silo])[silo]
                for silo, own in zip(silos, deviations, strict=True)
            ]
            losses, gradients, hessians = map(torch.stack, zip(*replies, strict=True))
            restraint = torch.cat([(shared @ ridge)[None], deviations @ pull])
            loss = losses.sum() + (restraint * weights).sum() / 2
            gradient = torch.cat([gradients.sum(0, keepdim=True), gradients]) + restraint
            # A step that made the loss worse is halved.
            improved = loss <= best + 1e-9
            best = torch.where(improved, loss, best)
            step = torch.where(improved, _newton_step(gradient, hessians, ridge, pull), step / 2)
            weights = torch.where(improved, weights - step, weights + step)
            if in_every_repeat(improved & ((step * gradient).sum() < _CONVERGED)):
                break
        yield weights[0]

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor:
        return silo.solve(weights, self.priors(silo)[1])


def _newton_step(gradient: Tensor, hessians: Tensor, ridge: Tensor, pull: Tensor) -> Tensor:
    """Eliminates each silo's deviation, which leaves a system for the shared weights alone."""
    solved = torch.linalg.solve_ex(hessians + pull, torch.cat([hessians, gradient[1:, :, None]], -1)).result
    absorbed = (hessians @ solved).sum(0)
    curvature = ridge + hessians.sum(0) - absorbed[:, :-1]
    shared = torch.linalg.solve_ex(curvature, gradient[0] - absorbed[:, -1]).result
    return torch.cat([shared[None], solved[..., -1] - solved[..., :-1] @ shared])
