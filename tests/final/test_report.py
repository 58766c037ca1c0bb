"""What a study's report and its tables say. The data is generated."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit

import fedbench
from fedbench import benchmarks
from fedbench.metrics import sample_size
from fedbench.metrics.meta_analysis import random_effects
from fedbench.report import study_words
from tests.final.reports import equation_of, without_plots, words_of
from tests.outcomes.support import FEATURES, benchmark_of


def trial(size=300):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"site": np.resize(["north", "south", "east"], size), "age": random.normal(60, 9, size).round()}
    )
    table["stage"] = random.choice(["early", "late", "middle", "middle"], size)
    risk = expit((table["age"] - 60) / 9 + (table["stage"] == "late") - (table["site"] == "east"))
    return table.assign(died=(random.random(size) < risk).astype(float))


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Trains on a table, and returns the report's words and a reader of its tables."""
    monkeypatch.setenv("FEDBENCH_BENCHMARKS", str(tmp_path / "own"))
    without_plots(monkeypatch)

    def run(table, method=None, *, label="died", train=None, **options):
        if isinstance(table, pd.DataFrame):
            table.to_csv(tmp_path / "all.csv", index=False)
            fedbench.new_benchmark("trial", tmp_path / "all.csv", site="site", label=label, **options)
            table = "trial"
        fedbench.train(table, method, out=tmp_path / "out", **(train or {}))
        return words_of(tmp_path / "out"), lambda name: pd.read_csv(tmp_path / "out" / f"{name}.csv")

    return run


def test_the_report_has_what_a_paper_needs(tmp_path):
    fedbench.train(benchmark := benchmark_of("binary"), out=tmp_path / "out")
    words, sites = words_of(tmp_path / "out"), pd.read_csv(tmp_path / "out/sites.csv").set_index(["site", "column"])
    for part in ("odds ratio", "τ²", "new site", "Riley", "missing values", "between sites", "sha256", "synthetic"):
        assert part in words
    assert (tmp_path / "out/report.html").read_text().count("<img") == 5
    own = benchmark.dataset["site1"]["age"]
    assert list(sites.loc[("site1", "age"), ["patients", "mean", "sd"]]) == pytest.approx([90, own.mean(), own.std()])


@pytest.mark.parametrize(
    ("figures", "text"),
    [
        ((0.7, 0.608, 0.779), "0.700 [0.608, 0.779]"),
        ((1.0, 0.701, 1.3), "1.00 [0.70, 1.30]"),
        ((-1e-5, -0.17, 0.177), "0.000 [-0.170, 0.177]"),
        ((2.5e-9, np.nan, np.nan), "2.5e-09"),
        ((137.94, 4.0), "137.9 (4.0)"),
        ((7.4, 0.052), "7.400 (0.052)"),
        ((66.14, 8.4), "66.1 (8.4)"),
        ((0.0, 0.0), "0.00 (0.00)"),
    ],
)
def test_the_figures_of_a_cell_have_equal_decimals(figures, text):
    write = study_words.interval if len(figures) == 3 else lambda pair: study_words.mean_and_deviation(*pair)
    assert write(np.array(figures)) == text


def test_the_prostate_model_has_units_and_an_equation_that_can_be_computed(report, tmp_path):
    words, read = report("prostate-synthetic", train={"free_riders": 0})
    assert "The units are: age (years), psa (ng/ml), volume (ml)." in words
    ratios = read("coefficients").set_index("term")["odds_ratio"]
    assert list(ratios.dropna().index) == ["age", "volume", "pirads_3", "pirads_4", "pirads_5"]
    patients = next(iter(benchmarks.get("prostate-synthetic").dataset.values()))[:50].drop(columns="label")
    terms = {f"pirads_{score}": patients["pirads"] == score for score in (3, 4, 5)}
    for name, sum_ in re.findall(r"(psa_spline_\d) = (.*?c\(18.47\))", words):
        terms[name] = eval(sum_, {"c": lambda knot: (patients["psa"] - knot).clip(lower=0) ** 3})
    patients.to_csv(tmp_path / "new.csv", index=False)
    risks = fedbench.predict(tmp_path / "out", tmp_path / "new.csv", tmp_path / "risks.csv")["prediction"]
    assert expit(equation_of(tmp_path / "out", patients.assign(**terms))[0]) == pytest.approx(risks, abs=1e-3)


def test_a_built_in_survival_time_has_its_unit():
    assert study_words.predicted(benchmarks.get("metabric")) == "the hazard of death over time (months)"


def test_it_names_the_outcome_the_references_and_the_rows_left_out(report):
    table = trial()
    table.loc[:6, "died"] = np.nan
    table.loc[10:21, "age"] = np.nan
    words, read = report(table, train={"incomplete": "drop"})
    assert "It predicts died from 2 columns" in words
    assert "label" not in words and set(read("sites")["column"]) == {"age", "stage", "died"}
    assert "reference: stage = middle" in words
    assert "fitted to 281 patients, and left out 19 rows" in words
    assert re.search(r"reason rows \D*(died|outcome)\D* 7 they have a gap 12", words)
    fit = smf.logit("died ~ 0 + site + age + C(stage, Treatment('middle'))", table.dropna()).fit(disp=0)
    intercepts = read("site_coefficients").query("term == 'intercept'").set_index("site")["estimate"]
    assert intercepts.to_dict() == pytest.approx({site: fit.params[f"site[{site}]"] for site in intercepts.index}, 1e-4)


@pytest.mark.parametrize("method", [None, "shrinkage"])
def test_each_sites_classes_stand_against_the_first(method, report):
    benchmark = benchmark_of("classes", (300, 200))
    own = report(benchmark, method, train={"free_riders": 0})[1]("site_coefficients").query("site == 'site1'")
    frame = benchmark.dataset["site1"]
    logits = sm.add_constant(frame[FEATURES]).to_numpy() @ own["estimate"].to_numpy().reshape(2, -1).T
    risks = np.exp(logits) / (1 + np.exp(logits).sum(1, keepdims=True))
    assert risks.mean(0) == pytest.approx(frame["label"].value_counts(normalize=True, sort=False)[1:], abs=0.01)


@pytest.mark.parametrize(
    ("method", "said", "unsaid"),
    [
        (None, "Each site has an intercept of its own", "pull"),
        ("shared-slopes", "A penalty with pull = 1 draws it", "one intercept for all"),
        ("glore", "one intercept for all sites", "an intercept of its own"),
    ],
)
def test_it_states_the_model_that_was_fitted(method, said, unsaid, report):
    words = report(trial(), method, train={"free_riders": 0})[0]
    assert said in words and unsaid not in words


def test_it_counts_patients_apart_from_rows(report):
    random = np.random.default_rng(0)
    table = trial(90).assign(pid=[f"p{number}" for number in range(90)], level=random.normal(size=90))
    table = table.loc[table.index.repeat(6)].drop(columns="died")
    table = table.assign(score=table.pop("level") + table["age"] / 9 + random.normal(size=540))
    words, read = report(table, label="score", outcome="number", patient="pid")
    assert "540 rows of 90 patients" in words and "540 patients" not in words
    assert set(read("sample_size")["patients"]) == {90}
    assert set(map(tuple, read("sites")[["patients", "rows"]].to_numpy())) == {(30, 180)}


@pytest.mark.parametrize("method", [None, "glore"])
def test_a_term_that_separates_the_outcomes_has_no_figure(method, report):
    table = trial()
    table.loc[table["stage"] == "early", "died"] = 0
    words, read = report(table, method, keep=["stage"], train={"free_riders": 0})
    found = read("coefficients").set_index("term")
    assert found.loc["stage = early"].isna().all() and found.loc["stage = late"].notna().all()
    assert "stage = early no estimate stage = late" in words


def test_a_fit_that_has_not_converged_has_no_interval_or_p_value(report):
    words, read = report(trial(), "fedavg", train={"settings": {"rounds": 1, "rate": 0.05, "trials": 1}})
    found = read("coefficients")
    assert found["estimate"].notna().all() and found.filter(regex="^se$|low|high|^p$").isna().all(axis=None)
    assert "has not converged" in words and "term coefficient odds ratio intercept" in words and "Wald" not in words


@pytest.mark.parametrize("method", [None, "glore"])
def test_a_lone_patients_value_is_in_no_file_and_follows_from_none(method, report, tmp_path):
    table = trial().assign(crp=np.random.default_rng(1).normal(20, 3, 300))
    table.loc[table["site"] == "east", "crp"] = np.nan
    table.loc[2, "crp"] = 23.4567
    table.loc[[3, 4, 7, 10, 13], "stage"] = "last"
    words, read = report(table, method, train={"free_riders": 0})
    sites = read("sites").fillna({"level": ""}).set_index(["column", "site", "level"]).sort_index()
    assert sites.loc[("crp", "east", ""), ["missing", "mean", "sd"]].isna().all()
    north = sites.loc[("stage", "north"), "mean"]
    assert np.isnan(north["last"]) and north.isna().sum() == 2
    assert "withheld" in words
    assert not any("23.45" in path.read_text() for path in (tmp_path / "out").glob("*.*"))
    saved = json.loads((tmp_path / "out/model.json").read_text())
    whole = saved["profiles"][[column["name"] for column in saved["columns"]].index("crp")]
    others = 100 * sites.loc["crp", "mean"].sum()
    assert abs(whole["known"] * whole["means"][0] - others - 23.4567) > 0.1
    assert abs(201 * whole["means"][0] - others - 23.4567) > 0.1


def test_an_exact_fit_gets_a_report(report):
    table = trial().drop(columns="died").assign(age=np.random.default_rng(1).normal(60, 9, 300).round(3))
    words, read = report(table.assign(dose=1 + 2 * table["age"]), label="dose", outcome="number", keep=["age"])
    assert read("coefficients").set_index("term")["estimate"]["age"] == pytest.approx(2)
    assert "exact function" in words and read("sample_size")["r2"].tolist() == pytest.approx([1] * 3)
    assert sample_size.for_number(5, 1.0)[sample_size.LITTLE_SHRINKAGE] == 7
    assert random_effects(np.full(3, 0.1 + 0.2), np.array([1e-18, 3e-18, 7e-18])).tau2 == 0
