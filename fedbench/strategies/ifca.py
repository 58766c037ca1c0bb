"""IFCA: Ghosh et al. 2020, "An efficient framework for clustered federated learning", with model averaging."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.channels import MASKED
from fedbench.core import Federation, GradientStrategy, Model, Rows, Silo
from fedbench.utils.errors import FedbenchError


@dataclass(frozen=True)
class Ifca(GradientStrategy):
    """There is a model for each cluster, and a silo trains the one with its least loss.

    The global model has a row for each, from the most patients to the fewest. A free-rider gets the first.
    """

    clusters: int = 2
    spread: float = 0.01
    """The standard deviation of the noise that sets the clusters' first weights apart."""

    def choice(self, silo: Silo, models: Tensor) -> Tensor:
        """One-hot, since an index into the models would keep repeats from being batched."""
        best = torch.stack([silo.loss(weights) for weights in models]).argmin()
        return (torch.arange(len(models), device=models.device) == best).to(models.dtype)

    def local(self, silo: Silo, models: Tensor) -> tuple[Tensor, Tensor]:
        chosen = self.choice(silo, models)
        return chosen, silo.train(chosen @ models)

    def in_its_row(self, silo: Silo, models: Tensor) -> tuple[Tensor, Tensor]:
        """A reply that can be summed, at the cost of a row for every cluster."""
        chosen, trained = self.local(silo, models)
        return chosen[:, None] * trained, chosen[:, None]

    def _sums(self, fed: Federation, models: Tensor) -> tuple[Tensor, Tensor]:
        """Each cluster's weights summed over patients, and those patients."""
        if fed.budget.channel == MASKED:
            totals, patients = fed.mean(fed.ask(self.in_its_row, models))
            return totals * sum(fed.sizes.values()), (patients * sum(fed.sizes.values())).round()
        totals, patients = torch.zeros_like(models), torch.zeros_like(models[:, :1])
        for silo, (chosen, trained) in fed.ask(self.local, models).items():
            counted = fed.sizes[silo] * chosen[:, None]
            totals, patients = totals + counted * trained, patients + counted
        return totals, patients

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        if self.clusters < 1:
            raise FedbenchError(f"clusters must be at least 1, not {self.clusters}.")
        start = fed.initial_weights
        noise = fed.random.about("clusters").normal(self.clusters, len(start)).to(start)
        models = start + self.spread * noise * ~fed.part("buffers")
        for _ in range(fed.rounds):
            totals, patients = self._sums(fed, models)
            models = torch.where(patients > 0, totals / patients.clamp(min=1), models)
            yield models[(-patients[:, 0]).argsort(stable=True)]

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor:
        return (self.choice(silo, weights) @ weights)[None]

    def predict(self, model: Model, weights: Tensor, rows: Rows) -> Tensor:
        return model.predict(weights[0], rows)
