"""Survival in a final model, in one process and deployed, against other libraries. The data is generated."""

import json

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import proportional_hazard_test
from sksurv.linear_model.coxph import BreslowEstimator

import fedbench
from fedbench import FedbenchError
from fedbench.final import life_table
from fedbench.final.life_table import LifeTable, SiteTimes
from fedbench.outcomes import Survival
from fedbench.runtimes import link
from tests.final.deployed import conducted, deployed
from tests.final.reports import equation_of, read_tables, without_plots, words_of
from tests.final.tables import federation_of
from tests.runtimes.conftest import ticking_clock  # noqa: F401

COLUMNS, TIMES = ["age", "sodium", "treated"], [3, 12, 17.5, 30]


def followed(sizes=(260, 200, 140), seed=0):
    """Return patients with times in quarters of a month, so with ties. Treatment helps early, and not late."""
    random, size = np.random.default_rng(seed), sum(sizes)
    site = np.repeat(np.arange(len(sizes)), sizes)
    frame = pd.DataFrame({"site": [f"site{number}" for number in site], "age": random.normal(60, 10, size).round(1)})
    frame = frame.assign(sodium=random.normal(139, 3, size).round(1), treated=random.integers(2, size=size) * 1.0)
    ratios = np.exp((frame["age"] - 60) / 15 - (frame["sodium"] - 139) / 6 + 0.2 * site)
    event = 22 * (random.exponential(size=size) / ratios) ** np.where(frame["treated"], 0.6, 1.2)
    censoring = random.uniform(4, 60, size)
    return frame.assign(time=np.ceil(4 * np.minimum(event, censoring)) / 4, event=(event <= censoring) * 1)


def risks_of(model, frame, folder, **options):
    frame[COLUMNS].to_csv(folder / "new.csv", index=False)
    found = fedbench.predict(model, folder / "new.csv", folder / "risks.csv", at=TIMES, overwrite=True, **options)
    return found[["risk_3", "risk_12", "risk_17.5", "risk_30"]].to_numpy()


def breslow(outputs, frame):
    outputs = np.asarray(outputs - outputs.mean())
    curves = (
        BreslowEstimator()
        .fit(outputs, frame["event"].to_numpy() > 0, frame["time"].to_numpy())
        .get_survival_function(outputs)
    )
    return np.array([1 - curve(TIMES) for curve in curves])


def kaplan_meier(frame):
    return KaplanMeierFitter().fit(frame["time"], frame["event"])


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The patients, their model's folder with exact times, its tables, and lifelines' fit."""
    frame, folder = followed(), tmp_path_factory.mktemp("survival") / "model"
    fedbench.train(federation_of(frame, Survival()), out=folder, at=12, min_count=1)
    return frame, folder, read_tables(folder), CoxPHFitter().fit(frame, "time", "event", strata="site")


def test_risks_by_a_time_equal_those_of_lifelines_and_scikit_survival(study, tmp_path):
    frame, folder, _, cox = study
    own = frame[frame["site"] == "site1"]
    # At the patients' own times, since lifelines interpolates between them.
    curves = cox.predict_survival_function(own).reindex(TIMES, method="ffill")[own.index]
    np.testing.assert_allclose(risks_of(folder, own, tmp_path, site="site1"), 1 - curves.T, atol=1e-5)
    shared = risks_of(folder, frame, tmp_path)
    np.testing.assert_allclose(shared, breslow(frame[COLUMNS].to_numpy() @ cox.params_[COLUMNS], frame), atol=1e-5)
    score, survival = equation_of(folder, frame)
    np.testing.assert_allclose(1 - survival ** np.exp(score), shared[:, 1], atol=1e-4)


def test_no_risk_is_given_past_the_follow_up(study, tmp_path):
    study[0][COLUMNS].to_csv(tmp_path / "new.csv", index=False)
    for time in (365, -1, float("nan")):
        with pytest.raises(FedbenchError, match=f"followed up to the time {study[0]['time'].max():g}"):
            fedbench.predict(study[1], tmp_path / "new.csv", tmp_path / "risks.csv", at=[time])


def test_curves_and_follow_up_equal_those_of_lifelines(study):
    frame, _, tables, _ = study
    for site, own in (("all sites", frame), *frame.groupby("site")):
        curve, expected = tables["kaplan_meier"].query("site == @site").set_index("time"), kaplan_meier(own)
        bands = pd.concat([expected.survival_function_, expected.confidence_interval_], axis=1)
        np.testing.assert_allclose(curve[["survival", "low", "high"]], bands.loc[curve.index], atol=1e-9)
        assert curve["at_risk"].tolist() == expected.event_table.query("observed > 0")["at_risk"].tolist()
        found = tables["follow_up"].set_index("site").loc[site]
        assert found["median_survival"] == expected.median_survival_time_
        assert found["median_follow_up"] == kaplan_meier(own.assign(event=1 - own["event"])).median_survival_time_
        assert found[["risk", "total_time"]].tolist() == pytest.approx([1 - expected.predict(12), own["time"].sum()])


def test_the_test_of_proportional_hazards_equals_that_of_lifelines(study):
    frame, _, tables, cox = study
    found = tables["proportional_hazards"].set_index("term")
    expected = proportional_hazard_test(cox, frame, "km").summary
    np.testing.assert_allclose(found.loc[expected.index, "chi2"], expected["test_statistic"], rtol=1e-3)
    assert found["p"]["treated"] < 0.001 < found["p"]["age"] and found["change"]["treated"] > 0
    assert found["freedom"]["all terms"] == 3


def test_calibration_and_net_benefit_are_nearly_those_of_a_fit_without_the_site(study):
    frame, folder, tables, _ = study
    others, own = (frame[(frame["site"] == "site2") == side] for side in (False, True))
    slopes = CoxPHFitter().fit(others, "time", "event", strata="site").params_[COLUMNS]
    theirs, ours = ((one[COLUMNS] - others[COLUMNS].mean()).to_numpy() @ slopes for one in (others, own))
    baseline = BreslowEstimator().fit(theirs, others["event"] > 0, others["time"])
    risks = np.array([1 - curve(12) for curve in baseline.get_survival_function(ours)])
    found = tables["calibration_at"].set_index("site").loc["site2"]
    assert found["observed"] == pytest.approx(1 - kaplan_meier(own).predict(12))
    assert found["expected"] == pytest.approx(risks.mean(), abs=0.004)
    treated, curve = 1 - kaplan_meier(own[risks >= 0.3]).predict(12), tables["decision_curve"]
    benefit = curve.query("site == 'site2' and threshold == 0.3")["net_benefit"].item()
    assert benefit == pytest.approx((risks >= 0.3).mean() * (treated - (1 - treated) * 3 / 7), abs=0.008)
    for part in ("reverse Kaplan-Meier", "Calibration by time = 12", "Grambsch", "net benefit", "subgroups"):
        assert part in words_of(folder)


def test_a_methods_model_has_risks_too(tmp_path, monkeypatch):
    without_plots(monkeypatch)
    frame = followed((150, 100))
    fedbench.train(federation_of(frame, Survival()), "shrinkage", out=tmp_path / "model", free_riders=0, min_count=1)
    for site, own in ((None, frame), ("site1", frame[frame["site"] == "site1"])):
        risks = risks_of(tmp_path / "model", own, tmp_path, site=site)
        np.testing.assert_allclose(risks, breslow(pd.read_csv(tmp_path / "risks.csv")["prediction"], own), atol=1e-6)


def with_few_events(events):
    """Return patients with distinct times, of whom the last site's have only so many events."""
    frame = followed((260, 200, 140, 60))
    frame["time"] += np.random.default_rng(0).random(len(frame)) / 5
    frame.loc[600:, "event"] = [1] * events + [0] * (60 - events)
    return frame


def test_by_default_no_file_has_a_patients_time_or_a_step_of_few_and_risks_stay_near(tmp_path, monkeypatch):
    without_plots(monkeypatch)
    frame, folder = with_few_events(2), tmp_path / "model"
    fedbench.train(federation_of(frame, Survival()), out=folder, at=12, free_riders=0)
    tables, saved = read_tables(folder), json.loads((folder / "model.json").read_text())["baselines"]
    written = [time for one in saved.values() for time in (*one["times"], one["end"])]
    written += [*tables["kaplan_meier"]["time"], *tables["baseline"]["time"], *tables["follow_up"]["median_survival"]]
    assert not np.isclose(frame["time"].to_numpy()[:, None], written, 1e-7).any()

    curves, events = tables["kaplan_meier"], {}
    for site, own in curves.groupby("site"):
        steps = own["at_risk"] * (1 - own["survival"] / own["survival"].shift(fill_value=1))
        events[site] = pd.Series(steps.round().to_numpy(), own["time"])
    events = pd.DataFrame(events)
    assert list(events) == ["all sites", "site0", "site1"] and events.min().min() == 3
    assert events["all sites"].sum() == frame["event"].sum()

    cox = CoxPHFitter().fit(frame, "time", "event", strata="site")
    exact = breslow(frame[COLUMNS].to_numpy() @ cox.params_[COLUMNS], frame)
    assert np.abs(risks_of(folder, frame, tmp_path) - exact).max() < 0.015
    # The third site withholds its events, to cover the fourth's.
    for site, most in (("site1", 0.03), ("site2", 0.06)):
        own = frame[frame["site"] == site]
        expected = 1 - cox.predict_survival_function(own, TIMES)[own.index].T
        assert np.abs(risks_of(folder, own, tmp_path, site=site) - expected).max().max() < most


@pytest.mark.slow
@pytest.mark.usefixtures("ticking_clock")
def test_a_deployed_baseline_stands_for_the_sites_that_withhold_their_events(tmp_path, monkeypatch):
    without_plots(monkeypatch)
    frame = with_few_events(2)
    frame.loc[frame["site"] == "site2", "time"] *= 3
    deployed(federation_of(frame, Survival()), tmp_path, None, train=True)
    conducted(tmp_path)
    (model,) = (tmp_path / "state" / "results").iterdir()
    outputs = frame[COLUMNS].to_numpy() @ CoxPHFitter().fit(frame, "time", "event", strata="site").params_[COLUMNS]
    exact = breslow(outputs, frame)
    assert np.abs(breslow(outputs[:460], frame[:460]) - exact[:460]).mean(0).max() > 0.1
    assert np.abs((risks_of(model, frame, tmp_path) - exact).mean(0)).max() < 0.04


def test_the_events_of_a_visit_count_in_the_risk_by_its_day():
    days = np.repeat([365, 730, 1095, 1461, 1826, 1826], 30)
    events = np.arange(len(days)) < 150
    grid = LifeTable.empty(1000, life_table.round_times(days.mean()))
    baseline = SiteTimes(grid, np.column_stack([days, events]), 3).with_hazards(np.ones(len(days))).baseline()
    exact = np.cumsum(1 / np.arange(6, 1, -1))
    np.testing.assert_allclose([baseline.hazard(day) for day in np.unique(days)], exact, rtol=0.03)


@pytest.mark.slow
@pytest.mark.usefixtures("ticking_clock")
def test_a_masked_study_with_gaps_is_near_that_of_one_process_and_sends_no_small_count(tmp_path, monkeypatch):
    without_plots(monkeypatch)
    whole = followed()
    frame = whole.assign(sodium=whole["sodium"].mask(whole.index % 3 == 0))
    folders = deployed(benchmark := federation_of(frame, Survival()), tmp_path, None, train=True, at=12)
    received = list(conducted(tmp_path).received())
    fedbench.train(benchmark, out=(here := tmp_path / "here"), at=12)
    (there,) = (tmp_path / "state" / "results").iterdir()

    risks = risks_of(here, whole, tmp_path)
    assert np.abs(risks_of(there, whole, tmp_path) - risks).max() < 0.025
    np.testing.assert_allclose(
        *(risks_of(one, whole, tmp_path, site="site1") for one in (here, folders["site1"] / "model")), atol=1e-6
    )
    # Imputation restores the risks of the complete table, within less than their standard error of 0.02.
    slopes = CoxPHFitter().fit(whole, "time", "event", strata="site").params_[COLUMNS]
    assert np.abs((risks - breslow(whole[COLUMNS].to_numpy() @ slopes, whole)).mean(0)).max() < 0.015
    curve = read_tables(there)["kaplan_meier"].query("site == 'all sites' and at_risk >= 60")
    assert np.abs(curve["survival"] - kaplan_meier(whole).predict(curve["time"]).to_numpy()).max() < 0.015
    tests = (read_tables(one)["proportional_hazards"]["chi2"] for one in (there, here))
    np.testing.assert_allclose(*tests, rtol=0.05, atol=0.1)
    assert list(json.loads((there / "model.json").read_text())["baselines"]) == [""]

    ((events, censored, _),) = (reply for call, silo, reply in received if call["step"] == "<life_table>" and not silo)
    shown = np.array([reply[2] for call, _, reply in received if call["step"] == link.DESCRIBE])
    assert shown[shown > 0].min() == 3 and np.array_equal(shown.sum(0), [events, censored])
    assert "a life table" in (folders["site1"] / "sent.log").read_text()


def test_summed_hazard_ratios_do_not_tell_how_many_of_a_few_neighbours_were_treated():
    frame = followed((600,))
    grid, treated = LifeTable.empty(12, life_table.round_times(15)), frame["treated"].to_numpy()
    times = SiteTimes(grid, Survival().targets(frame), 3)
    table, truth = times.with_hazards(1 + 9 * treated), np.bincount(times.places, treated, len(grid.times))
    sizes = table.events + table.censored
    guesses = np.round((table.hazards - sizes) / 9)
    assert (guesses == truth)[sizes > 0].mean() < 0.4
    exact = table._replace(hazards=sizes + 9 * truth)
    assert table.baseline().hazard(12) == pytest.approx(exact.baseline().hazard(12), rel=0.002)


@pytest.mark.parametrize("seed", range(30))
def test_no_cell_of_a_sites_life_table_is_small(seed):
    random = np.random.default_rng(seed)
    size, least = int(random.integers(3, 60)), int(random.integers(2, 6))
    times, events = random.exponential(10, size).round(seed % 3), random.random(size) < random.random()
    patients = random.integers(size // 2 + 1, size=size) if seed % 2 else np.arange(size)
    grid = LifeTable.empty(random.uniform(1, 25), life_table.round_times(10))
    places = SiteTimes(grid, np.column_stack([times, events]), least, patients).places
    cells = pd.Series(patients).groupby([places, events]).nunique().drop(-1, errors="ignore")
    assert (cells >= least).all()
    if all(len(set(patients[events == kind])) >= least for kind in (True, False)):
        assert (places >= 0).all()
        assert grid.times[places[~events]].mean() == pytest.approx(times[~events].mean(), rel=0.35)


def test_the_curve_of_many_sites_with_a_few_events_each_is_unbiased():
    random, grid = np.random.default_rng(0), LifeTable.empty(2, life_table.round_times(10))
    times = random.exponential(10, (400, 5))
    events = sum(SiteTimes(grid, np.column_stack([own, np.ones(5)]), 3).table().events for own in times)
    for time in (2, 5, 10, 20):
        assert events[grid.times <= time].sum() / times.size == pytest.approx((times <= time).mean(), abs=0.05)
