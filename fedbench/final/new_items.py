"""Reading new inputs for a saved network of torch datasets, and checking that they are like its training inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from fedbench.data.encoded import EncodedDatasets, unstacked
from fedbench.data.torch_datasets import Form, TorchDatasets
from fedbench.encoders.base import UnfitInput
from fedbench.encoders.cache import FrozenPart
from fedbench.encoders.files import EXTRA
from fedbench.encoders.images import UNREADABLE
from fedbench.learners.networks.inputs import batch_size_of, item_in, tensors_in
from fedbench.learners.networks.samples import Collate, Part, Samples, collate_patches
from fedbench.learners.seeding import seeded
from fedbench.user_code.blame import blamed_on_user
from fedbench.user_code.sources import Source
from fedbench.utils.errors import FedbenchError, require

_CALLED = "The dataset to predict"


@dataclass(frozen=True)
class _WithTargets:
    """A dataset whose items get a target of 0 where they have none, since a batch is read as pairs."""

    dataset: Any
    names: frozenset[str] = frozenset()
    """The names of the network's inputs, if an item that has just these is the input itself."""

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, position: int) -> Any:
        item = self.dataset[position]
        if isinstance(item, Mapping):
            return (item, 0) if item.keys() == self.names else {"label": 0, **item}
        if isinstance(item, np.ndarray | Tensor):
            # A copy, since torch takes no array that is mapped from a file for reading only.
            return np.array(item) if isinstance(item, np.ndarray) else item, 0
        if not isinstance(item, tuple | list):
            return item, 0
        return (*item, 0) if len(item) == 1 else item


@dataclass(frozen=True)
class _ImageFiles:
    files: list[Path]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, position: int) -> Any:
        image = require("PIL.Image", EXTRA)
        try:
            with image.open(self.files[position]) as opened:
                if getattr(opened, "n_frames", 1) > 1:
                    return UnfitInput("a file of several images. Save each by itself")
                return require("PIL.ImageOps", EXTRA).exif_transpose(opened)
        except (OSError, SyntaxError, ValueError, image.DecompressionBombError):
            return UnfitInput(UNREADABLE)


@dataclass(frozen=True)
class NewItems:
    rows: Samples
    frozen: FrozenPart | None = None
    """What the items go through before the network."""
    files: list[str] = field(default_factory=list)
    unfit: dict[int, str] = field(default_factory=dict)
    """Why the encoder could not read an item, by its position. `readable` adds to it."""

    def readable(self, positions: Tensor) -> tuple[Tensor, Samples]:
        """Return those of these positions that the network can read, and its inputs there."""
        if self.frozen is None:
            return positions, self.rows.take(positions)
        checked = {}
        for position, item in zip(positions.tolist(), self.rows.read(positions)[0], strict=True):
            try:
                if isinstance(item, UnfitInput):
                    raise item
                checked[position] = self.frozen.encoder.checked(item)
            except UnfitInput as error:
                self.unfit[position] = f"the input is {error}"
        outputs = self.frozen.outputs(list(checked.values())) if checked else torch.empty(0)
        return torch.tensor(list(checked)), _unlabelled(outputs)


def _unlabelled(inputs: Any, collate: Collate = default_collate, names: frozenset[str] = frozenset()) -> Samples:
    """Return the rows of a dataset, an array or a tensor, to be predicted."""
    return Samples([Part(_WithTargets(inputs, names), _CALLED, collate)], torch.arange(len(inputs)), labelled=False)


def probes(form: Form) -> tuple[Samples, Samples]:
    """Return two sets of two made-up inputs, which differ only in their second."""
    same, other = form.example, form.example
    if form.texts:
        other[1] = "b"
    else:
        tensors_in(other)[0][1] += 1
    first, second = (_unlabelled([(item_in(x, 0),), (item_in(x, 1),)]) for x in (same, other))
    return first, second


def read_items(given: Any, data: TorchDatasets, any_size: bool) -> NewItems:
    """Return the items of a dataset, an array, a `.npy` file, a `.py` file that defines `dataset`, or a folder.

    With `any_size`, as for masks, only an input's first axis must be that of the training inputs.
    """
    form = data.form
    if isinstance(data, EncodedDatasets) and not form.texts and isinstance(given, str | Path) and Path(given).is_dir():
        files = sorted(file.relative_to(given) for file in Path(given).rglob("*") if file.is_file())
        # Hidden files are the operating system's.
        if not (files := [file for file in files if not any(part.startswith(".") for part in file.parts)]):
            raise FedbenchError(f"The folder {given} holds no image.")
        rows = _unlabelled(_ImageFiles([given / file for file in files]), partial(unstacked, collate_patches))
        return NewItems(rows, data.frozen, [file.as_posix() for file in files])
    dataset = _opened(Path(given)) if isinstance(given, str | Path) else given
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise FedbenchError(f"{_CALLED} must have a length and an index, which a {type(dataset).__name__} has not.")
    if not getattr(dataset, "shape", True) or not len(dataset):
        raise FedbenchError(f"{_CALLED} is empty.")
    # An array holds the network's inputs as they are, and a dataset holds items like those of training.
    collate = collate_patches if isinstance(dataset, np.ndarray | Tensor) else data.collate
    if isinstance(data, EncodedDatasets):
        return NewItems(_unlabelled(dataset, partial(unstacked, collate)), data.frozen)
    names = frozenset(name for name, _, _ in form.several if collate is collate_patches)
    rows = _unlabelled(dataset, collate, names)
    with seeded(0):
        first = rows.read(torch.arange(1))[0]
    if batch_size_of(first) != 1:
        raise FedbenchError(f"{_CALLED} gives several patches for an item. Leave out the sampling of patches.")
    found = Form.of(first, form.outputs)
    if _compared(found, any_size, collate) != _compared(form, any_size, collate):
        raise FedbenchError(
            f"The network was trained on {_described(form)}, and the first new input holds {_described(found)}. "
            "Prepare and scale them as the test sets were."
        )
    return NewItems(rows)


def _compared(form: Form, any_size: bool, collate: Collate) -> list[object]:
    """Return what new inputs must share with the training inputs. A tokenizer pads each batch to its own length."""
    own = collate is not collate_patches
    return [
        (form.texts, name, floats, len(shape), shape[: 1 if any_size else 0 if own and not floats else None])
        for name, shape, floats in sorted(form.each, key=lambda one: one[0])
    ]


def _described(form: Form) -> str:
    kinds = {True: "floats", False: "whole numbers"}
    each = (f"{kinds[floats]} of shape {shape}{name and f' as {name!r}'}" for name, shape, floats in form.each)
    return "texts" if form.texts else " with ".join(each)


def _opened(path: Path) -> Any:
    if path.suffix.lower() == ".py":
        if (dataset := Source.read(path).execute().get("dataset")) is None:
            raise FedbenchError(f"{path} must define `dataset`: a torch Dataset, or a function that returns one.")
        with blamed_on_user():
            return dataset() if callable(dataset) and not hasattr(dataset, "__getitem__") else dataset
    if path.suffix.lower() != ".npy":
        raise FedbenchError(
            f"This model is a network of torch datasets, and cannot read {path}. Give a .npy file of inputs along its "
            "first axis, or a .py file that defines `dataset`."
        )
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise FedbenchError(f"{path} is no array of numbers that numpy.save wrote: {error}") from error
