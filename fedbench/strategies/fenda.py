"""FENDA-FL: Tavakoli et al. 2023, "FENDA-FL: personalized federated learning on heterogeneous clinical datasets"."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Batch, Predictor, Rows, Silo
from fedbench.core.own_model import OwnModel
from fedbench.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class Fenda(FedAvg):
    """A federated and a local feature extractor side by side, under the silo's own head.

    A linear head on both extractors' features is the mean of two networks' outputs, so each silo trains two. Members
    never take the averaged output layer. It is sent all the same, because a free-rider has no other.
    """

    needs = frozenset({"network"})

    def pair(self, silo: Silo, weights: Tensor) -> Tensor:
        if "pair" not in silo.state:
            return torch.cat([weights, silo.model.initial_weights(silo.random.about("local extractor"))])
        shared, own = silo.state["pair"].chunk(2)
        return torch.cat([torch.where(silo.part("head"), shared, weights), own])

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        def loss(pair: Tensor, batch: Batch) -> Tensor:
            shared, own = pair.chunk(2)
            return batch.loss((batch.outputs(shared) + batch.outputs(own)) / 2)

        silo.state["pair"] = silo.train(self.pair(silo, weights), loss=loss)
        return silo.state["pair"].chunk(2)[0]

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor | Predictor:
        if "pair" not in silo.state:
            return weights
        return OwnModel(self, silo.model, {"pair": self.pair(silo, weights)})

    def predict_own(self, own: OwnModel, rows: Rows) -> Tensor:
        shared, local = own.tensors["pair"].chunk(2)
        return (own.model.predict(shared, rows) + own.model.predict(local, rows)) / 2
