"""The sets of rows over which a site's sums leave, and the counts of a cell in each set and each difference of two."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from fedbench.small_cells import Rules, patients_in_both

Result = TypeVar("Result")


class CellCounts(NamedTuple):
    """One site's part of a sum in the census, with the words for its log."""

    meaning: str
    values: np.ndarray
    rows: Sequence[str]
    columns: Sequence[str]


Counting = Generator[CellCounts, np.ndarray, Result]
"""Yields a site's counts, and is sent their sum over all sites."""


@dataclass(frozen=True, eq=False)
class RowSets:
    """The training rows of some splits. A server, which has no rows, has the same sets with no members."""

    names: tuple[str, ...]
    members: np.ndarray
    """(sets, rows) booleans."""
    patients: np.ndarray | None
    """Each row's patient, if a patient may have several."""

    def only(self, kept: np.ndarray) -> "RowSets":
        names = tuple(name for name, keep in zip(self.names, kept, strict=True) if keep)
        return RowSets(names, self.members[kept], self.patients)

    @cached_property
    def _pairs(self) -> tuple[np.ndarray, ...]:
        """A set paired with itself stands for that set, and two sets stand for the rows that only one has."""
        return np.triu_indices(len(self.names))

    @cached_property
    def _differences(self) -> np.ndarray:
        first, second = self._pairs
        return self.members[first] ^ (self.members[second] & (first != second)[:, None])

    @property
    def tallied(self) -> list[str]:
        """The names of the rows of a tally."""
        pairs = zip(*self._pairs, strict=True)
        return [self.names[a] if a == b else f"in only one of {self.names[a]} and {self.names[b]}" for a, b in pairs]

    def tally(self, cells: np.ndarray) -> np.ndarray:
        """Return the patients of each of the (rows, cells) `cells`, in each set and each difference of two."""
        return patients_in_both(self._differences.T, cells, self.patients)

    def tally_within(self, tally: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """Return the part of a tally that `only(kept)` would give."""
        return tally[kept[self._pairs[0]] & kept[self._pairs[1]]]

    def sizes(self, tally: np.ndarray) -> np.ndarray:
        """Return (sets, cells), the part of a tally that counts whole sets."""
        return tally[self._pairs[0] == self._pairs[1]]

    def exposed(self, tally: np.ndarray, rules: Rules) -> np.ndarray:
        """Return which cells of a tally the sums over these sets would give away.

        More sums than a cell has patients can be solved for one of them, though no two of the sums differ by few.
        """
        most = self.sizes(tally).max(0)
        solvable = (most > 0) & (most < rules.min_count + len(self.names) - 1) & (rules.min_count > 1)
        return rules.is_small(tally).any(0) | solvable
