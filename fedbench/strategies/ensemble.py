"""An ensemble of local models: Guha, Talwalkar and Smith 2019, "One-shot federated learning"."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Federation, Model, Rows, Silo, Strategy
from fedbench.utils.batching import with_ties_kept


@dataclass(frozen=True)
class Ensemble(Strategy):
    """The global model has a row per member: its share of the patients, then its weights."""

    needs = frozenset({"tabular"})
    single_replies = True

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        if "convex" in silo.offers:
            return silo.solve()
        for _ in range(silo.budget.rounds):
            weights = silo.train(weights)
        return weights

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        members = fed.ask(self.local, fed.initial_weights)
        weights = torch.stack([members[silo] for silo in fed.sizes])
        sizes = torch.tensor(list(fed.sizes.values()), dtype=weights.dtype)
        yield torch.cat([(sizes / sizes.sum())[:, None], weights], dim=1)

    def predict(self, model: Model, weights: Tensor, rows: Rows) -> Tensor:
        outputs = torch.stack([model.predict(member[1:], rows) for member in weights])
        return with_ties_kept(model.outcome.blend(outputs, weights[:, 0].reshape(-1, *[1] * (outputs.ndim - 1))))
