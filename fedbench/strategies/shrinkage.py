"""Each hospital refitted under a prior centred on the pooled fit.

This is Bayesian model updating with a Gaussian approximation to the power prior of Ibrahim and Chen 2000, "Power prior
distributions for regression models": the federation counts as a chosen number of extra patients.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Federation, Model, Rows, Silo
from fedbench.strategies.glore import Glore
from fedbench.utils.errors import FedbenchError


@dataclass(frozen=True)
class Shrinkage(Glore):
    """The global model is the pooled weights, stacked on the pooled Hessian per patient."""

    standardized = True
    candidates = tuple({"strength": strength} for strength in (200, 100, 400, 50, 800, 1600))

    strength: float = 200.0
    """How many patients the prior on the slopes is worth."""
    intercept_strength: float = 10.0
    """How many it is worth on the overall risk, which differs most between hospitals."""

    def __post_init__(self) -> None:
        if not (self.strength > 0 and self.intercept_strength > 0):
            raise FedbenchError("strength and intercept_strength must be above 0.")

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        for weights, hessian in self.newton(fed):
            yield torch.cat([weights[None], hessian])

    def precision(self, hessian: Tensor, head: Tensor) -> Tensor:
        """The prior's, from the pooled Hessian per patient."""
        # The part of the Hessian that belongs to the mean outputs. The rest is that of the slopes on centred columns.
        intercepts = hessian[head]
        level = intercepts.mT @ torch.linalg.solve_ex(intercepts[:, head], intercepts).result
        return self.strength * (hessian - level) + self.intercept_strength * level

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor:
        pooled, hessian = weights[0], weights[1:]
        return torch.cat([silo.solve(pooled, self.precision(hessian, silo.model.head))[None], hessian])

    def predict(self, model: Model, weights: Tensor, rows: Rows) -> Tensor:
        return model.predict(weights[0], rows)
