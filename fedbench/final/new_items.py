"""Reading new inputs for a saved network of torch datasets, and checking that they are like its training inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from fedbench.data.torch_datasets import TorchDatasets
from fedbench.learners.networks.samples import Part, Samples
from fedbench.learners.seeding import seeded
from fedbench.user_code.blame import blamed_on_user
from fedbench.user_code.sources import Source
from fedbench.utils.errors import FedbenchError

_CALLED = "The dataset to predict"


@dataclass(frozen=True)
class _WithTargets:
    """A dataset whose items get a target of 0 where they have none, since a batch is read as pairs."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, position: int) -> Any:
        item = self.dataset[position]
        if isinstance(item, Mapping):
            return {"label": 0, **item}
        if isinstance(item, np.ndarray | Tensor):
            # A copy, since torch takes no array that is mapped from a file for reading only.
            return np.array(item) if isinstance(item, np.ndarray) else item, 0
        return (*item, 0) if isinstance(item, tuple | list) and len(item) == 1 else item


def unlabelled(inputs: Any, collate: Any = default_collate) -> Samples:
    """Return the rows of a dataset, an array or a tensor, to be predicted."""
    return Samples([Part(_WithTargets(inputs), _CALLED, collate)], torch.arange(len(inputs)), labelled=False)


def read_items(given: Any, data: TorchDatasets, any_size: bool) -> Samples:
    """Return the items of a dataset, an array, a `.npy` file, or a `.py` file that defines `dataset`.

    With `any_size`, as for masks, only an input's first axis must be that of the training inputs.
    """
    dataset = _opened(Path(given)) if isinstance(given, str | Path) else given
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise FedbenchError(f"{_CALLED} must have a length and an index, which a {type(dataset).__name__} has not.")
    if not getattr(dataset, "shape", True) or not len(dataset):
        raise FedbenchError(f"{_CALLED} is empty.")
    # An array holds the network's inputs as they are, and a dataset holds items like those of training.
    rows = unlabelled(dataset, default_collate if isinstance(dataset, np.ndarray | Tensor) else data.collate)
    with seeded(0):
        first, form = rows.read(torch.arange(1))[0], data.form
    shape, compared = tuple(first.shape[1:]), 1 if any_size else None
    if len(first) != 1:
        raise FedbenchError(f"{_CALLED} gives several patches for an item. Leave out the sampling of patches.")
    if (len(shape), shape[:compared], first.is_floating_point()) != (
        len(form.shape),
        form.shape[:compared],
        form.floats,
    ):
        kinds = {True: "floats", False: "whole numbers"}
        raise FedbenchError(
            f"The network was trained on {kinds[form.floats]} of shape {form.shape}, and the first new input holds "
            f"{kinds[first.is_floating_point()]} of shape {shape}. Prepare and scale them as the test sets were."
        )
    return rows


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
