"""One-shot averaging, the federated arm of Kazlouski et al. 2025.

That paper calls it FedAvg, but its silos fit to convergence from scratch, and never start from the global model.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fedbench.core import Federation, Silo, Strategy


@dataclass(frozen=True)
class OneShot(Strategy):
    needs = frozenset({"convex"})
    preconditioned = False
    standardized = True

    def local(self, silo: Silo) -> Tensor:
        return silo.solve()

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        yield fed.mean(fed.ask(self.local))
