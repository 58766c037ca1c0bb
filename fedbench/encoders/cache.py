"""Computing what is frozen once: encodings in the cache, a record for each run of items."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from fedbench.datasets.fetch import cache_folder
from fedbench.encoders.base import Inputs, PretrainedEncoder
from fedbench.learners.on_cuda import without_tf32
from fedbench.runtimes.store import Record, Store
from fedbench.utils import keys
from fedbench.utils.files import writable
from fedbench.utils.progress import progress_bar

FOLDER = "encodings-v1"
BATCH_SIZE, _RECORD_SIZE = 16, 512


@dataclass(frozen=True, eq=False)
class FrozenPart:
    """The part of an encoder that no training changes."""

    encoder: PretrainedEncoder
    device: str = "cpu"

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self.__dataclass_fields__}

    @property
    def key(self) -> str:
        return self.encoder.key

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one item's outputs."""
        return (self.encoder.outputs,)

    def outputs(self, items: Sequence[Any]) -> Tensor:
        """Return a row for each of the encoder's `checked` inputs."""
        found = torch.zeros(len(items), *self.shape)
        # The cache keeps one set of encodings for all devices.
        with torch.no_grad(), without_tf32(self.device):
            for positions, inputs in self.encoder.batches(items, BATCH_SIZE):
                found[positions] = self.encoder.encode(self._model, self._on_device(inputs)).cpu()
        return found

    def cached(self, digest: str, size: int, read: Callable[[range], Sequence[Any]], called: str) -> Tensor:
        """Return the outputs of `size` inputs with this digest. Only those that the cache lacks are read."""
        store = Store(cache_folder() / FOLDER / keys.digest(self.key, digest)[:32])
        found = torch.empty(size, *self.shape)

        def computed(name: str, positions: range) -> Record:
            folder = writable(store.folder.parent) / store.folder.name
            # Commands that run side by side wait for each other's work.
            with FileLock(folder.with_suffix(".lock")):
                return Store(folder).once(name, lambda: {"outputs": self.outputs(read(positions))})

        with progress_bar(f"encoding {called}", size, "item", delay=1) as bar:
            for start in range(0, size, _RECORD_SIZE):
                own = range(start, min(start + _RECORD_SIZE, size))
                name = f"{own.start}-{own.stop}"
                found[own.start : own.stop] = (store.get(name) or computed(name, own))["outputs"]
                bar.update(len(own))
        return found

    def _on_device(self, inputs: Inputs) -> Inputs:
        return {name: one.to(self.device) for name, one in inputs.items()}

    @cached_property
    def _model(self) -> nn.Module:
        model = self.encoder.model
        return model if self.device == "cpu" else copy.deepcopy(model).to(self.device)
