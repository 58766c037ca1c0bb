"""APFL: Deng, Kamani and Mahdavi 2020, "Adaptive personalized federated learning"."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Silo
from fedbench.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class Apfl(FedAvg):
    """A silo predicts with alpha · v + (1 − alpha) · w, and learns its own v and alpha by that mixture's loss.

    The paper alternates between w and v in each step. Here they take turns by round, and alpha moves once in each.
    """

    candidates = tuple({"pace": pace, "alpha": alpha} for alpha in (0.25, 0.1, 0.5) for pace in (1, 0.5))

    alpha: float = 0.25
    """Where the share of v starts."""
    adaptive: bool = True

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor:
        own, alpha = silo.state.get("own", weights), silo.state.get("alpha", self.alpha)
        return torch.where(silo.part("buffers"), own, alpha * own + (1 - alpha) * weights)

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        own = silo.state.setdefault("own", weights)
        alpha = silo.state.setdefault("alpha", torch.tensor(self.alpha, dtype=weights.dtype))
        mixture, gradients = self.personalize(silo, weights), torch.zeros_like(weights)

        # v's gradient is alpha times the mixture's, and a step of v moves the mixture by alpha times that step.
        def through_own(current: Tensor, gradient: Tensor) -> Tensor:
            nonlocal gradients
            gradients = gradients + gradient
            return alpha**2 * gradient

        trained = silo.train(weights)
        moved = silo.train(mixture, through_own, name="personal")
        silo.state["own"] = torch.where(silo.part("buffers"), moved, own + (moved - mixture) / alpha.clamp(min=1e-12))
        if self.adaptive:
            slope = ((own - weights) * gradients).sum()
            silo.state["alpha"] = (alpha - self.pace * silo.budget.rate * slope).clamp(0.01, 1)
        return trained
