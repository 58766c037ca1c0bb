"""SCAFFOLD: Karimireddy et al. 2020, "Stochastic controlled averaging for federated learning"."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Federation, GradientStrategy, Silo


@dataclass(frozen=True)
class Scaffold(GradientStrategy):
    """A silo's control variate is its mean gradient over the round.

    Under plain SGD that is the paper's option II. Unlike that formula, it also holds with momentum or a schedule.
    """

    def local(self, silo: Silo, weights: Tensor, global_control: Tensor) -> tuple[Tensor, Tensor]:
        correction = global_control - silo.state.get("control", 0.0)
        total = torch.zeros_like(weights)

        def correct(current: Tensor, gradient: Tensor) -> Tensor:
            nonlocal total
            total = total + gradient
            return gradient + correction

        trained = silo.train(weights, correct)
        silo.state["control"] = total / silo.steps
        return trained, silo.state["control"]

    def sampled(self, silo: Silo, weights: Tensor, global_control: Tensor) -> tuple[Tensor, Tensor]:
        """With the change in the silo's control. The server's is the mean over all silos, asked or not."""
        before = silo.state.get("control", 0.0)
        trained, control = self.local(silo, weights, global_control)
        return trained, control - before

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        weights = fed.initial_weights
        control = torch.zeros_like(weights)
        for _ in range(fed.rounds):
            if fed.budget.participation == 1:
                weights, control = fed.mean(fed.ask(self.local, weights, control))
            else:
                weights, change = fed.mean(fed.ask(self.sampled, weights, control))
                control = control + change * sum(fed.sizes.values()) / fed.patients
            yield weights
