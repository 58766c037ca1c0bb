"""`centralized-smooth` and `centralized-boosted`: what they learn, what they never see, and how runs get them."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import fedbench
from fedbench import benchmarks
from fedbench.engine.options import Options
from fedbench.engine.scores import CENTRALIZED_BOOSTED, FILED, Scores
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.entries import Entry
from fedbench.leaderboard.verification import verify_run
from fedbench.outcomes import Binary, Number
from fedbench.outcomes.base import score
from fedbench.references.boosted import boosted_outputs
from fedbench.references.filed import ENTRY
from fedbench.references.pooled import Patients, score_pooled
from fedbench.references.smooth import smooth_outputs
from fedbench.running.run import Run
from tests.outcomes.support import OUTCOMES, benchmark_of

BOARDS = Path(__file__).parents[2] / "leaderboards"
BRIEF = {"repeats": 2, "settings": {"rounds": 1, "trials": 1}, "free_riders": 0}


def patients(count, seed):
    """A skewed measurement with gaps and a U-shaped effect, one whose slope differs by site, and one of noise."""
    random = np.random.default_rng(seed)
    x, sites = random.normal(size=(count, 3)), np.arange(count) % 3
    x[gaps := random.random(count) < 0.1, 0] = 0
    truth = 0.7 * x[:, 0] ** 2 + (sites - 0.5) * x[:, 1] + sites
    x[:, 0] = np.where(gaps, np.nan, np.exp(x[:, 0]))
    return Patients(x, sites), truth


@pytest.mark.parametrize(("fit", "most"), [(smooth_outputs, 0.04), (boosted_outputs, 0.3)])
def test_they_learn_a_bend_and_each_sites_own_intercept_and_slope(fit, most):
    (training, truth), (tested, expected) = patients(900, 0), patients(300, 1)
    targets = 500 + 100 * (truth + np.random.default_rng(2).normal(0, 0.5, 900))
    # Without the bend the error would be 0.9, and with one slope for all sites 0.7.
    assert np.mean(((fit(Number(), training, targets, tested) - 500) / 100 - expected) ** 2) < most


def test_without_measurements_or_site_effects_the_smooth_model_is_a_logistic_regression():
    random = np.random.default_rng(0)
    x = (random.random((6000, 3)) < 0.4).astype(float)
    labels = (random.logistic(size=6000) < x @ [1.5, -1, 0.7] - 0.5).astype(np.uint8)
    rows = Patients(x, np.zeros(6000, int))
    expected = LogisticRegression(C=1e9).fit(x, labels).decision_function(x)
    np.testing.assert_allclose(smooth_outputs(Binary(), rows, labels, rows), expected, atol=0.02)


@pytest.mark.parametrize("kind", ["labels", "survival"])
def test_a_fit_is_shown_the_training_rows_targets_and_no_others(kind):
    benchmark, shown = benchmark_of(kind), []

    def fit(outcome, training, targets, tested):
        shown.append((training, targets, tested))
        return smooth_outputs(outcome, training, targets, tested)

    scores = score_pooled(fit, benchmark, Options([3], benchmark.seed))
    ((training, targets, tested),), outcome = shown, OUTCOMES[kind]
    train, test = (rows[0] for rows in benchmark.split("site1", benchmark.seed, np.array([3])))
    frame, own = benchmark.dataset["site1"], tested.sites == 1
    np.testing.assert_array_equal(training.values[training.sites == 1], frame.iloc[train, :4])
    np.testing.assert_array_equal(targets[training.sites == 1, :2], outcome.targets(frame)[train, :2])
    # One test row's output does not depend on the others.
    outputs = smooth_outputs(outcome, training, targets, tested.at(own))
    expected = score(outputs[None], outcome.targets(frame)[test][None], outcome, benchmark.metrics)
    np.testing.assert_allclose(scores[:, 1], expected)


@pytest.mark.slow
def test_a_run_reads_them_from_the_board_and_on_other_splits_fits_only_the_smooth_one(mirror, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    whole = benchmarks.get("immunotherapy")
    benchmark = dataclasses.replace(whole, references=whole.references[-2:])
    filed = Scores.read(BOARDS / "immunotherapy" / ENTRY / "scores.parquet")
    read = fedbench.run(benchmark, "fedavg", **BRIEF)._run.scores
    for series in FILED:
        np.testing.assert_array_equal(read.of(series, "log_loss"), filed.of(series, "log_loss")[:2])
    arms = set(fedbench.run(benchmark, "fedavg", seed=1, **BRIEF).scores["arm"])
    assert arms == {"federated", "centralized-smooth"}
    with pytest.raises(fedbench.FedbenchError, match="'boosting' extra"):
        fedbench.verify(BOARDS / "immunotherapy" / ENTRY, repeats=1)


@pytest.mark.slow
def test_their_entry_is_verified_by_fitting_them_again(mirror):
    run, benchmark = Run.read(BOARDS / "immunotherapy" / ENTRY), benchmarks.get("immunotherapy")
    assert verify_run(run, benchmark, repeats=1).status == "rerun"


CATBOOST = {"prostate": 0.8616, "stroke": 0.4951, "malaria": 0.2855, "brain-injury": 0.4340}
CATBOOST |= {"immunotherapy": 0.5305, "microbiome": 0.4922, "warfarin": 1.092, "brain-age": 46.1}


@pytest.mark.parametrize("name", CATBOOST)
def test_the_boosted_reference_is_close_to_catboost_or_better(name):
    """CatBoost's scores are of the board's first three splits, with the site as a column and three fits of depth 4."""
    board = Board(benchmarks.get(name), [Entry.read(BOARDS / name / ENTRY)])
    ours = board.over_silos(board.counted(board.rows[0], CENTRALIZED_BOOSTED))[:3].mean()
    assert board.ranking.sign * (ours / CATBOOST[name] - 1) > -0.02
