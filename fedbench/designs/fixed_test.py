"""A fixed test set and a few training seeds.

Repeat r takes the model of seed r mod `seeds`. The first `seeds` repeats score the test set as it is, and each later
one a bootstrap draw of its patients. So intervals cover seeds and patients, at the cost of `seeds` trainings.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedbench.data.base import RowIndex
from fedbench.designs.base import Design, Split, same_in_all
from fedbench.metrics.intervals import Bootstrap, over_seeds
from fedbench.utils import keys
from fedbench.utils.errors import FedbenchError

DRAWS = 297
"""With three seeds, a run then has 300 repeats."""


@dataclass(frozen=True)
class FixedTest(Design):
    """The test rows are those that came as a test set."""

    resamples = True

    seeds: int = 3
    validation_share: float = 0.25
    tuned_once: bool = False
    """Whether all seeds take the settings that the first chose. They have the same training rows, so nothing leaks."""
    singles_only: bool = False
    """Whether tuning holds out only patients with one row. That is for a test set which has no others."""

    @property
    def uncertainty(self) -> Bootstrap:
        return over_seeds(self.seeds)

    def split(self, silo: str, index: RowIndex, seed: int, repeats: np.ndarray) -> Split:
        if index.tested is None:
            raise FedbenchError(f"Silo {silo!r} has one dataset, and others have a pair. Give all silos the same.")
        train, test = np.flatnonzero(~index.tested), np.flatnonzero(index.tested)
        if index.patients is not None and (both := len(np.intersect1d(index.patients[train], index.patients[test]))):
            raise FedbenchError(
                f"Silo {silo!r} has {both:,} patients in both its training set and its test set. Give it one dataset, "
                "which is then split by patient."
            )
        return same_in_all(repeats, train, test)

    def tuning_split(self, silo: str, index: RowIndex, seed: int, repeats: np.ndarray) -> Split:
        rows = self.split(silo, index, seed, repeats[:1]).train[0]
        patients, owner = np.unique(rows if index.patients is None else index.patients[rows], return_inverse=True)
        eligible = np.flatnonzero(np.bincount(owner) == 1) if self.singles_only else np.arange(len(patients))
        turns = _random(seed, "validation", silo).permutation(len(eligible))
        held = np.isin(owner, eligible[turns < max(round(self.validation_share * len(eligible)), 1)])
        return same_in_all(repeats, rows[~held], rows[held])

    def trainings(self, repeats: np.ndarray) -> np.ndarray:
        return repeats % self.seeds

    def tunings(self, trainings: np.ndarray) -> np.ndarray:
        return np.zeros_like(trainings) if self.tuned_once else trainings

    def resample(self, silo: str, patients: np.ndarray, seed: int, repeat: int) -> np.ndarray | None:
        if repeat < self.seeds:
            return None
        _, owner, counts = np.unique(patients, return_inverse=True, return_counts=True)
        drawn = _random(seed, "bootstrap", silo, repeat).integers(len(counts), size=len(counts))
        # The drawn patients' rows, laid end to end.
        lengths, starts = counts[drawn], (counts.cumsum() - counts)[drawn]
        within = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        return np.argsort(owner, kind="stable")[np.repeat(starts, lengths) + within]

    def digest(self, indexes: Mapping[str, RowIndex], seed: int, repeats: np.ndarray) -> str:
        """Return the key of the draws. The data's own hash covers which rows are tested."""
        return keys.digest(seed, self.seeds, repeats.tolist())


def _random(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(int(keys.digest(seed, *purpose), 16))
