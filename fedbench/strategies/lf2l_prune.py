"""LF2L's prune net: one linear layer on the federated model's last hidden layer, fitted at one silo."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import EmbeddingModel, Rows

NEWTON_STEPS = 10
PENALTY = 0.1
LARGEST_MOVE = 3.0
"""Of any patient's logit in one step. Newton's method can overshoot in a small or one-class silo."""


@dataclass(frozen=True, eq=False)
class Embedding:
    """The frozen federated model."""

    model: EmbeddingModel
    weights: Tensor

    def design(self, rows: Rows) -> Tensor:
        """(rows, 1 + units): a 1, then the hidden layer, scaled up where the federated net is sure of the patient."""
        hidden, logits = self.model.embed(self.weights, rows)
        risk = torch.sigmoid(logits + self.model.logit_offset)
        return torch.nn.functional.pad(hidden * torch.exp(3 * (0.25 - risk * (1 - risk)))[:, None], (1, 0), value=1.0)


def prune_logits(design: Tensor, weights: Tensor) -> Tensor:
    # Unlike a matrix product, this gives equal patients equal logits wherever they stand.
    return sum((column * weight for column, weight in zip(design.T, weights, strict=True)), torch.zeros(()))


def fit_prune(design: Tensor, labels: Tensor) -> Tensor:
    """The weights with the least summed log loss + PENALTY/2 · ‖weights‖², by Newton's method."""
    ridge = PENALTY * torch.eye(design.shape[1], dtype=design.dtype)
    weights = torch.zeros(design.shape[1], dtype=design.dtype)
    for _ in range(NEWTON_STEPS):
        risk = torch.sigmoid(design @ weights)
        gradient = (risk - labels) @ design + ridge @ weights
        step = torch.linalg.solve_ex((design.T * (risk * (1 - risk))) @ design + ridge, gradient).result
        weights = weights - step / ((design @ step).abs().max() / LARGEST_MOVE).clamp(min=1)
    return weights
