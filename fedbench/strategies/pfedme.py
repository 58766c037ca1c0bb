"""pFedMe: Dinh, Tran and Nguyen 2020, "Personalized federated learning with Moreau envelopes"."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Silo
from fedbench.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class PFedMe(FedAvg):
    """A personal model minimizes the loss + strength/2 · ‖θ − w‖², and the silo's copy of w moves toward it.

    A round is one of the paper's local rounds, whose inner problem gets all of the budget's steps.
    """

    name = "pfedme"
    candidates = tuple({"pace": pace, "strength": pull} for pull in (0.1, 0.03, 0.3) for pace in (1, 0.5))

    strength: float = 0.1
    outer_step: float = 1.0
    """How much of the way w moves: the paper's β · η · λ."""

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor:
        start = silo.state.get("personal", weights)
        return silo.train(start, lambda current, gradient: gradient + self.strength * (current - weights))

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        personal = silo.state["personal"] = self.personalize(silo, weights)
        return torch.where(silo.part("buffers"), personal, weights + self.outer_step * (personal - weights))
