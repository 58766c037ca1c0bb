"""Each silo's training and test set. One is opened only where it is needed, so a site needs no other's."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from fedbench import limits
from fedbench.engine.methods import blamed_on_method
from fedbench.engine.samples.class_numbers import Numbering, numberings_in
from fedbench.errors import FedbenchError
from fedbench.learners.networks.samples import Collate, Part, Samples, collate_patches
from fedbench.learners.seeding import seeded
from fedbench.progress import progress_bar

TRAIN, TEST = range(2)
_READ_AT_ONCE, _MOST_VALUES = 8, 300
_TITLES = ("training set", "test set")


class SampleData:
    def __init__(self, silos: Mapping[str, Any], collate: Collate | None = None) -> None:
        """Each silo has its two datasets, or a function that returns them."""
        if not silos or not all(isinstance(name, str) and name and "+" not in name for name in silos):
            raise FedbenchError("A federation needs one or more silos, each named by text without a +.")
        limits.check_sites(len(silos))
        self.silos, self._given, self._collate = tuple(silos), dict(silos), collate or collate_patches
        self._opened: dict[str, tuple[Part, ...]] = {}
        self._found: dict[str, tuple[str, list[tuple[str, Tensor]]]] = {}

    def samples(self, hospitals: Sequence[str], which: int) -> Samples:
        return Samples.of([self._parts(hospital)[which] for hospital in hospitals])

    def size(self, hospital: str, which: int) -> int:
        return len(self._parts(hospital)[which].dataset)

    def digest(self, hospitals: Sequence[str]) -> str:
        return hashlib.sha256(repr([(name, self._read(name)[0]) for name in sorted(hospitals)]).encode()).hexdigest()

    def targets(self, hospitals: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Batches of them, each with its set's name. Of a mask, only the distinct values are kept."""
        return (one for hospital in hospitals for one in self._read(hospital)[1])

    def numberings(self, hospitals: Sequence[str]) -> list[Numbering]:
        parts = (part for hospital in hospitals for part in self._parts(hospital))
        return [numbering for part in parts for numbering in numberings_in(part.dataset, part.called)]

    def _read(self, hospital: str) -> tuple[str, list[tuple[str, Tensor]]]:
        if hospital not in self._found:
            digest, targets = hashlib.sha256(), []
            for which, part in enumerate(self._parts(hospital)):
                rows = self.samples([hospital], which)
                digest.update(repr((which, len(rows))).encode())
                batches = torch.arange(len(rows)).split(_READ_AT_ONCE)
                _require_repeatable(rows, batches[0], part.called)
                with seeded(0):
                    for positions in progress_bar(f"reading {hospital}", len(batches), "batch", iterable=batches):
                        x, y = rows.read(positions)
                        assert y is not None
                        if which == TEST and len(y) != len(positions):
                            raise FedbenchError(
                                f"{part.called} gives several patches for an item, and a patient must be scored once. "
                                "Leave the sampling of patches out of its transforms."
                            )
                        digest.update(_bytes_of(x) + _bytes_of(y))
                        targets.append((part.called, y if y.ndim < 3 else _distinct(y)))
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
            self._opened[hospital] = tuple(
                Part(*_checked(*pair), self._collate) for pair in zip(sets, names, strict=True)
            )
        return self._opened[hospital]


def _checked(dataset: Any, called: str) -> tuple[Any, str]:
    if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, name) for name in ("__len__", "__getitem__")):
        raise FedbenchError(f"{called} must be a Dataset with a length and an index, not {type(dataset).__name__}.")
    if not len(dataset):
        raise FedbenchError(f"{called} is empty.")
    return dataset, called


def _require_repeatable(rows: Samples, positions: Tensor, called: str) -> None:
    def read() -> list[bytes]:
        with seeded(0):
            return [_bytes_of(tensor) for tensor in rows.read(positions) if tensor is not None]

    if read() != read():
        raise FedbenchError(
            f"{called} gives other values each time under one seed, so no run could be repeated. Draw from torch's or "
            "NumPy's global generator, or from one that the dataset keeps, and do not make a new one for each item."
        )


def _bytes_of(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def _distinct(masks: Tensor) -> Tensor:
    """Return the values as one small mask. Of very many, the least and the greatest are kept."""
    values = masks.double().unique()
    return torch.cat([values[:_MOST_VALUES], values[-1:]]).view(1, -1, 1)
