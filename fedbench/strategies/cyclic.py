"""Cyclic weight transfer: Chang et al. 2018, "Distributed deep learning networks among institutions for medical
imaging"."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fedbench.core import Federation
from fedbench.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class Cyclic(FedAvg):
    single_replies = True
    # The model ends each round at one silo and leans toward it, so slower paces are worth trying.
    candidates = tuple({"pace": pace} for pace in (1, 0.3, 0.1, 0.03, 0.01, 3))

    shuffle: bool = True
    """A new order each round. Otherwise, silos take turns in the order of their names."""

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        weights = fed.initial_weights
        for round in range(fed.rounds):
            for silo in fed.shuffled(round, shared=True) if self.shuffle else fed.sizes:
                weights = fed.ask(self.local, weights, silos=[silo])[silo]
            yield weights
