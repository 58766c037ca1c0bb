"""The existing methods, from their existing files, on every outcome."""

import dataclasses
import logging

import numpy as np
import pytest

import fedbench
from fedbench import strategies
from fedbench.data.tables import Tables
from fedbench.engine import arms
from fedbench.engine.experiment import Draw
from fedbench.engine.methods import resolve
from fedbench.references.fixed import BaseRate
from tests.outcomes.support import OUTCOMES, benchmark_of, dataset_of, generated
from tests.synthetic import scores_of

NEW = [kind for kind in OUTCOMES if kind != "binary"]
LINEAR = [name for name in strategies.summaries() if strategies.built_in(name).needs <= {"convex", "tabular"}]


def mean_of(result, arm, metric):
    return result.scores.query("arm == @arm and metric == @metric")["value"].mean()


@pytest.mark.slow
@pytest.mark.parametrize("kind", OUTCOMES)
def test_fedavg_comes_within_3_percent_of_the_true_model(kind):
    sizes, outcome = (900, 600, 300), OUTCOMES[kind]
    benchmark, truth = benchmark_of(kind, sizes), generated(kind, sizes)[1]
    result = fedbench.run(benchmark, "fedavg", repeats=5, references=False, free_riders=0)
    draw = Draw(benchmark.experiment(benchmark.seed), np.arange(5))
    for name in (next(iter(OUTCOMES[kind].metrics)), outcome.criterion):
        true = [
            outcome.metric(name).compute(truth[target.hospital][draw.scored(target)], draw.truth(target))
            for target in arms.tests_of(benchmark.silos)
        ]
        assert mean_of(result, "federated", name) == pytest.approx(np.mean(true), rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("kind", NEW)
@pytest.mark.parametrize("name", LINEAR)
def test_every_method_learns_and_is_batched(kind, name, caplog):
    benchmark = benchmark_of(kind, trials=1)
    experiment, arm, metric = (
        benchmark.experiment(0),
        arms.federated(benchmark.silos),
        next(iter(OUTCOMES[kind].metrics)),
    )
    strategy = resolve(name, {}, benchmark.budget)[0].strategy
    with caplog.at_level(logging.INFO):
        together = scores_of(strategy, arm, experiment, range(3), [metric])
    np.testing.assert_allclose(together[2], scores_of(strategy, arm, experiment, [2], [metric])[0], rtol=1e-7)
    trivial = BaseRate().scores(experiment, range(3), [metric]).mean()
    assert OUTCOMES[kind].metric(metric).sign * (together.mean() / trivial - 1) > 0.15


@pytest.mark.slow
@pytest.mark.parametrize("kind", NEW)
def test_the_network_learns_in_every_arm(kind):
    benchmark = benchmark_of(kind, (300, 200), network=True, rounds=12)
    result, metric = fedbench.run(benchmark, "fedavg", repeats=2), next(iter(OUTCOMES[kind].metrics))
    for arm in ("federated", "free-riding", "local", "centralized", "local-tuned", "centralized-mixed"):
        gain = mean_of(result, arm, metric) / mean_of(result, "untrained", metric) - 1
        assert OUTCOMES[kind].metric(metric).sign * gain > 0.1, arm


@pytest.mark.parametrize(
    ("method", "settings", "network", "reason"),
    [
        ("lf2l-distill", {}, True, "needs 'binary'"),
        ("glore", {}, True, "linear model"),
        ("fedavg", {"epsilon": 3}, False, "eps"),
    ],
)
def test_a_method_that_cannot_is_refused_before_any_data_is_read(method, settings, network, reason):
    benchmark = dataclasses.replace(benchmark_of("survival", network=network), data=Tables(None))
    with pytest.raises(fedbench.FedbenchError, match=reason):
        fedbench.run(benchmark, method, settings=settings)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedavg", "shrinkage"])
def test_a_numbers_unit_changes_only_the_unit_of_its_errors(method):
    dataset = generated("number")[0]
    moved = {site: frame.assign(label=frame["label"] / 1e6 + 7) for site, frame in dataset.items()}
    before, after = (
        fedbench.run(fedbench.federation(one), method, repeats=2).scores.query("metric == 'rmse'")["value"]
        for one in (dataset, dataset_of(moved, dataset.outcome))
    )
    np.testing.assert_allclose(after * 1e6, before, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("classes", {"label": "mild"}),
        ("labels", {"bleed": np.nan}),
        ("number", {"label": 1.0}),
        ("survival", {"event": 0}),
    ],
)
@pytest.mark.parametrize("method", ["one-shot", "shrinkage"])
def test_a_site_that_says_nothing_of_the_outcome_harms_no_other(kind, change, method):
    dataset = generated(kind)[0]
    benchmark = fedbench.federation(
        dataset_of({**dataset, "site2": dataset["site2"].assign(**change)}, dataset.outcome)
    )
    scores = fedbench.run(benchmark, method, repeats=2).scores
    metric = next(iter(OUTCOMES[kind].metrics))
    assert np.isfinite(scores.query(f"silo != 'site2' and metric == '{metric}'")["value"]).all()
    assert scores["reason"][scores["value"].isna()].str.len().gt(0).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", NEW)
def test_a_run_has_its_page_and_plots(kind, tmp_path):
    benchmark = benchmark_of(kind, rounds=3, trials=1)
    result = fedbench.run(benchmark, "glore", repeats=3, out=tmp_path / "out", curves=True)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "synthetic" in page and page.count("<img") == 4
    assert result.standings["method"].iloc[-1] == "base-rate"


def test_an_impossible_value_names_its_site():
    dataset = generated("survival")[0]
    dataset["site1"].loc[4, "time"] = -1
    with pytest.raises(fedbench.FedbenchError, match=r"time of 0 or more.*'site1'"):
        fedbench.run(fedbench.federation(dataset), "glore")
