"""FedAvgM: Hsu, Qi and Brown 2019, "Measuring the effects of non-identical data distribution for federated visual
classification"."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Federation
from fedbench.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class FedAvgM(FedAvg):
    """The server takes the averaged update for a gradient, and steps along it with momentum."""

    name = "fedavgm"
    candidates = tuple({"pace": pace, "momentum": momentum} for momentum in (0.5, 0.7, 0.9) for pace in (1, 0.25))

    momentum: float = 0.5

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        weights = fed.initial_weights
        velocity, buffers = torch.zeros_like(weights), fed.part("buffers")
        for _ in range(fed.rounds):
            mean = fed.mean(fed.ask(self.local, weights))
            velocity = self.momentum * velocity + mean - weights
            weights = torch.where(buffers, mean, weights + velocity)
            yield weights
