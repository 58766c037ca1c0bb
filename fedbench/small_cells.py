"""A site's disclosure rules, and the counts of patients that they are held to.

A *cell* is a set of rows that a model tells from the others: a level, an outcome, or the gaps of a column. A sum over a
cell of one patient is that patient's record, however many rows the patient has.
"""

from dataclasses import dataclass

import numpy as np

from fedbench.utils.errors import FedbenchError
from fedbench.utils.scalars import number, whole


@dataclass(frozen=True)
class Rules:
    """The fewest patients in a cell, and the most terms in a model. The defaults are DataSHIELD's."""

    min_count: int = 3
    """No cell may hold fewer patients, unless it holds none."""
    max_terms: float = 0.33
    """The most coefficients that a model may have for each patient."""

    def __post_init__(self) -> None:
        if whole("min_count", self.min_count) < 1 or not 0 < number("max_terms", self.max_terms) < float("inf"):
            raise FedbenchError("min_count must be 1 or more, and max_terms above 0.")

    def __str__(self) -> str:
        return f"cells of {self.min_count} or more patients, and at most {self.max_terms:g} terms for each patient"

    def is_small(self, counts: np.ndarray | float) -> np.ndarray:
        return np.logical_and(counts > 0, counts < self.min_count)

    @staticmethod
    def strictest(*rules: "Rules") -> "Rules":
        """Return the rules that a sum over several sites must meet to meet each site's."""
        return Rules(max(one.min_count for one in rules), min(one.max_terms for one in rules))


def patients_in(cells: np.ndarray, patients: np.ndarray | None) -> np.ndarray:
    """Return how many patients have a row in each of the (rows, cells) boolean `cells`.

    `patients` has each row's patient. With None, each row is a patient.
    """
    if patients is None or not len(cells):
        return cells.sum(0)
    order = np.argsort(patients, kind="stable")
    firsts = np.unique(patients[order], return_index=True)[1]
    return np.logical_or.reduceat(cells[order], firsts, axis=0).sum(0)


def patients_in_both(first: np.ndarray, second: np.ndarray, patients: np.ndarray | None) -> np.ndarray:
    """Return (first's cells, second's cells): how many patients have a row that lies in both cells."""
    if patients is None:
        return (first.T.astype(float) @ second).astype(np.int64)
    counts = [patients_in(second[rows], patients[rows]) for rows in first.T]
    return np.array(counts, np.int64).reshape(first.shape[1], second.shape[1])
