"""FedAvg with local fine-tuning: Wang et al. 2019, "Federated evaluation of on-device personalization"."""

from dataclasses import dataclass

from torch import Tensor

from fedbench.core import Silo
from fedbench.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class FedAvgFineTune(FedAvg):
    name = "fedavg-finetune"
    candidates = tuple({"pace": pace, "extra_rounds": extra} for extra in (1, 3) for pace in (1, 0.5, 0.25))

    extra_rounds: int = 1
    """Rounds of local steps after federation."""

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor:
        for _ in range(self.extra_rounds):
            weights = silo.train(weights)
        return weights
