"""Test patients counted by label and predicted risk. One patient is in one count, so little noise hides them."""

from collections.abc import Sequence

import numpy as np
from scipy.special import logit

from fedbench.outcomes.base import score
from fedbench.outcomes.binary import Binary

_EDGES = np.array([0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1])
"""The edges of the bands of risk. They include the thresholds of the prostate benchmarks' clinical metrics."""
SHAPE = (2, len(_EDGES) - 1)


def count(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(labels, bands). A patient whose prediction is NaN is in none."""
    counts, known = np.zeros(SHAPE), ~np.isnan(logits)
    np.add.at(counts, (labels[known], np.digitize(logits[known], logit(_EDGES[1:-1]))), 1)
    return counts


def estimate(noised: np.ndarray, patients: int, metrics: Sequence[str]) -> np.ndarray:
    """The metrics of `patients` whose counts are nearest to these, each with the risk in the middle of their band."""
    # The projection onto counts that are not negative and have the known sum lowers all of them by one amount.
    descending = np.sort(noised, axis=None)[::-1]
    excess = ((descending.cumsum() - patients) / np.arange(1, noised.size + 1)).max()
    whole = np.diff(np.maximum(noised.ravel() - excess, 0).cumsum().round(), prepend=0).astype(int)
    labels, bands = np.indices(SHAPE).reshape(2, -1).repeat(whole, axis=1)
    logits = logit((_EDGES[:-1] + _EDGES[1:]) / 2)[bands]
    return score(logits[None], labels[None].astype(np.uint8), Binary(), metrics)[0]
