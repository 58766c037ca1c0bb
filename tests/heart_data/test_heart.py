import numpy as np
import pandas as pd
import pytest

from fedbench import datasets
from fedbench.columns import as_numbers
from fedbench.datasets.heart import source
from fedbench.datasets.heart.complete import flamby_split
from fedbench.utils.errors import DataUnavailable


def test_heart_has_flambys_split(mirror):
    heart = datasets.load("heart")
    split = {silo: flamby_split(silo, frame.label.to_numpy()) for silo, frame in heart.items()}
    assert [(len(train), len(test)) for train, test in split.values()] == [(199, 104), (172, 89), (30, 16), (85, 45)]
    correct = []
    for silo, (train, test) in split.items():
        assert sorted([*train, *test]) == list(range(len(heart[silo])))
        assert (np.diff(train) > 0).all() and (np.diff(test) > 0).all()
        labels = heart[silo].label
        correct.append((labels[test] == labels[train].mode()[0]).mean())
    assert heart["switzerland"].label[split["switzerland"][0]].all()
    assert np.mean(correct) == pytest.approx(0.721, abs=0.0005)


def test_heart_equals_a_plain_reading_of_the_files(mirror):
    heart = datasets.load("heart")
    for silo, remote in source.FILES.items():
        raw = (
            pd.read_csv(mirror / "heart" / remote.name, header=None, na_values="?").drop(columns=[10, 11, 12]).dropna()
        )
        raw[2] -= 1  # Chest pain counts from 1, and levels from 0.
        np.testing.assert_array_equal(as_numbers(heart[silo], heart.columns[silo]), raw.iloc[:, :10])
        np.testing.assert_array_equal(heart[silo].label, raw[13] > 0)


def test_heart_mixed_keeps_what_each_hospital_recorded(mirror):
    mixed = datasets.load("heart-mixed")
    assert mixed.summary().patients.tolist() == [303, 294, 123, 200]
    assert {silo: set(mixed["cleveland"]) - set(frame) for silo, frame in mixed.items()} == {
        "cleveland": set(),
        "hungary": {"slope", "ca", "thal"},
        "switzerland": {"chol", "fbs", "ca"},
        "long-beach": {"slope", "ca", "thal"},
    }
    assert len(mixed.common_columns) == 8
    assert mixed["long-beach"][["chol", "trestbps"]].min().min() > 0
    for silo, frame in mixed.items():
        assert all(column.may_be_unknown or frame[column.name].notna().all() for column in mixed.columns[silo])


def test_without_the_files_the_message_says_where_they_go(no_data):
    with pytest.raises(DataUnavailable, match=r"processed\.cleveland\.data"):
        datasets.load("heart")
