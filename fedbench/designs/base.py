"""The contract of a design. Only `split` and `uncertainty` have no default."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fedbench.data.base import RowIndex
from fedbench.designs import by_patient, stratified
from fedbench.metrics.intervals import Uncertainty
from fedbench.utils.errors import FedbenchError

_SPLITS_AT_ONCE = 256


class Split(NamedTuple):
    """Row positions, as (repeats, rows) int32 arrays. Repeats are batched, so all have sides of the same sizes."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Design(ABC):
    """A rule for the rows that train, tune and test in each repeat, with a suitable interval.

    Subclass it as a frozen dataclass.
    """

    resamples: ClassVar[bool] = False
    """Whether several repeats score one trained model, on bootstrap draws of its test rows."""

    @property
    @abstractmethod
    def uncertainty(self) -> Uncertainty: ...

    @abstractmethod
    def split(self, silo: str, index: RowIndex, seed: int, repeats: np.ndarray) -> Split:
        """Return one silo's split in each of the numbered repeats."""

    @property
    def validation_share(self) -> float:
        return 0.25

    def tuning_split(self, silo: str, index: RowIndex, seed: int, repeats: np.ndarray) -> Split:
        """Return a split of the training rows alone, whose held-out side judges the candidates."""
        rows = self.split(silo, index, seed, repeats).train
        if not rows.size:
            return Split(rows, rows)
        held, numbers = max(round(self.validation_share * rows.shape[1]), 1), split_numbers(seed, repeats)
        if index.patients is None or not by_patient.has_repeats(index.patients):
            return subdivide(rows, index.strata, rows.shape[1] - held, numbers)
        return Split(*by_patient.hold_out(rows, index.patients, held, numbers))

    def trainings(self, repeats: np.ndarray) -> np.ndarray:
        """Return, for each repeat, the repeat whose trained model it scores."""
        return repeats

    def tunings(self, trainings: np.ndarray) -> np.ndarray:
        """Return, for each training, the repeat in which its settings are chosen."""
        return trainings

    def resample(self, silo: str, patients: np.ndarray, seed: int, repeat: int) -> np.ndarray | None:
        """Return the positions that a repeat scores, among test rows of these patients. None is all of them."""
        return None

    def test_size(self, rows: int) -> int | None:
        """Return how many of a silo's rows one repeat scores, if a rule says."""
        return None

    def digest(self, indexes: Mapping[str, RowIndex], seed: int, repeats: np.ndarray) -> str:
        """Return a sha256 of all silos' splits."""
        digest = hashlib.sha256()
        for silo in sorted(indexes):
            digest.update(silo.encode())
            for start in range(0, len(repeats), _SPLITS_AT_ONCE):
                split = self.split(silo, indexes[silo], seed, repeats[start : start + _SPLITS_AT_ONCE])
                digest.update(np.concatenate(split, axis=1).astype("<i4").tobytes())
        return digest.hexdigest()


def same_in_all(repeats: np.ndarray, train: np.ndarray, test: np.ndarray) -> Split:
    """Return the split that has these positions in every repeat."""
    return Split(*(np.tile(side.astype(np.int32), (len(repeats), 1)) for side in (train, test)))


def split_numbers(seed: int, repeats: np.ndarray) -> np.ndarray:
    """Return each repeat's seed. Repeat r has the r-th draw of `RandomState(seed).randint(0, 10_000_000)`."""
    return _first_numbers(seed, 1 << int(repeats.max()).bit_length())[repeats]


@functools.lru_cache(maxsize=8)
def _first_numbers(seed: int, count: int) -> np.ndarray:
    return np.random.RandomState(seed).randint(0, 10_000_000, size=count)


def subdivide(rows: np.ndarray, strata: np.ndarray, size: int, numbers: np.ndarray) -> Split:
    """Return a second stratified split, of `rows` in their order, into `size` rows and the rest."""
    if not 0 < size <= rows.shape[1]:
        raise FedbenchError(f"Cannot take {size} of {rows.shape[1]} training rows.")
    return Split(*(np.take_along_axis(rows, part, 1) for part in stratified.sides(strata.take(rows), size, numbers)))
