"""Items of torch datasets, read as batches of inputs and targets."""

import bisect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from fedbench.learners.networks.held_objects import held_by
from fedbench.learners.networks.inputs import Inputs, batch_size_of, inputs_of
from fedbench.learners.seeding import Generator, is_generator, reseeded
from fedbench.utils.errors import DataUnavailable, FedbenchError

Collate = Callable[[list[Any]], Any]
TARGET_KEYS = ("label", "labels")


def collate_patches(items: list[Any]) -> Any:
    """Collate as torch does. An item may also be a list of dicts, as MONAI's samplers of patches give."""
    several = isinstance(items[0], list) and all(isinstance(one, Mapping) for one in items[0])
    return default_collate([patch for item in items for patch in item] if several else items)


def pair_in(given: Any) -> Sequence[Any]:
    """Return the input and the target of an item or a batch. Beside "image", a dict's other keys are its metadata."""
    if isinstance(given, Tensor | str):
        raise ValueError("its items are no pairs")
    if not isinstance(given, Mapping):
        return given
    target = next((key for key in TARGET_KEYS if key in given), TARGET_KEYS[0])
    inputs = {key: one for key, one in given.items() if key not in TARGET_KEYS}
    return inputs.get("image", next(iter(inputs.values())) if len(inputs) == 1 else inputs), given[target]


@dataclass(frozen=True, eq=False)
class Part:
    """One of a user's datasets."""

    dataset: Any
    called: str
    """The dataset's name in messages, as in "The training set of silo 'north'"."""
    collate: Collate

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the generators, since a worker has its own of those that belong to a module."""
        return {name: vars(self)[name] for name in self.__dataclass_fields__}

    @cached_property
    def _generators(self) -> list[Generator]:
        return list(filter(is_generator, held_by(self.dataset, self.collate)))

    @property
    def tensors(self) -> tuple[Tensor, Tensor] | None:
        """All its inputs and targets, if a batch is no more than some of their rows."""
        plain = type(self.dataset) is TensorDataset and self.collate is collate_patches
        return self.dataset.tensors if plain and [type(one) for one in self.dataset.tensors] == [Tensor] * 2 else None

    def item(self, position: int) -> Any:
        try:
            # Item by item, so that an image and its mask get the same crop in batches of any size.
            with reseeded(self._generators):
                return self.dataset[position]
        except DataUnavailable:
            raise
        except Exception as error:
            cause = _described(error).rstrip(".")
            raise FedbenchError(
                f"{self.called} failed at item {position}: {cause}. Mend that item, or leave it out."
            ) from error

    def batch(self, items: list[Any]) -> tuple[Inputs, Tensor]:
        try:
            # Without advancing, for the same reason.
            with reseeded(self._generators, advance=False):
                batch = self.collate(items)
            x, y, *others = pair_in(batch)
            if not others:
                x, y = inputs_of(x), (torch.stack(y, 1) if isinstance(y, list) else y).as_subclass(Tensor)
                if not batch_size_of(x) == len(y) >= len(items):
                    raise ValueError(f"{len(items)} items gave {batch_size_of(x)} inputs and {len(y)} targets")
                return x, y
        except Exception as error:
            raise FedbenchError(
                f"{self.called} must give pairs of an input and a target, or dicts with 'label' and the inputs. Each "
                f"is a tensor, an array or a number, of one shape in a batch: {_described(error)}"
            ) from error
        raise FedbenchError(
            f"{self.called} gives {2 + len(others)} values for an item, so its input and its target are not known. "
            "Say which they are, as in collate=lambda items: torch.utils.data.default_collate("
            f"[(item[0], item[{1 + len(others)}]) for item in items])."
        )


@dataclass(frozen=True, eq=False)
class Samples:
    """A selection of items from datasets that are laid end to end."""

    parts: Sequence[Part]
    index: Tensor
    labelled: bool = True
    owners: Tensor | None = None
    """A number for each item of `parts`, which one patient's items share."""

    @staticmethod
    def of(parts: Sequence[Part]) -> "Samples":
        return Samples(parts, torch.arange(sum(len(part.dataset) for part in parts)))

    def __len__(self) -> int:
        return len(self.index)

    @property
    def patients(self) -> Tensor | None:
        """A number for each row, which one patient's rows share. Without it, each row is a patient."""
        return None if self.owners is None else self.owners[self.index]

    def take(self, positions: Tensor) -> "Samples":
        return replace(self, index=self.index[positions])

    def read(self, positions: Tensor | None = None) -> tuple[Inputs, Tensor | None]:
        """Return a batch's inputs, and its targets unless it is to be predicted. An item may give several patches."""
        index = self.index if positions is None else self.index[positions]
        if self._in_memory:
            x, y = self._gathered(index)
            return x, y if self.labelled else None
        items, part = [], self.parts[0]
        for position in index.tolist():
            number = bisect.bisect_right(self._starts, position) - 1
            part = self.parts[number]
            items.append(part.item(position - self._starts[number]))
        x, y = part.batch(items)
        return x, y if self.labelled else None

    @cached_property
    def in_first_part(self) -> tuple[Tensor, Tensor] | None:
        """The inputs and targets into which `index` points, if all these items are rows of one tensor."""
        # A subclass may read other targets than the parts hold.
        plain = type(self) is Samples and self._in_memory
        return self._in_memory[0] if plain and self.index.max() < len(self.parts[0].dataset) else None

    def _gathered(self, index: Tensor) -> tuple[Tensor, Tensor]:
        numbers = np.searchsorted(self._starts, index.numpy(), "right") - 1
        if (numbers == numbers[0]).all():
            x, y = self._in_memory[numbers[0]]
            own = index - self._starts[numbers[0]]
            return x.index_select(0, own), y.index_select(0, own)
        pieces = [self._gathered(index[numbers == number]) for number in np.unique(numbers)]
        back = torch.from_numpy(numbers.argsort(kind="stable").argsort())
        x, y = (torch.cat(side).index_select(0, back) for side in zip(*pieces, strict=True))
        return x, y

    @cached_property
    def _in_memory(self) -> list[tuple[Tensor, Tensor]]:
        """Each part's tensors, if all have them in one form. Reading item by item takes longer than a small network."""
        found = [tensors for part in self.parts if (tensors := part.tensors)]
        forms = {tuple((one.dtype, one.shape[1:], one.device.type) for one in tensors) for tensors in found}
        return found if len(found) == len(self.parts) and len(forms) == 1 and found[0][0].is_cpu else []

    @cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate((len(part.dataset) for part in self.parts[:-1]), initial=0))


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
