"""Harrell's C-index. Arguments are (repeats, patients); results are (repeats,), with NaN where undefined."""

import numpy as np

from fedbench.utils.jit import kernel


@kernel
def _count_up_to(tree: np.ndarray, rank: int) -> int:
    total = 0
    while rank > 0:
        total += tree[rank]
        rank -= rank & -rank
    return total


@kernel
def _insert(tree: np.ndarray, rank: int) -> None:
    while rank < len(tree):
        tree[rank] += 1
        rank += rank & -rank


@kernel
def c_index(risks: np.ndarray, times: np.ndarray, events: np.ndarray, start: float, end: float) -> np.ndarray:
    """The chance that a patient with an event has a higher risk than one who outlived them. Equal risks count half.

    A patient who is censored at the time of an event has outlived it. Only events from the share `start` of all to the
    share `end` count, in the order of time. A Fenwick tree holds the ranks of those who are still followed.
    """
    result = np.full(len(risks), np.nan)
    for r in range(len(risks)):
        time, event = times[r], events[r]
        order, ranks = np.argsort(-time), np.searchsorted(np.sort(risks[r]), risks[r]) + 1
        tree, first, total = np.zeros(len(time) + 1, np.int64), 0, event.sum()
        earlier, followed, doubled_wins, pairs = total, 0, 0, 0
        for last in range(len(order)):
            if last + 1 < len(order) and time[order[last + 1]] == time[order[first]]:
                continue
            for patient in order[first : last + 1]:
                if event[patient]:
                    earlier -= 1
                else:
                    _insert(tree, ranks[patient])
                    followed += 1
            for patient in order[first : last + 1]:
                if event[patient] and start <= earlier / total < end:
                    doubled_wins += _count_up_to(tree, ranks[patient] - 1) + _count_up_to(tree, ranks[patient])
                    pairs += followed
            for patient in order[first : last + 1]:
                if event[patient]:
                    _insert(tree, ranks[patient])
                    followed += 1
            first = last + 1
        if pairs:
            result[r] = doubled_wins / (2 * pairs)
    return result
