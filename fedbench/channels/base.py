"""What compressing channels share: which parts of a reply they take, and what those are measured from.

Every vector of floats is compressed, as its difference from the nearest thing that the server already has: zero, or a
vector of the request. So trained weights travel as their update, and a gradient as itself. Single numbers, matrices
and whole numbers go as they are, since a Hessian with parts missing has no inverse.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

Reply = Tensor | tuple[Tensor, ...]


class Channel(ABC):
    error_feedback: ClassVar[bool] = False
    """Whether a silo keeps what was lost, and adds it to its next reply."""

    @abstractmethod
    def compress(self, vector: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def expand(self, first: Tensor, second: Tensor, length: int) -> Tensor:
        """What the server makes of the two parts."""

    def send(self, reply: Reply, request: Sequence[Tensor], memory: dict[str, Tensor], step: str) -> tuple[Tensor, ...]:
        """First comes each part's length, or 0 if it goes as it is. A compressed part then takes three tensors."""
        parts = reply if isinstance(reply, tuple) else (reply,)
        lengths = [len(part) if part.ndim == 1 and len(part) > 1 and part.is_floating_point() else 0 for part in parts]
        sent = [torch.tensor(lengths if isinstance(reply, tuple) else lengths[0], dtype=torch.int32)]
        for position, (part, length) in enumerate(zip(parts, lengths, strict=True)):
            if not length:
                sent.append(part)
                continue
            origins, unsent = _origins(request, length), f"<unsent> {step} {position} {length}"
            nearest = torch.stack([(part - origin).square().sum() for origin in origins]).argmin().to(torch.int16)
            difference = part - _chosen(origins, nearest, part.dtype) + memory.get(unsent, 0.0)
            compressed = self.compress(difference)
            if self.error_feedback:
                memory[unsent] = difference - self.expand(*compressed, length)
            sent += [nearest, *compressed]
        return tuple(sent)

    def receive(self, sent: Reply, request: Sequence[Tensor]) -> Reply:
        lengths, *tensors = sent
        parts, rest = [], iter(tensors)
        for length in lengths.reshape(-1).tolist():
            part = next(rest)
            if length:
                difference = self.expand(next(rest), next(rest), length)
                part = _chosen(_origins(request, length), part, difference.dtype) + difference
            parts.append(part)
        return tuple(parts) if lengths.ndim else parts[0]


def _origins(request: Sequence[Tensor], length: int) -> list[Tensor]:
    return [torch.zeros(()), *(one for one in request if one.shape == (length,) and one.is_floating_point())]


def _chosen(origins: Sequence[Tensor], position: Tensor, dtype: torch.dtype) -> Tensor:
    """torch.where, unlike an index into the list, lets repeats be batched."""
    chosen = origins[0]
    for number, origin in enumerate(origins[1:], 1):
        chosen = torch.where(position == number, origin, chosen)
    return chosen.to(dtype)
