"""Ditto: Li et al. 2021, "Ditto: fair and robust federated learning through personalization"."""

from dataclasses import dataclass

from torch import Tensor

from fedbench.core import Silo
from fedbench.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class Ditto(FedAvg):
    """The personal model minimizes the silo's loss + strength/2 · ‖v − global‖².

    The paper trains it alongside the global model. Here it is trained afterwards: the objective is the same, and the
    personal model stays out of the privacy budget.
    """

    candidates = tuple({"pace": pace, "strength": pull} for pull in (0.1, 0.03, 0.3) for pace in (1, 0.5))

    strength: float = 0.1

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor:
        personal = weights
        for _ in range(silo.budget.rounds):
            personal = silo.train(personal, lambda current, gradient: gradient + self.strength * (current - weights))
        return personal
