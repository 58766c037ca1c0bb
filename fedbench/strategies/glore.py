"""GLORE: Wu et al. 2012, "Grid binary logistic regression: building shared models without sharing data"."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Federation, Silo, Strategy


@dataclass(frozen=True)
class Glore(Strategy):
    """Newton's method on the pooled objective, whose gradient and Hessian are the means of the silos'."""

    needs = frozenset({"convex"})
    preconditioned = False
    standardized = True

    def local(self, silo: Silo, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return silo.derivatives(weights)

    def newton(self, fed: Federation) -> Iterator[tuple[Tensor, Tensor]]:
        """Each round's weights, with the pooled Hessian per patient."""
        weights = fed.initial_weights
        step, best = torch.zeros_like(weights), torch.tensor(torch.inf, dtype=weights.dtype)
        for _ in range(fed.rounds):
            loss, gradient, hessian = fed.mean(fed.ask(self.local, weights))
            # A step that made the loss worse is halved. torch.where, unlike `if`, lets repeats be batched.
            improved = loss <= best + 1e-12
            best = torch.where(improved, loss, best)
            step = torch.where(improved, torch.linalg.solve_ex(hessian, gradient).result, step / 2)
            weights = torch.where(improved, weights - step, weights + step)
            yield weights, hessian

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        for weights, _ in self.newton(fed):
            yield weights
