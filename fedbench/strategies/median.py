"""Coordinate-wise median: Yin et al. 2018, "Byzantine-robust distributed learning"."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Federation
from fedbench.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class Median(FedAvg):
    """Every silo has one vote, whatever its size."""

    single_replies = True

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        weights = fed.initial_weights
        for _ in range(fed.rounds):
            ranked = torch.stack(list(fed.ask(self.local, weights).values())).sort(dim=0).values
            weights = (ranked[(len(ranked) - 1) // 2] + ranked[len(ranked) // 2]) / 2
            yield weights
