"""Weighted AUROC and AP of a ranking that is sorted once, then weighed anew for each bootstrap draw."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedbench.utils.jit import kernel


class Ranking(NamedTuple):
    """Cases or records by falling confidence. Each has its weight in `positive` or in `negative`."""

    confidence: np.ndarray
    positive: np.ndarray
    negative: np.ndarray
    case: np.ndarray
    """The position of each item's case in its cohort."""

    @classmethod
    def of(cls, rows: ArrayLike) -> "Ranking":
        """Return the ranking of rows of (confidence, is positive, weight, case)."""
        table = np.array(rows, dtype=float).reshape(-1, 4)
        confidence, truth, weight, case = table[np.argsort(-table[:, 0], kind="stable")].T.copy()
        return cls(confidence, weight * truth, weight * (1 - truth), case.astype(np.int64))

    def steps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each distinct confidence, with the positive and the negative weight at or above it."""
        last = np.diff(self.confidence, append=-np.inf) != 0
        return self.confidence[last], self.positive.cumsum()[last], self.negative.cumsum()[last]

    def areas(self, copies: np.ndarray, group_of_case: np.ndarray) -> np.ndarray:
        """(2, draws): AUROC and AP, where `copies[draw, group]` says how often a group of cases counts."""
        return _areas(self.confidence, self.positive, self.negative, group_of_case[self.case], copies)


@kernel
def _areas(
    confidence: np.ndarray, positive: np.ndarray, negative: np.ndarray, group: np.ndarray, copies: np.ndarray
) -> np.ndarray:
    areas = np.empty((2, len(copies)))
    for draw in range(len(copies)):
        true = false = true_before = false_before = roc = precision = 0.0
        for item in range(len(confidence)):
            true += positive[item] * copies[draw, group[item]]
            false += negative[item] * copies[draw, group[item]]
            if item + 1 < len(confidence) and confidence[item + 1] == confidence[item]:
                continue
            roc += (false - false_before) * (true + true_before) / 2
            # Missed lesions stand at confidence 0. They count among the lesions, and are never found.
            if confidence[item] > 0 and true > true_before:
                precision += (true - true_before) * true / (true + false)
            true_before, false_before = true, false
        areas[0, draw] = roc / (true * false)
        areas[1, draw] = precision / true
    return areas
