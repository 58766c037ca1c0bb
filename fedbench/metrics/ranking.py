"""AUC and average precision. Arguments are (repeats, patients); results are (repeats,), with NaN where undefined."""

import numpy as np

from fedbench.utils.jit import kernel

# Scores that crowd into one bucket are compared in pairs, which is too slow for more rows than this.
_ROWS_TO_BUCKET = 4096


@kernel
def _separate(scores: np.ndarray, labels: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> int:
    """Copies each class's scores to the front of its array, without a branch, and returns the number of positives."""
    count = np.uintp(0)
    for i in range(len(scores)):
        positives[count] = negatives[np.uintp(i) - count] = scores[i]
        count += np.uintp(labels[i] != 0)
    return int(np.int64(count))


@kernel
def _find_buckets(scores: np.ndarray, buckets: int, keys: np.ndarray) -> None:
    """Spreads logits about evenly. Each operation keeps their order even after rounding, so the buckets do too."""
    for i in range(len(scores)):
        distance = 1.0 - 2.0 / (2.0 + abs(scores[i]))
        position = (1.0 + (distance if scores[i] > 0 else -distance)) * (0.5 * (buckets - 1))
        keys[i] = np.uint32(position if position > 0 else 0.0)


@kernel
def _doubled_wins(
    positives: np.ndarray, negatives: np.ndarray, keys: np.ndarray, starts: np.ndarray, binned: np.ndarray
) -> int:
    """Two for each pair in the right order, and one for each tie. The other arrays are room to work in.

    Negatives are put in buckets, so that a positive is compared only with those in its own. That is exact, and several
    times quicker than sorting.
    """
    _find_buckets(negatives, len(starts) - 1, keys)
    starts[:] = 0
    for i in range(len(negatives)):
        starts[keys[i]] += 1
    total = np.uint32(0)
    for bucket in range(len(starts)):
        total = np.uint32(total + starts[bucket])
        starts[bucket] = total
    for i in range(len(negatives)):
        starts[keys[i]] -= 1
        binned[starts[keys[i]]] = negatives[i]
    binned[len(negatives)] = binned[len(negatives) + 1] = np.nan
    _find_buckets(positives, len(starts) - 1, keys)
    wins, one = 0, np.uintp(1)
    for i in range(len(positives)):
        score, at, end = positives[i], np.uintp(starts[keys[i]]), np.uintp(starts[keys[i] + one])
        # Two are compared unconditionally, which spares a branch. One from a later bucket is larger, and adds nothing.
        first, second = binned[at], binned[at + one]
        wins += 2 * np.int64(at) + (score > first) + (score >= first) + (score > second) + (score >= second)
        at += np.uintp(2)
        while at < end:
            wins += np.int64(score > binned[at]) + np.int64(score >= binned[at])
            at += one
    return wins


@kernel
def _auc_by_buckets(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    repeats, size = scores.shape
    result, positives, negatives = np.full(repeats, np.nan), np.empty(size), np.empty(size)
    keys, starts, binned = np.empty(size, np.uint32), np.empty(3 * size + 2, np.uint32), np.empty(size + 2)
    for r in range(repeats):
        count = _separate(scores[r], labels[r], positives, negatives)
        if 0 < count < size:
            wins = _doubled_wins(positives[:count], negatives[: size - count], keys, starts, binned)
            result[r] = wins / (2 * count * (size - count))
    return result


def auc(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The chance that a positive patient scores above a negative one, with ties counted as half."""
    if scores.shape[1] <= _ROWS_TO_BUCKET:
        return _auc_by_buckets(scores, labels)
    result = np.full(len(scores), np.nan)
    for r, positive in enumerate(labels != 0):
        positives, negatives = scores[r, positive], np.sort(scores[r, ~positive])
        if len(positives) and len(negatives):
            wins = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
            result[r] = wins.sum() / (2 * len(positives) * len(negatives))
    return result


def average_precision(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The mean, over positive patients, of the precision at their score. It is not interpolated."""
    order = np.argsort(scores, axis=1)
    ranked, positive = np.take_along_axis(scores, order, 1), np.take_along_axis(labels, order, 1)
    return _ranked_precision(ranked, positive)


@kernel
def _ranked_precision(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    repeats, size = scores.shape
    result = np.full(repeats, np.nan)
    for r in range(repeats):
        hits, counted, total = 0, 0, 0.0
        for i in range(size - 1, -1, -1):
            hits += 1 if labels[r, i] else 0
            # Tied scores make one step.
            if i == 0 or scores[r, i - 1] != scores[r, i]:
                total += (hits - counted) * hits / (size - i)
                counted = hits
        if 0 < hits < size:
            result[r] = total / hits
    return result
