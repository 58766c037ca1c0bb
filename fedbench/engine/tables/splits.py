"""Stratified splits that equal scikit-learn 1.9's `train_test_split`, row for row, and will not change with it.

NumPy's legacy generator (MT19937, with masked rejection sampling) is written out here, because seeding a RandomState
for each silo and repeat would cost more than fitting the models.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fedbench.engine.tables import patient_splits
from fedbench.errors import FedbenchError
from fedbench.jit import kernel

MIN_PATIENTS = 5
_WORDS = 624


class Split(NamedTuple):
    """Row positions, as (repeats, rows) int32 arrays."""

    train: np.ndarray
    test: np.ndarray


class Splits(Protocol):
    def draw(
        self, silo: str, labels: np.ndarray, seed: int, repeats: np.ndarray, patients: np.ndarray | None = None
    ) -> Split:
        """One silo's split in each of the numbered repeats, by the strata in `labels`.

        Rows with the same value in `patients` stay together.
        """

    def train_size(self, patients: int) -> int: ...


@dataclass(frozen=True)
class RepeatedSplits:
    """A new stratified split in each repeat. All silos are split with that repeat's number."""

    test_share: float

    def draw(
        self, silo: str, labels: np.ndarray, seed: int, repeats: np.ndarray, patients: np.ndarray | None = None
    ) -> Split:
        if len(labels) < MIN_PATIENTS:
            raise FedbenchError(f"Silo {silo!r} has {len(labels)} patients. A split needs at least {MIN_PATIENTS}.")
        numbers = split_numbers(seed, repeats)
        if patients is None or not patient_splits.has_repeats(patients):
            return Split(*_stratified(labels[None], self.train_size(len(labels)), numbers))
        tested = patient_splits.in_test(silo, patients, labels, self.test_share, numbers)
        return Split(*(side.nonzero()[1].astype(np.int32).reshape(len(numbers), -1) for side in (~tested, tested)))

    def train_size(self, patients: int) -> int:
        return patients - math.ceil(self.test_share * patients)


@dataclass(frozen=True)
class UnstratifiedSplits(RepeatedSplits):
    """Stratifying tells a model the test rows' event rate, which makes intervals of a proper score too narrow."""

    def draw(
        self, silo: str, labels: np.ndarray, seed: int, repeats: np.ndarray, patients: np.ndarray | None = None
    ) -> Split:
        return super().draw(silo, np.zeros_like(labels), seed, repeats, patients)


@dataclass(frozen=True)
class AllRows:
    """A final model trains on every row."""

    def draw(
        self, silo: str, labels: np.ndarray, seed: int, repeats: np.ndarray, patients: np.ndarray | None = None
    ) -> Split:
        everyone = np.tile(np.arange(len(labels), dtype=np.int32), (len(repeats), 1))
        return Split(everyone, everyone[:, :0])

    def train_size(self, patients: int) -> int:
        return patients


def split_numbers(seed: int, repeats: np.ndarray) -> np.ndarray:
    """Repeat r has the r-th draw of `RandomState(seed).randint(0, 10_000_000)`."""
    return _first_numbers(seed, 1 << int(repeats.max()).bit_length())[repeats]


@functools.lru_cache(maxsize=8)
def _first_numbers(seed: int, count: int) -> np.ndarray:
    return np.random.RandomState(seed).randint(0, 10_000_000, size=count)


def subdivide(rows: np.ndarray, labels: np.ndarray, size: int, numbers: np.ndarray) -> Split:
    """A second stratified split, of `rows` in their order, into `size` rows and the rest."""
    if not 0 < size <= rows.shape[1]:
        raise FedbenchError(f"Cannot take {size} of {rows.shape[1]} training rows.")
    return Split(*(np.take_along_axis(rows, part, 1) for part in _stratified(labels.take(rows), size, numbers)))


def _stratified(strata: np.ndarray, size: int, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With more than two strata, rows are laid out by stratum, and taken at even steps from a random start."""
    if strata.max() <= 1:
        return _stratify(strata, size, numbers)
    rows = strata.shape[1]
    sides = np.empty((len(numbers), rows), np.int32)
    for r, number in enumerate(numbers):
        random = np.random.RandomState(number)
        order, taken = random.permutation(rows), np.zeros(rows, bool)
        by_stratum = np.argsort(strata[r % len(strata), order], kind="stable")
        taken[by_stratum[(np.arange(size) * rows + random.randint(rows)) // size]] = True
        sides[r] = np.concatenate([order[taken], order[~taken]])
    return np.ascontiguousarray(sides[:, :size]), np.ascontiguousarray(sides[:, size:])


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
        order = np.arange(2, dtype=np.int32)
        used = _shuffle(order, state, words, used, partners)
        negatives_first = order[0] == 0
    return floor_0 + (short == 2 or (short == 1 and negatives_first)), used


@kernel
def _stratify(labels: np.ndarray, size: int, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`labels` is (1 or repeats, rows). Returns `size` row positions for each number, and the rest."""
    rows = labels.shape[1]
    train, test = np.empty((len(numbers), size), np.int32), np.empty((len(numbers), rows - size), np.int32)
    state, words, partners = np.empty(_WORDS, np.uint32), np.empty(_WORDS, np.uint32), np.empty(rows + 2, np.uint32)
    by_class, shuffled, negatives = np.empty(rows, np.int32), np.empty(rows, np.int32), 0
    for r in range(len(numbers)):
        if r < len(labels):
            negatives = rows - int(labels[r].sum())
            next_0, next_1 = 0, negatives
            for i in range(rows):
                positive = int(labels[r, i])
                by_class[np.uintp(next_1 if positive else next_0)] = i
                next_0, next_1 = next_0 + 1 - positive, next_1 + positive
        _seed(state, numbers[r])
        train_0, used = _share_out(negatives, rows - negatives, size, state, words, _WORDS, partners)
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
    return train, test


@kernel
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """Several times quicker than numba's slice assignment."""
    for i in range(len(source)):
        target[i] = source[i]
