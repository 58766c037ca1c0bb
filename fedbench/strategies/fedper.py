"""FedPer: Arivazhagan et al. 2019, "Federated learning with personalization layers"."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Silo
from fedbench.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class FedPer(FedAvg):
    """Members never take the averaged output layer. It is sent all the same, because a free-rider has no other."""

    name = "fedper"

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor:
        return torch.where(silo.model.head, silo.state.get("own", weights), weights)

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        silo.state["own"] = silo.train(self.personalize(silo, weights))
        return silo.state["own"]
