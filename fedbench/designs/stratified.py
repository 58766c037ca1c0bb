"""Stratified splits that equal scikit-learn 1.9's `train_test_split`, row for row, and will not change with it.

NumPy's legacy generator (MT19937, with masked rejection sampling) is written out here, because seeding a RandomState
for each silo and repeat would cost more than fitting the models.
"""

import math

import numpy as np

from fedbench.utils.jit import kernel

_WORDS = 624


def sides(strata: np.ndarray, size: int, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `size` positions for each seed in `numbers`, and the rest. `strata` is (1 or repeats, rows).

    With more than two strata, rows are laid out by stratum, and taken at even steps from a random start.
    """
    rows = strata.shape[1]
    if strata.max() <= 1:
        train, test = np.empty((len(numbers), size), np.int32), np.empty((len(numbers), rows - size), np.int32)
        _stratify(strata, numbers, train, test, np.empty((2, rows), np.int32), np.empty((3, rows + _WORDS), np.uint32))
        return train, test
    both = np.empty((len(numbers), rows), np.int32)
    for r, number in enumerate(numbers):
        random = np.random.RandomState(number)
        order, taken = random.permutation(rows), np.zeros(rows, bool)
        by_stratum = np.argsort(strata[r % len(strata), order], kind="stable")
        taken[by_stratum[(np.arange(size) * rows + random.randint(rows)) // size]] = True
        both[r] = np.concatenate([order[taken], order[~taken]])
    return np.ascontiguousarray(both[:, :size]), np.ascontiguousarray(both[:, size:])


@kernel
def _seed(state: np.ndarray, number: int) -> None:
    for i in range(_WORDS):
        state[i] = number
        number = (1812433253 * (number ^ (number >> 30)) + i + 1) & 0xFFFFFFFF


@kernel
def _twisted(current: np.uint32, following: np.uint32, far: np.uint32) -> np.uint32:
    joined = np.uint32((current & 0x80000000) | (following & 0x7FFFFFFF))
    return np.uint32(far ^ (joined >> 1) ^ (0x9908B0DF if joined & 1 else 0))


@kernel
def _refill(state: np.ndarray, words: np.ndarray) -> None:
    for i in range(227):
        state[i] = _twisted(state[i], state[i + 1], state[i + 397])
    for i in range(227, _WORDS - 1):
        state[i] = _twisted(state[i], state[i + 1], state[i - 227])
    state[_WORDS - 1] = _twisted(state[_WORDS - 1], state[0], state[396])
    for i in range(_WORDS):
        word = np.uint32(state[i] ^ (state[i] >> 11))
        word = np.uint32(word ^ ((word << 7) & 0x9D2C5680))
        word = np.uint32(word ^ ((word << 15) & 0xEFC60000))
        words[i] = word ^ (word >> 18)


@kernel
def _shuffle(items: np.ndarray, state: np.ndarray, words: np.ndarray, used: int, partners: np.ndarray) -> int:
    """RandomState.shuffle. `used` counts the spent `words`, and its new value is returned."""
    i, mask = len(items) - 1, 1
    while mask < i:
        mask = 2 * mask + 1
    # Partners are drawn first and without a branch, because a rejection cannot be predicted.
    while i > 0:
        if used == _WORDS:
            _refill(state, words)
            used = 0
        lowest = mask >> 1
        while i > lowest and used < _WORDS:
            partner = words[np.uintp(used)] & mask
            partners[np.uintp(i)] = partner
            used += 1
            i -= partner <= i
        if i == lowest:
            mask = lowest
    for i in range(len(items) - 1, 0, -1):
        here, there = np.uintp(i), np.uintp(partners[np.uintp(i)])
        items[here], items[there] = items[there], items[here]
    return used


@kernel
def _share_out(
    negatives: int, positives: int, draws: int, state: np.ndarray, words: np.ndarray, used: int, partners: np.ndarray
) -> tuple[int, int]:
    """How many of `draws` are negatives, by largest remainder with ties drawn at random, and the new `used`."""
    if draws == 0:
        return 0, used
    exact_0, exact_1 = negatives / (negatives + positives) * draws, positives / (negatives + positives) * draws
    floor_0, floor_1 = math.floor(exact_0), math.floor(exact_1)
    short = draws - floor_0 - floor_1
    negatives_first = exact_0 - floor_0 > exact_1 - floor_1
    if short > 0 and exact_0 - floor_0 == exact_1 - floor_1:
        order = np.empty(2, np.int32)
        order[0], order[1] = 0, 1
        used = _shuffle(order, state, words, used, partners)
        negatives_first = order[0] == 0
    return floor_0 + (short == 2 or (short == 1 and negatives_first)), used


@kernel
def _stratify(
    labels: np.ndarray, numbers: np.ndarray, train: np.ndarray, test: np.ndarray, orders: np.ndarray, work: np.ndarray
) -> None:
    """Fill `train` and `test` with each number's row positions. `labels` is (1 or repeats, rows)."""
    rows, size, negatives = labels.shape[1], train.shape[1], 0
    by_class, shuffled, state, words, partners = orders[0], orders[1], work[0], work[1, :_WORDS], work[2]
    for r in range(len(numbers)):
        if r < len(labels):
            negatives = rows
            for i in range(rows):
                negatives -= labels[r, i]
            next_0, next_1 = 0, negatives
            for i in range(rows):
                positive = int(labels[r, i])
                by_class[np.uintp(next_1 if positive else next_0)] = i
                next_0, next_1 = next_0 + 1 - positive, next_1 + positive
        _seed(state, numbers[r])
        train_0, used = _share_out(negatives, rows - negatives, size, state, words, len(words), partners)
        test_0, train_1 = negatives - train_0, size - train_0
        # The test rows are all that is left, but sharing them out can still spend a draw.
        _, used = _share_out(test_0, rows - size - test_0, rows - size, state, words, used, partners)
        _copy(by_class, shuffled)
        used = _shuffle(shuffled[:negatives], state, words, used, partners)
        used = _shuffle(shuffled[negatives:], state, words, used, partners)
        _copy(shuffled[:train_0], train[r])
        _copy(shuffled[train_0:negatives], test[r])
        _copy(shuffled[negatives : negatives + train_1], train[r, train_0:])
        _copy(shuffled[negatives + train_1 :], test[r, test_0:])
        used = _shuffle(train[r], state, words, used, partners)
        _shuffle(test[r], state, words, used, partners)


@kernel
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """Several times quicker than numba's slice assignment."""
    for i in range(len(source)):
        target[i] = source[i]
