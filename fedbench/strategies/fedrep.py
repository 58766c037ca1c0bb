"""FedRep: Collins et al. 2021, "Exploiting shared representations for personalized federated learning"."""

from dataclasses import dataclass

from torch import Tensor

from fedbench.core import Silo
from fedbench.strategies.fedper import FedPer


@dataclass(frozen=True)
class FedRep(FedPer):
    """As FedPer, but each round first trains the silo's own output layer alone, and then the rest alone."""

    name = "fedrep"

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        head = silo.part("head")
        fitted = silo.train(self.personalize(silo, weights), lambda current, gradient: gradient * head, name="head")
        silo.state["own"] = silo.train(fitted, lambda current, gradient: gradient * ~head)
        return silo.state["own"]
