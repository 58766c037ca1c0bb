"""AUC and average precision. Arguments are (repeats, patients); results are (repeats,), with NaN where undefined."""

import numpy as np

from fedbench.jit import kernel

# Up to this many pairs, comparing them all with SIMD is quicker than sorting.
_PAIRS_TO_COUNT = 2_000_000


@kernel
def _separate(scores: np.ndarray, labels: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> int:
    """Copies each class's scores to the front of its array, without a branch, and returns the number of positives."""
    count = np.uintp(0)
    for i in range(len(scores)):
        positives[count] = negatives[np.uintp(i) - count] = scores[i]
        count += np.uintp(labels[i] != 0)
    return np.int64(count)


@kernel
def _count_at_least(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    if len(values) * len(thresholds) > _PAIRS_TO_COUNT:
        return len(values) - np.searchsorted(np.sort(values), thresholds)
    counts = np.empty(len(thresholds), np.int64)
    for i in range(len(thresholds)):
        threshold, count = thresholds[i], 0
        for j in range(len(values)):
            count += values[j] >= threshold
        counts[i] = count
    return counts


@kernel
def _doubled_wins(positives: np.ndarray, negatives: np.ndarray) -> int:
    """Two for each pair in the right order, and one for each tie."""
    if len(positives) * len(negatives) > _PAIRS_TO_COUNT:
        ordered = np.sort(negatives)
        return (np.searchsorted(ordered, positives, "left") + np.searchsorted(ordered, positives, "right")).sum()
    wins = 0
    for i in range(len(positives)):
        score = positives[i]
        for j in range(len(negatives)):
            wins += np.int64(score > negatives[j]) + np.int64(score >= negatives[j])
    return wins


@kernel
def auc(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The chance that a positive patient scores above a negative one, with ties counted as half."""
    repeats, size = scores.shape
    result, positives, negatives = np.full(repeats, np.nan), np.empty(size), np.empty(size)
    for r in range(repeats):
        count = _separate(scores[r], labels[r], positives, negatives)
        if 0 < count < size:
            result[r] = _doubled_wins(positives[:count], negatives[: size - count]) / (2 * count * (size - count))
    return result


@kernel
def average_precision(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The mean, over positive patients, of the precision at their score. It is not interpolated."""
    repeats, size = scores.shape
    result, positives, negatives = np.full(repeats, np.nan), np.empty(size), np.empty(size)
    for r in range(repeats):
        count = _separate(scores[r], labels[r], positives, negatives)
        if 0 < count < size:
            hits = _count_at_least(positives[:count], positives[:count])
            result[r] = (hits / (hits + _count_at_least(negatives[: size - count], positives[:count]))).mean()
    return result
