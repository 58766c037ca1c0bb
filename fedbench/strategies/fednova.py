"""FedNova: Wang et al. 2020, "Tackling the objective inconsistency problem in heterogeneous federated optimization"."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Federation, GradientStrategy, Silo


@dataclass(frozen=True)
class FedNova(GradientStrategy):
    """Where all silos take the same number of steps, this is FedAvg. A budget in `epochs` sets them apart."""

    name = "fednova"

    def local(self, silo: Silo, weights: Tensor) -> tuple[Tensor, Tensor]:
        update = silo.train(weights) - weights
        return torch.where(silo.part("buffers"), update, update / silo.steps), torch.tensor(
            silo.steps, dtype=weights.dtype
        )

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        weights = fed.initial_weights
        for _ in range(fed.rounds):
            update_per_step, steps = fed.mean(fed.ask(self.local, weights))
            weights = weights + torch.where(fed.part("buffers"), 1.0, steps) * update_per_step
            yield weights
