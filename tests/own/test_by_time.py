"""`new-benchmark --split-at`. All rows here are generated."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedbench
from fedbench import FedbenchError, benchmarks
from fedbench.benchmarks.own import reading_of
from fedbench.data.base import RowIndex
from fedbench.designs.by_time import ByTime
from fedbench.importing.tables.one_site import read_site
from tests.runtimes.conftest import ticking_clock  # noqa: F401
from tests.runtimes.handover import check_against_in_process
from tests.runtimes.support import method_of

ONCE = np.arange(1)


@pytest.fixture
def dated(cohort):
    days = pd.Timestamp("2018-01-01") + pd.to_timedelta(np.random.default_rng(1).integers(0, 1095, len(cohort)), "D")
    return cohort.assign(admitted=days)


@pytest.mark.parametrize(
    ("form", "value"),
    [("%Y-%m-%d", "2020-01-01"), ("%d/%m/%Y", "2020-01-01"), ("%m.%Y", "2020-01"), ("%Y%m", "2020-01"), ("%Y", "2020")],
)
def test_rows_from_the_value_on_are_tested_here_and_at_a_site(dated, make, form, value):
    table = dated.assign(admitted=dated.admitted.dt.strftime(form).mask(dated.index == 0))
    assert list(make(table, "binary", split_at=f"admitted={value}", columns=["age", "admitted"])) == ["age", "label"]
    mine, late = benchmarks.get("mine"), dated.admitted[1:80].dt.year.to_numpy() >= 2020
    train, test = mine.split("a", 0, ONCE)
    assert (train[0].tolist(), test[0].tolist()) == (np.flatnonzero(~late).tolist(), np.flatnonzero(late).tolist())
    assert mine.dataset.left_out == {"a": {"no stroke or no admitted": 1}}
    at_site = read_site(Path("all.csv"), mine.dataset.all_columns, mine.outcome, reading_of(mine), silo="a")
    np.testing.assert_array_equal(at_site.times, mine.dataset.times["a"])


@pytest.mark.slow
def test_scores_equal_sklearns_where_sites_have_one_side_only(dated, make):
    late = dated.admitted.dt.year >= 2020
    table = pd.concat([dated, dated[late][:40].assign(site="new", age=dated.age + 1)], ignore_index=True)
    table = table[(table.site != "c") | (table.admitted.dt.year < 2020)]
    make(table, "binary", split_at="admitted=2020-01-01")
    result = fedbench.run("mine", "glore")
    early, features = table[table.admitted.dt.year < 2020], ["age", "marker"]
    # The penalty is the number of columns times the logistic loss's curvature: 2 × 1/4.
    fit = make_pipeline(StandardScaler(), LogisticRegression(C=2, tol=1e-10)).fit(early[features], early.stroke)
    losses = result.scores.query("method == 'glore' and arm == 'federated' and metric == 'log_loss' and repeat == 0")
    tests = dict(list(table.drop(early.index).groupby("site")))
    expected = {site: log_loss(rows.stroke, fit.predict_proba(rows[features])) for site, rows in tests.items()}
    assert losses.set_index("silo").value.dropna().to_dict() == pytest.approx(expected, rel=1e-3)
    row = result.standings.set_index("method").loc["glore"]
    assert min(expected.values()) < row["mean"] < max(expected.values())
    assert row["mean_low"] < row["mean"] < row["mean_high"]


@given(st.integers(0, 10_000), st.sampled_from([2, 5, 400]), st.sampled_from([15, 60, 10_000]))
def test_neither_split_trains_on_later_rows_or_on_a_scored_patient(seed, moments, people):
    random, design = np.random.default_rng(seed), ByTime(cut=0.6 * moments)
    times, patients = random.integers(0, moments + 1, 80).astype(float), random.integers(0, people, 80)
    index = RowIndex(np.zeros(80, int), patients, times)
    (train,), (test,) = design.split("a", index, 0, ONCE)
    (fitted,), (held,) = design.tuning_split("a", index, 0, ONCE)
    assert train.tolist() == np.flatnonzero(times < design.cut).tolist()
    assert set(test) == {row for row in range(80) if patients[row] not in patients[train]}
    assert len(fitted) and len(held) and {*fitted, *held} <= set(train)
    assert not set(patients[fitted]) & set(patients[held])
    if pd.Series(times[train]).groupby(patients[train]).min().nunique() > 1:
        assert times[fitted].max() < times[held].min()


def test_a_site_with_a_few_early_patients_only_tests():
    index = RowIndex(np.zeros(10, int), times=np.arange(10.0))
    assert [side.size for side in ByTime(cut=3).split("a", index, 0, ONCE)] == [0, 7]


def test_survival_may_be_split_by_the_date_at_which_it_starts(dated, make):
    table = dated.assign(seen=dated.admitted + pd.to_timedelta((dated.months * 30).round(), "D"))
    make(table, "survival", time="seen", start="admitted", split_at="admitted=2020-01-01")
    assert benchmarks.get("mine").split("b", 0, ONCE).test.size == (dated.admitted[80:160].dt.year >= 2020).sum()


@pytest.mark.parametrize(
    ("split_at", "message"),
    [
        ("admitted", "takes COLUMN=VALUE"),
        ("admitted=01/02/2020", "as YYYY-MM-DD"),
        ("admitted=2020-13-01", "as YYYY-MM-DD"),
        ("admitted=2020", "holds dates. Give --split-at a date"),
        ("age=2020-01-01", "is not a whole date"),
        ("admited=2020-01-01", "Did you mean 'admitted'"),
        ("admitted=2030-01-01", "one must test"),
        ("admitted=2010-01-01", "Two sites must train"),
        ("stroke=1", "a column of their own"),
        ("year=2020", "--missing year=9999"),
    ],
)
def test_a_split_that_cannot_be_made(dated, make, split_at, message):
    with pytest.raises(FedbenchError, match=message):
        make(dated.assign(year=dated.admitted.dt.year.mask(dated.index == 5, 9999)), "binary", split_at=split_at)


@pytest.mark.usefixtures("ticking_clock")
def test_a_study_across_sites_gives_the_in_process_result(dated, make, tmp_path):
    late = dated.admitted.dt.year >= 2020
    table = pd.concat([dated[(dated.site != "c") | ~late], dated[late][:40].assign(site="new", age=dated.age + 1)])
    make(table, "binary", split_at="admitted=2020-01-01")
    benchmark = benchmarks.get("mine").with_budget(rounds=2, steps=2, trials=2)
    (tmp_path / "study").mkdir()
    check_against_in_process(tmp_path / "study", benchmark, method_of(benchmark, "fedavg"))
