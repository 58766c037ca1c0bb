"""A split by time: models train on the earlier rows, and are tested on the later rows of new patients."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fedbench.data.base import RowIndex
from fedbench.designs.base import Split, same_in_all
from fedbench.designs.fixed_test import FixedTest
from fedbench.designs.repeated import MIN_PATIENTS
from fedbench.utils import keys
from fedbench.utils.errors import FedbenchError


@dataclass(frozen=True)
class ByTime(FixedTest):
    """The test rows are those from `cut` on. A silo with too few earlier patients to tune on only tests."""

    cut: float = field(kw_only=True)

    def split(self, silo: str, index: RowIndex, seed: int, repeats: np.ndarray) -> Split:
        if index.times is None:
            raise FedbenchError(f"The benchmark is split by time, and the rows of silo {silo!r} have none.")
        patients, early = _patients(index), index.times < self.cut
        early &= len(np.unique(patients[early])) >= MIN_PATIENTS
        # The later rows of a patient whom training has seen are on neither side.
        late = (index.times >= self.cut) & ~np.isin(patients, patients[early])
        return same_in_all(repeats, np.flatnonzero(early), np.flatnonzero(late))

    def tuning_split(self, silo: str, index: RowIndex, seed: int, repeats: np.ndarray) -> Split:
        """Return the same kind of split within the training rows, at the time when the silo's newest patients came."""
        rows = self.split(silo, index, seed, repeats[:1]).train[0]
        assert index.times is not None
        times, (_, owner) = index.times[rows], np.unique(_patients(index)[rows], return_inverse=True)
        arrivals = np.full(owner.max(initial=-1) + 1, np.inf)
        np.minimum.at(arrivals, owner, times)
        if not len(cuts := np.unique(arrivals)[1:]):
            # All came at one time, as in a single year, so none is later than another.
            return super().tuning_split(silo, index, seed, repeats)
        later = 1 - np.searchsorted(np.sort(arrivals), cuts) / len(arrivals)
        cut = cuts[np.abs(later - self.validation_share).argmin()]
        return same_in_all(repeats, rows[times < cut], rows[arrivals[owner] >= cut])

    def digest(self, indexes: Mapping[str, RowIndex], seed: int, repeats: np.ndarray) -> str:
        return keys.digest(super().digest(indexes, seed, repeats), self.cut)


def _patients(index: RowIndex) -> np.ndarray:
    return np.arange(index.size) if index.patients is None else index.patients
