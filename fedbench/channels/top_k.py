"""A channel that sends the largest values, with error feedback.

Stich, Cordonnier and Jaggi 2018, "Sparsified SGD with memory".
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.channels.base import Channel


@dataclass(frozen=True)
class TopK(Channel):
    error_feedback = True

    share: float

    def compress(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        """The values, and their positions in the smallest type that holds them."""
        # Rounded first, because 0.07 · 100 is just above 7.
        kept = max(math.ceil(round(self.share * len(vector), 9)), 1)
        positions = vector.abs().topk(kept).indices
        kinds = (torch.uint8, torch.int16, torch.int32, torch.int64)
        return vector[positions], positions.to(next(kind for kind in kinds if len(vector) <= torch.iinfo(kind).max + 1))

    def expand(self, first: Tensor, second: Tensor, length: int) -> Tensor:
        return first.new_zeros(length).scatter(0, second.long(), first)
