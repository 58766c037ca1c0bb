"""FedAvg: McMahan et al. 2017, "Communication-efficient learning of deep networks from decentralized data"."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fedbench.core import Federation, GradientStrategy, Silo


@dataclass(frozen=True)
class FedAvg(GradientStrategy):
    name = "fedavg"

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        return silo.train(weights)

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        weights = fed.initial_weights
        for _ in range(fed.rounds):
            weights = fed.mean(fed.ask(self.local, weights))
            yield weights
