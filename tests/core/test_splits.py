import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

import fedbench
from fedbench import benchmarks
from fedbench.data.base import RowIndex
from fedbench.designs.base import split_numbers, subdivide
from fedbench.designs.repeated import RepeatedSplits


def assert_same_as_sklearn(labels, seed, repeats):
    split = RepeatedSplits(0.2, stratify=True).split("a", RowIndex(labels), seed, repeats)
    for train, test, number in zip(*split, split_numbers(seed, repeats), strict=True):
        expected = train_test_split(np.arange(len(labels)), test_size=0.2, stratify=labels, random_state=number)
        assert [train.tolist(), test.tolist()] == [part.tolist() for part in expected]


def test_numbers_are_successive_draws():
    random = np.random.RandomState(1234)
    draws = [random.randint(0, 10_000_000) for _ in range(50)]
    assert split_numbers(1234, np.array([0, 7, 49])).tolist() == [draws[0], draws[7], draws[49]]


@settings(max_examples=150)
@given(st.integers(0, 700), st.integers(0, 700), st.booleans(), st.integers(0, 2**32 - 1))
def test_equals_sklearn_row_for_row(negatives, positives, balanced, seed):
    # Balanced classes tie for the last place, which spends a random draw.
    positives = negatives if balanced else positives
    assume(negatives + positives >= 6 and 1 not in (negatives, positives))
    labels = np.random.default_rng(seed).permutation([0] * negatives + [1] * positives).astype(np.uint8)
    assert_same_as_sklearn(labels, seed, np.arange(3))


@pytest.mark.parametrize("name", ["prostate", "prostate-19"])
def test_equals_sklearn_on_every_real_silo(mirror, name):
    for frame in [*fedbench.load(name).values(), benchmarks.get(name).dataset.get("kr")]:
        if frame is not None:
            assert_same_as_sklearn(frame["label"].to_numpy(np.uint8), 1234, np.array([0, 1, 9999]))


@given(st.integers(10, 150), st.integers(0, 1000))
def test_subsample_is_a_second_split_of_the_training_rows(size, seed):
    labels = (np.random.default_rng(seed).random(200) < 0.5).astype(np.uint8)
    repeats = np.arange(3)
    train, numbers = (
        RepeatedSplits(0.2, stratify=True).split("a", RowIndex(labels), seed, repeats).train,
        split_numbers(seed, repeats),
    )
    for rows, taken, number in zip(train, subdivide(train, labels, size, numbers).train, numbers, strict=True):
        expected, _ = train_test_split(rows, train_size=size, stratify=labels[rows], random_state=number)
        assert taken.tolist() == expected.tolist()


def test_a_single_positive_is_split_where_sklearn_refuses():
    split = RepeatedSplits(0.2, stratify=True).split("a", RowIndex(np.array([1] + [0] * 9, np.uint8)), 0, np.arange(5))
    assert all(sorted([*train, *test]) == list(range(10)) for train, test in zip(*split, strict=True))


def test_too_few_patients_are_refused_by_name():
    with pytest.raises(fedbench.FedbenchError, match="'tiny' has 3 patients"):
        RepeatedSplits(0.2, stratify=True).split("tiny", RowIndex(np.array([0, 1, 0], np.uint8)), 0, np.arange(1))
