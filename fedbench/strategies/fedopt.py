"""FedAdam, FedYogi and FedAdagrad: Reddi et al. 2021, "Adaptive federated optimization", algorithm 2."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Federation
from fedbench.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class FedAdam(FedAvg):
    name = "fedadam"
    # The paper's β₁ of 0.9 suits its thousands of rounds. In twenty, so much momentum overshoots to the end.
    candidates = tuple(
        {"pace": pace, "server_pace": server, "beta1": beta1}
        for pace, server, beta1 in (
            *((1, 1, 0.5), (1, 0.25, 0), (1, 0.5, 0.5)),
            *((0.25, 0.25, 0.5), (0.25, 1, 0.5), (0.25, 0.25, 0)),
        )
    )

    server_pace: float = 1.0
    """Multiplies the budget's server rate."""
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 1e-3

    def second_moment(self, previous: Tensor, squared_update: Tensor) -> Tensor:
        return self.beta2 * previous + (1 - self.beta2) * squared_update

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        weights = fed.initial_weights
        first, second = torch.zeros_like(weights), torch.full_like(weights, self.tau**2)
        buffers = fed.part("buffers")
        for _ in range(fed.rounds):
            mean = fed.mean(fed.ask(self.local, weights))
            update = mean - weights
            first = self.beta1 * first + (1 - self.beta1) * update
            second = self.second_moment(second, update**2)
            step = self.server_pace * fed.budget.server_rate * first / (second.sqrt() + self.tau)
            weights = torch.where(buffers, mean, weights + step)
            yield weights


@dataclass(frozen=True)
class FedYogi(FedAdam):
    name = "fedyogi"

    def second_moment(self, previous: Tensor, squared_update: Tensor) -> Tensor:
        return previous - (1 - self.beta2) * squared_update * torch.sign(previous - squared_update)


@dataclass(frozen=True)
class FedAdagrad(FedAdam):
    name = "fedadagrad"
    # Its second moment is a sum, where Adam's is a decaying mean, so the same server rate takes shorter steps.
    candidates = tuple({"pace": pace, "server_pace": server} for server in (4, 2, 8) for pace in (1, 0.25))

    server_pace: float = 4.0
    beta1: float = 0.0

    def second_moment(self, previous: Tensor, squared_update: Tensor) -> Tensor:
        return previous + squared_update
