"""A paper's own split, as FLamby has them. Every repeat trains on the same rows, under another seed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from fedbench.data.base import RowIndex
from fedbench.designs.base import Design, Split
from fedbench.metrics.intervals import Bootstrap
from fedbench.utils import keys
from fedbench.utils.randomness import Random


@dataclass(frozen=True)
class PublishedSplit(Design):
    sides: Callable[[str, np.ndarray], tuple[np.ndarray, np.ndarray]]
    """A silo's training and test positions, from its name and its strata."""
    train_share: float
    intervals: Bootstrap = field(default_factory=Bootstrap)
    bootstrap: bool = True
    """Each repeat scores a resample of the test rows, within each class. Otherwise, it scores them all."""

    @property
    def uncertainty(self) -> Bootstrap:
        return self.intervals

    def test_size(self, rows: int) -> int:
        return rows - math.floor(self.train_share * rows)

    def split(self, silo: str, index: RowIndex, seed: int, repeats: np.ndarray) -> Split:
        train, test = self.sides(silo, index.strata)
        tests = [self._resampled(test, index.strata, Random(torch.tensor(one), (seed, silo))) for one in repeats]
        return Split(np.tile(train, (len(repeats), 1)), np.stack(tests))

    def _resampled(self, test: np.ndarray, strata: np.ndarray, random: Random) -> np.ndarray:
        if not self.bootstrap:
            return test
        # Within classes, because a silo's one negative patient would be missing from a third of the resamples.
        classes = {label: test[strata[test] == label] for label in (0, 1)}
        draws = {label: random.about("bootstrap", label).uniform(len(rows)).numpy() for label, rows in classes.items()}
        return np.concatenate([rows[(draws[label] * len(rows)).astype(int)] for label, rows in classes.items()])


keys.freeze(PublishedSplit, "PublishedSplit", never=("sides",))
