import os
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import fedbench
from fedbench.datasets.fetch import cache_folder
from fedbench.datasets.prostate import cohorts, synthetic
from fedbench.datasets.prostate.release import read_pickle

PATIENTS_AND_POSITIVES = {
    "es": (1640, 751), "kr1": (406, 102), "kr2": (593, 226), "de1": (774, 335), "ch2": (530, 175), "ch1": (312, 83),
    "us2": (310, 148), "us1": (280, 127), "nl": (266, 69), "it": (218, 27), "de2": (162, 76), "gb": (133, 38),
    "fi": (75, 0), "tk": (55, 17),
}  # fmt: skip


def test_all_cohorts_load_alone_with_their_cards(mirror):
    dataset = fedbench.load("prostate")
    assert list(dataset) == list(PATIENTS_AND_POSITIVES)
    for silo, counts in PATIENTS_AND_POSITIVES.items():
        alone = dataset.select(silo)
        assert list(alone[silo]) == ["age", "psa", "volume", "pirads", "label"]
        assert (len(alone[silo]), alone[silo]["label"].sum()) == counts
        assert set(alone.card.silos[silo].facts) == {"study", "country", "years", "PI-RADS version", "source"}


def test_the_cards_quirks_are_true(mirror):
    dataset = fedbench.load("prostate")
    for silo, frame in dataset.items():
        stated = any(f"repeat another: {frame.duplicated().sum()}." in note for note in dataset.card.silos[silo].notes)
        assert stated == (frame.duplicated().any() and not silo.startswith("kr"))
    assert cohorts.load_hospitals()["kr"].duplicated().sum() == 1
    assert (set(dataset["tk"]["pirads"]), dataset["fi"]["pirads"].min()) == ({3}, 0)
    assert 2 not in set(dataset["us1"]["pirads"])


def test_the_later_release(mirror):
    patients = fedbench.load("prostate-19").summary()["patients"]
    assert (len(patients), patients.sum(), patients["es2"]) == (19, 5610, 16)


def test_a_damaged_cache_is_mended_from_any_directory(mirror, tmp_path, monkeypatch):
    expected = fedbench.load("prostate").digest()
    monkeypatch.chdir(tmp_path)
    (converted,) = (cache_folder() / "prostate").glob("*.parquet")
    for damage in (converted.unlink, lambda: converted.write_bytes(b"PAR1"), converted.with_name("data.pkl").unlink):
        damage()
        assert fedbench.load("prostate").digest() == expected


def test_a_pickle_that_holds_more_than_tables_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "data.pkl").write_bytes(pickle.dumps({"Spain": MakesFolder()}))
    with pytest.raises(fedbench.FedbenchError, match="mkdir"):
        read_pickle(tmp_path / "data.pkl")
    assert not (tmp_path / "made").exists()


def test_synthetic_labels_follow_the_stated_coefficients():
    dataset = fedbench.load("prostate-synthetic", scale=40)
    patients = pd.concat(dataset, names=["silo", None])
    hospitals = pd.get_dummies(patients.index.get_level_values("silo"))
    x = np.c_[synthetic.risk_terms(patients), hospitals].astype(float)
    fit = LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False).fit(x, patients["label"]).coef_[0]
    np.testing.assert_allclose(fit[:6], list(synthetic.TRUE_SLOPES.values()), rtol=0.05)
    np.testing.assert_allclose(fit[6:], [synthetic.TRUE_INTERCEPTS[silo] for silo in hospitals], atol=0.2)
    for silo, profile in synthetic.PROFILES.items():
        assert dataset.true_risk[silo].mean() == pytest.approx(profile.prevalence, abs=0.015)


def test_synthetic_data_is_seeded_and_needs_no_download(no_data):
    digests = [fedbench.load("prostate-synthetic", seed=seed).digest() for seed in (0, 0, 1)]
    assert digests[0] == digests[1] != digests[2]
