"""A user's network on torch datasets, which are read a batch at a time."""

import bisect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from fedbench.core import Strategy
from fedbench.errors import FedbenchError
from fedbench.learners.networks.architecture import Architecture
from fedbench.learners.networks.model import TorchModel
from fedbench.learners.networks.network import Network
from fedbench.outcomes.base import Outcome

Collate = Callable[[list[Any]], Any]


class Part(NamedTuple):
    dataset: Any
    called: str
    """In messages, as in "The training set of silo 'north'"."""


@dataclass(frozen=True, eq=False)
class Samples:
    """Some items of datasets that are laid end to end."""

    parts: Sequence[Part]
    index: Tensor
    collate: Collate = default_collate
    labelled: bool = True

    @staticmethod
    def of(parts: Sequence[Part], collate: Collate) -> "Samples":
        return Samples(parts, torch.arange(sum(len(part.dataset) for part in parts)), collate)

    def __len__(self) -> int:
        return len(self.index)

    def take(self, positions: Tensor) -> "Samples":
        return replace(self, index=self.index[positions])

    def read(self, positions: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """A batch's inputs, and its targets unless the rows are to be predicted."""
        items, part = [], self.parts[0]
        for position in (self.index if positions is None else self.index[positions]).tolist():
            number = bisect.bisect_right(self._starts, position) - 1
            part, own = self.parts[number], position - self._starts[number]
            try:
                items.append(part.dataset[own])
            except Exception as error:
                raise FedbenchError(f"{part.called} failed at item {own}: {_described(error)}") from error
        try:
            batch = self.collate(items)
            x, y = (batch["image"], batch["label"]) if isinstance(batch, Mapping) else batch[:2]
            # MONAI's tensors carry metadata through every operation.
            x, y = (one.as_subclass(Tensor) for one in (x, torch.stack(y, 1) if isinstance(y, list) else y))
            if isinstance(batch, Tensor) or not len(x) == len(y) == len(items):
                raise ValueError("its items are no pairs")
        except Exception as error:
            raise FedbenchError(
                f"{part.called} must give pairs of an input and a target, each a tensor, an array or a number, and "
                f"of one shape in all items: {_described(error)}"
            ) from error
        return x, y if self.labelled else None

    @cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate((len(part.dataset) for part in self.parts[:-1]), initial=0))


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


@dataclass(frozen=True, eq=False)
class SampleNetwork:
    """The learner, and the feed of its model."""

    architecture: Architecture
    example: Tensor
    """Two inputs of zeros."""
    outcome: Outcome
    at_once: int
    device: str
    may_diverge = True
    _built: list[Network] = field(default_factory=list, init=False, repr=False)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_built": []}

    @property
    def network(self) -> Network:
        if not self._built:
            self._built.append(network_for(self.architecture, self.example, self.outcome.outputs, self.device))
        return self._built[0]

    def needs_survey(self, strategy: Strategy) -> int:
        return 0

    def survey(self, rows: Samples, *earlier: Tensor) -> Tensor:
        return torch.empty(0)

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> TorchModel:
        return TorchModel(self.network, self, self.outcome)

    def read(self, rows: Samples, positions: Tensor | None, labelled: bool) -> tuple[Tensor, Tensor | None]:
        if labelled and not rows.labelled:
            raise FedbenchError("Rows to be predicted carry no labels.")
        return rows.read(positions)

    def conformed(self, outputs: Tensor) -> Tensor:
        return outputs


def network_for(architecture: Architecture, example: Tensor, outputs: int, device: str = "cpu") -> Network:
    """Its `inputs` are the length of an input's first axis: a vector's values, or an image's channels."""
    inputs = example.shape[1] if example.ndim > 1 else 1
    return Network(lambda: architecture.build(inputs, outputs), example, architecture.called, torch.device(device))
