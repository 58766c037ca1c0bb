"""The design of a final model, which trains on every row."""

from dataclasses import dataclass

import numpy as np

from fedbench.data.base import RowIndex
from fedbench.designs.base import Design, Split, same_in_all
from fedbench.metrics.intervals import Bootstrap


@dataclass(frozen=True)
class AllRows(Design):
    uncertainty = Bootstrap(1)

    def split(self, silo: str, index: RowIndex, seed: int, repeats: np.ndarray) -> Split:
        return same_in_all(repeats, np.arange(index.size), np.arange(0))
