"""Mean-regularized multi-task learning: Liu et al. 2022, "On privacy and personalization in cross-silo federated
learning"."""

from dataclasses import dataclass

from torch import Tensor

from fedbench.core import Silo
from fedbench.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class MrMtl(FedAvg):
    """Each silo keeps its own model, and is pulled toward the mean of all. A free-rider gets that mean."""

    name = "mr-mtl"
    candidates = tuple({"pace": pace, "strength": pull} for pull in (0.1, 0.03, 0.3) for pace in (1, 0.5))

    strength: float = 0.1

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor:
        return silo.state.get("own", weights)

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        own = self.personalize(silo, weights)
        silo.state["own"] = silo.train(own, lambda current, gradient: gradient + self.strength * (current - weights))
        return silo.state["own"]
