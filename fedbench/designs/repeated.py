"""A new random split in each repeat."""

import math
from dataclasses import dataclass

import numpy as np

from fedbench.data.base import RowIndex
from fedbench.designs import by_patient, stratified
from fedbench.designs.base import Design, Split, same_in_all, split_numbers
from fedbench.metrics.intervals import ResampledT
from fedbench.utils.errors import FedbenchError

MIN_PATIENTS = 5


@dataclass(frozen=True)
class RepeatedSplits(Design):
    """All silos are split with the repeat's number. A patient's rows stay together, and a given test set stays one."""

    test_share: float
    stratify: bool = False
    """Stratifying tells a model the test rows' event rate, which makes intervals of a proper score too narrow."""
    validation_share: float = 0.25

    @property
    def uncertainty(self) -> ResampledT:
        return ResampledT(self.test_share)

    def split(self, silo: str, index: RowIndex, seed: int, repeats: np.ndarray) -> Split:
        if index.tested is not None:
            return same_in_all(repeats, np.flatnonzero(~index.tested), np.flatnonzero(index.tested))
        if index.size < MIN_PATIENTS:
            raise FedbenchError(f"Silo {silo!r} has {index.size} patients. A split needs at least {MIN_PATIENTS}.")
        numbers, strata = split_numbers(seed, repeats), index.strata if self.stratify else np.zeros_like(index.strata)
        if index.patients is None or not by_patient.has_repeats(index.patients):
            return Split(*stratified.sides(strata[None], index.size - self.test_size(index.size), numbers))
        tested = by_patient.in_test(silo, index.patients, strata, self.test_share, numbers)
        return Split(*(side.nonzero()[1].astype(np.int32).reshape(len(numbers), -1) for side in (~tested, tested)))

    def test_size(self, rows: int) -> int:
        return math.ceil(self.test_share * rows)
