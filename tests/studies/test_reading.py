import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import f_oneway

import fedbench
from fedbench import benchmarks
from fedbench.benchmarks import suites
from fedbench.data.differences import omega_squared
from fedbench.datasets.fetch import Remote
from fedbench.datasets.studies.assembly import coded
from fedbench.datasets.studies.pickled_frame import read_pickled_frame
from fedbench.datasets.studies.sources import converted_once
from fedbench.utils import plugins
from fedbench.utils.files import sha256_of


def test_a_pickle_cannot_call_anything(tmp_path):
    class Writer:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    (tmp_path / "table.pkl").write_bytes(pickle.dumps(Writer()))
    with pytest.raises(fedbench.FedbenchError, match=r"asks for _?io\.open"):
        read_pickled_frame(tmp_path / "table.pkl")
    assert not (tmp_path / "written").exists()


def test_a_value_with_no_meaning_is_refused():
    with pytest.raises(fedbench.FedbenchError, match="sex has values with no known meaning: X"):
        coded("sex", pd.Series(["F", "X", None]), {"F": "female", "M": "male"})


def test_a_conversion_is_kept_until_it_is_damaged(no_data, tmp_path):
    (source := tmp_path / "slow.rda").write_text("slow")
    remote, table, calls = Remote("slow", "slow.rda", ("unused",), sha256_of(source)), pd.DataFrame({"a": [1.5]}), []
    remote.cached.parent.mkdir(parents=True)
    source.rename(remote.cached)
    for damage, expected in ((False, 1), (True, 1), (False, 2)):
        pd.testing.assert_frame_equal(converted_once(remote, lambda: calls.append(1) or table), table)
        assert len(calls) == expected
        if damage:
            next(remote.cached.parent.glob("*.parquet")).write_text("cut off")


@pytest.mark.parametrize("name", plugins.STUDIES)
def test_a_card_and_a_protocol_need_no_data(name, no_data):
    assert "seen" in fedbench.info(name)
    assert benchmarks.get(name).by_patients
    with pytest.raises(fedbench.DataUnavailable, match=r"Download https://raw\.githubusercontent\.com/"):
        fedbench.load(name)


@given(st.integers(0, 1000), st.integers(2, 6))
def test_omega_squared_follows_from_the_f_statistic(seed, count):
    random = np.random.default_rng(seed)
    sites = np.r_[np.arange(count), random.integers(count, size=60)]
    values = random.normal(size=len(sites)) + random.normal(size=count)[sites]
    excess = (count - 1) * (f_oneway(*(values[sites == site] for site in range(count))).statistic - 1)
    assert omega_squared(values[:, None], sites) == pytest.approx(max(excess / (excess + len(sites)), 0))


@pytest.mark.parametrize("suite", suites.SUITES.values(), ids=suites.SUITES)
def test_info_names_a_suites_benchmarks(suite):
    assert set(suite.boards) <= set(fedbench.info(suite.name).replace(",", "").split())
