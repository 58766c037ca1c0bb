"""FedBN: Li et al. 2021, "FedBN: federated learning on non-IID features via local batch normalization"."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from fedbench.core import Federation, GradientStrategy, Model, NetworkModel, Predictor, Rows, Silo
from fedbench.core.own_model import OwnModel


@dataclass(frozen=True)
class FedBn(GradientStrategy):
    """FedAvg of all but the part that stays `kept`, which is never sent.

    So a free-rider has that part as it was initialized. As in the paper, it takes the statistics from its own
    unlabelled rows.
    """

    name = "fedbn"
    needs = frozenset({"network"})

    kept: str = "norms"
    """As `silo.part` takes it."""

    def completed(self, silo: Silo, shared: Tensor) -> Tensor:
        if "own" not in silo.state:
            silo.state["own"] = silo.initial_weights
        return silo.state["own"].scatter(0, (~silo.part(self.kept)).nonzero()[:, 0], shared)

    def local(self, silo: Silo, shared: Tensor) -> Tensor:
        silo.state["own"] = silo.train(self.completed(silo, shared))
        return silo.state["own"][~silo.part(self.kept)]

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        weights, positions = fed.initial_weights, (~fed.part(self.kept)).nonzero()[:, 0]
        for _ in range(fed.rounds):
            weights = weights.scatter(0, positions, fed.mean(fed.ask(self.local, weights[positions])))
            yield weights

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor | Predictor:
        if "own" not in silo.state:
            return weights
        own = torch.where(silo.part(self.kept), silo.state["own"], weights)
        return OwnModel(self, silo.model, {"weights": own})

    def predict_own(self, own: OwnModel, rows: Rows) -> Tensor:
        return own.model.predict(own.tensors["weights"], rows)

    def predict(self, model: Model, weights: Tensor, rows: Rows) -> Tensor:
        return model.predict(cast(NetworkModel, model).with_statistics_of(weights, rows), rows)
