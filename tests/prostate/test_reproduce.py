import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import fedbench
from fedbench import benchmarks
from fedbench.benchmarks.prostate import noh
from fedbench.engine.options import Options
from fedbench.reproductions.base import judge
from fedbench.reproductions.prostate import figure4, figure5
from tests.final.reports import words_of

KEYS = ["table", "row", "column"]


@pytest.mark.slow
def test_figure_4_matches_the_authors_results(reference, command, tmp_path):
    done = command("reproduce", "prostate", "--out", tmp_path)
    assert (done.returncode, "Reproduced: all 264" in done.stdout) == (0, True)
    cells = pd.read_csv(tmp_path / "comparison.csv").merge(pd.read_csv(reference / "prostate/figure4.csv"), on=KEYS)
    misses, exact = (cells["obtained"] - cells["auc"]).abs(), cells["table"].isin(["local", "lso"])
    assert (exact.sum(), len(cells)) == (242, 264)
    assert misses[exact].max() < 0.01
    assert misses[~exact].max() < 0.06
    assert (cells["published"] - cells["auc"]).abs().max() < 0.0501


@pytest.mark.slow
def test_figure_5_matches_the_authors_results(reference, tmp_path):
    result = fedbench.reproduce("prostate", tmp_path, figure=5)
    authors = pd.read_csv(reference / "prostate/figure5.csv").set_axis(["table", "column", "row", "auc"], axis=1)
    cells = result.comparison.merge(authors, on=KEYS)
    assert (len(cells), result.matches) == (len(authors), True)
    assert (cells["obtained"] - cells["auc"])[cells["row"] >= 30].abs().max() < 0.3
    curves = result.comparison.pivot(index=["column", "row"], columns="table", values="obtained")
    gaps = figure5.differences(curves.rename_axis(["silo", "size"])).loc[250]
    assert (gaps["federated − free-riding"], gaps[figure5.UNPAIRED]) == pytest.approx((0.23, 1.42), abs=0.01)
    assert result.summary.iloc[0, 1] == "190"


def paper_design(frame):
    t = (3.80, 6.60, 9.40, 18.47)
    c = [np.maximum(frame["psa"] - knot, 0) ** 3 for knot in t]
    splines = [c[i] - c[2] * (t[3] - t[i]) / (t[3] - t[2]) + c[3] * (t[2] - t[i]) / (t[3] - t[2]) for i in (0, 1)]
    return np.column_stack([frame[["age", "psa", "volume"]], *splines, *(frame["pirads"] == k for k in (3, 4, 5))])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*ill-conditioned")
@pytest.mark.parametrize("name", ["prostate-synthetic", "prostate"])
def test_another_seed_agrees_with_sklearn(name, request, tmp_path):
    if name == "prostate":
        request.getfixturevalue("mirror")
    data = {
        silo: (paper_design(frame), frame["label"].to_numpy()) for silo, frame in benchmarks.get(name).dataset.items()
    }
    expected = []
    for number in np.random.RandomState(7).randint(0, 10_000_000, 2):
        parts = {
            s: train_test_split(x, y, test_size=0.2, stratify=y, random_state=number) for s, (x, y) in data.items()
        }
        parts["all"] = [np.concatenate(part) for part in zip(*parts.values(), strict=True)]
        fits = {
            s: LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(p[0], p[2]).coef_[0]
            for s, p in parts.items()
        }
        weighted = {silo: len(parts[silo][0]) * fits[silo] for silo in data}
        models = {("centralized", "all"): fits["all"], ("federated", "all"): sum(weighted.values())}
        models |= {("local", silo): fits[silo] for silo in data}
        models |= {("lso", silo): sum(weighted.values()) - weighted[silo] for silo in data}
        for (table, row), weights in models.items():
            for column in data:
                x, y = data[column] if (table, row) == ("lso", column) else parts[column][1::2]
                expected.append((table, row, column, 100 * roc_auc_score(y, (x * weights).sum(1))))
    result = fedbench.reproduce(name, tmp_path, repeats=2, seed=7)
    means = pd.DataFrame(expected, columns=[*KEYS, "auc"]).groupby(KEYS)["auc"].mean()
    found = result.comparison.set_index(KEYS)["obtained"].sort_index()
    pd.testing.assert_series_equal(found, means, check_names=False, rtol=0, atol=1e-6)
    assert (result.matches, "No verdict" in result.verdict) == (None, True)


def test_the_paired_gap_is_the_one_that_run_reports():
    options = Options(range(5), 1234)
    gaps = figure4.compute(benchmarks.get("prostate-synthetic"), options).paired_gaps
    standings = fedbench.run("prostate-synthetic", "one-shot", repeats=5, references=False).standings
    assert gaps.mean() == pytest.approx(100 * standings["lso_gap"][0])


def test_a_shortened_run_says_so(mirror, command, tmp_path):
    done = command("reproduce", "prostate", "--repeats", 3, "--out", tmp_path)
    assert done.returncode == 0
    assert "Shortened run: 3 of the published 10,000" in done.stdout
    words = words_of(tmp_path)
    assert "Shortened run" in words and "none is held to a tolerance" in words and "tolerance is" not in words


def test_a_full_run_that_misses_exits_with_1(mirror, command, tmp_path, monkeypatch):
    monkeypatch.setattr(figure4, "REPEATS", 3)
    done = command("reproduce", "prostate", "--out", tmp_path)
    assert (done.returncode, "Not reproduced" in done.stdout) == (1, True)
    comparison = pd.read_csv(tmp_path / "comparison.csv")
    missed = ((comparison["obtained"] - comparison["published"]).abs() > figure4.TOLERANCE).sum()
    assert len(re.findall(r"\d no ", words_of(tmp_path))) == missed > 100


def test_an_undefined_figure_is_a_miss():
    comparison = pd.DataFrame([("t", "r", "c", 80.0, np.nan)], columns=[*KEYS, "published", "obtained"])
    assert judge(comparison, 1)[0] is False


@pytest.mark.slow
@pytest.mark.parametrize("figure", [4, 5])
def test_synthetic_output_is_labelled(figure, no_data, command, tmp_path):
    done = command("reproduce", "prostate-synthetic", "--figure", figure, "--repeats", 3, "--out", tmp_path / "out")
    comparison = pd.read_csv(tmp_path / "out" / "comparison.csv")
    assert "synthetic" in done.stdout
    assert "synthetic data" in (tmp_path / "out" / "report.html").read_text()
    assert (set(comparison["data"]), comparison["published"].count()) == ({"synthetic"}, 0)


def test_overtaking_tells_a_first_lead_from_a_lasting_one():
    assert figure5.overtaking(pd.Series([-1, 1, -1, 1, 2], [10, 30, 50, 70, 90])) == ("30", "70")
    assert figure5.overtaking(pd.Series([-1, -1], [10, 30])) == ("not by 30", "not by 30")


def test_noh_edges_are_inclusive():
    patients = {"a": pd.DataFrame({"age": 60, "psa": [6, 6.1, 24, 25], "volume": 100, "pirads": [1, 2, 3, 5]})}
    expected = -9.5189 + 0.0511 * 60 + 1.1834 * np.array([0, 0, 2, 4]) + 0.4847 * np.array([1, 2, 5, 6])
    assert expit(noh(patients, "a")) == pytest.approx(expit(expected))
