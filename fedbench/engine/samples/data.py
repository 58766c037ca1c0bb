"""Each silo's training and test set. One is opened only where it is needed, so a site needs no other's."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from fedbench import limits
from fedbench.engine.methods import blamed_on_method
from fedbench.errors import FedbenchError
from fedbench.learners.networks.on_samples import Collate, Part, Samples
from fedbench.learners.seeding import seeded
from fedbench.progress import progress_bar

TRAIN, TEST = range(2)
MOST_READ = 20_000
"""Of a larger set, this many evenly spaced items are checked and hashed."""
_READ_AT_ONCE = 8
_TITLES = ("training set", "test set")


class SampleData:
    def __init__(self, silos: Mapping[str, Any], collate: Collate | None = None) -> None:
        """Each silo has its two datasets, or a function that returns them."""
        if not silos or not all(isinstance(name, str) and name and "+" not in name for name in silos):
            raise FedbenchError("A federation needs one or more silos, each named by text without a +.")
        limits.check_sites(len(silos))
        self.silos, self._given, self._collate = tuple(silos), dict(silos), collate or default_collate
        self._opened: dict[str, tuple[Part, ...]] = {}
        self._found: dict[str, tuple[str, list[tuple[str, Tensor]]]] = {}

    def samples(self, hospitals: Sequence[str], which: int) -> Samples:
        return Samples.of([self._parts(hospital)[which] for hospital in hospitals], self._collate)

    def size(self, hospital: str, which: int) -> int:
        return len(self._parts(hospital)[which].dataset)

    def digest(self, hospitals: Sequence[str]) -> str:
        return hashlib.sha256(repr([(name, self._read(name)[0]) for name in sorted(hospitals)]).encode()).hexdigest()

    def targets(self, hospitals: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Batches of them, each with its set's name. Of a mask, only the least and the greatest values are kept."""
        return (one for hospital in hospitals for one in self._read(hospital)[1])

    def _read(self, hospital: str) -> tuple[str, list[tuple[str, Tensor]]]:
        if hospital not in self._found:
            digest, targets = hashlib.sha256(), []
            for which, part in enumerate(self._parts(hospital)):
                rows = self.samples([hospital], which)
                chosen = torch.from_numpy(np.linspace(0, len(rows) - 1, min(len(rows), MOST_READ)).astype(int))
                digest.update(repr((which, len(rows))).encode())
                batches = chosen.split(_READ_AT_ONCE)
                with seeded(0):
                    for positions in progress_bar(f"reading {hospital}", len(batches), "batch", iterable=batches):
                        x, y = rows.read(positions)
                        assert y is not None
                        for tensor in (x, y):
                            digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
                        targets.append((part.called, y if y.ndim < 3 else _extremes(y)))
            self._found[hospital] = digest.hexdigest(), targets
        return self._found[hospital]

    def _parts(self, hospital: str) -> tuple[Part, ...]:
        if hospital not in self._opened:
            given = self._given[hospital]
            with blamed_on_method(), seeded(0):
                sets = given() if callable(given) else given
            if not isinstance(sets, tuple | list) or len(sets) != 2:
                raise FedbenchError(f"Silo {hospital!r} needs a pair of a training set and a test set.")
            names = (f"The {title} of silo {hospital!r}" for title in _TITLES)
            self._opened[hospital] = tuple(map(_checked, sets, names))
        return self._opened[hospital]


def _checked(dataset: Any, called: str) -> Part:
    if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, name) for name in ("__len__", "__getitem__")):
        raise FedbenchError(f"{called} must be a Dataset with a length and an index, not {type(dataset).__name__}.")
    if not len(dataset):
        raise FedbenchError(f"{called} is empty.")
    return Part(dataset, called)


def _extremes(masks: Tensor) -> Tensor:
    """With the value that is furthest from a whole number, as a (1, 3, 1) mask."""
    values = masks.reshape(-1).double()
    return torch.stack([values.min(), values.max(), values[(values - values.round()).abs().argmax()]]).view(1, 3, 1)
