"""Eight bits for each value, rounded to the nearest of 255 even steps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.channels.base import Channel


@dataclass(frozen=True)
class Quantized(Channel):
    def compress(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        """The steps, and the size of one. That size carries any NaN or infinity on to the server."""
        size = vector.abs().max() / 127
        return (vector / size).nan_to_num(0.0).round().to(torch.int8), size

    def expand(self, first: Tensor, second: Tensor, length: int) -> Tensor:
        return first.to(second.dtype) * second
