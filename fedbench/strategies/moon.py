"""MOON: Li, He and Song 2021, "Model-contrastive federated learning"."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import cosine_similarity, logsigmoid

from fedbench.core import Batch, Silo
from fedbench.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class Moon(FedAvg):
    """A patient's representation is drawn toward the global model's, and away from the silo's previous model's.

    It is what the output layer reads. The paper's projection head is not added: put one in the network if you want it.
    """

    needs = frozenset({"network"})
    candidates = tuple({"pace": pace, "mu": mu} for mu in (1, 0.1, 5) for pace in (1, 0.25))

    mu: float = 1.0
    temperature: float = 0.5

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        previous = silo.state.get("previous", weights)

        def loss(current: Tensor, batch: Batch) -> Tensor:
            outputs, own = batch.activations(current)
            toward, away = (
                cosine_similarity(own.flatten(1), batch.activations(other)[1].flatten(1))
                for other in (weights, previous)
            )
            return batch.loss(outputs) - self.mu * logsigmoid((toward - away) / self.temperature).mean()

        silo.state["previous"] = silo.train(weights, loss=loss)
        return silo.state["previous"]
