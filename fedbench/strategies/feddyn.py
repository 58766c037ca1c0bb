"""FedDyn: Acar et al. 2021, "Federated learning based on dynamic regularization"."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Federation, GradientStrategy, Silo


@dataclass(frozen=True)
class FedDyn(GradientStrategy):
    """Each silo minimizes its loss + alpha · (drift · w + ‖w − global‖² / 2), where its drift sums its past updates.

    The paper's silos are of one size. Here they count by their patients, so the fixed point is the pooled fit.
    """

    name = "feddyn"
    candidates = tuple({"pace": pace, "alpha": alpha} for alpha in (0.1, 0.03, 0.3) for pace in (1, 0.5))

    alpha: float = 0.1

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        drift = silo.state.get("drift", 0.0)
        trained = silo.train(weights, lambda current, gradient: gradient + self.alpha * (drift + current - weights))
        silo.state["drift"] = drift + trained - weights
        return trained

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        weights = fed.initial_weights
        drift, buffers = torch.zeros_like(weights), fed.part("buffers")
        for _ in range(fed.rounds):
            mean = fed.mean(fed.ask(self.local, weights))
            drift = drift + (mean - weights) * (sum(fed.sizes.values()) / fed.patients)
            weights = torch.where(buffers, mean, mean + drift)
            yield weights
