"""Boosted trees from summed histograms."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.tree import DecisionTreeRegressor

import fedbench
from fedbench.engine import arms
from fedbench.engine.experiment import Draw
from fedbench.engine.local import predictions
from fedbench.learners.trees import bins
from fedbench.strategies import Boosting
from tests.networks.support import mean_by_arm, on_table
from tests.outcomes.support import OUTCOMES, dataset_of, generated
from tests.synthetic import OneRepeat


def bumpy(sizes=(900, 600, 300), seed=0):
    """A step, a bend and an interaction, with values that are unknown for a reason."""
    random, frames = np.random.default_rng(seed), {}
    for number, size in enumerate(sizes):
        a, b, c = random.normal(number / 3, 1, (3, size))
        label = (2 * (a > 0.5) + b**2 - 2 + a * c > random.logistic(size=size)).astype(int)
        unknown = random.random(size) < 0.1 + 0.2 * label
        frames[f"site{number}"] = pd.DataFrame(
            {"a": np.exp(a), "b": b.round(1), "c": np.where(unknown, np.nan, c), "label": label}
        )
    dataset = dataset_of(frames, None, list("abc"))
    return dataclasses.replace(
        dataset, columns=dict.fromkeys(frames, tuple(fedbench.Column(name, may_be_unknown=True) for name in "abc"))
    )


@pytest.mark.parametrize("kind", OUTCOMES)
def test_federated_trees_are_the_pooled_trees_and_learn(kind):
    benchmark = on_table("trees", generated(kind, (300, 200, 100))[0], rounds=60)
    experiment, silos = benchmark.experiment(0), benchmark.silos
    federated, pooled = (
        predictions(Boosting(depth=2), [arm], experiment, np.arange(2))
        for arm in (arms.federated(silos), arms.centralized(silos))
    )
    np.testing.assert_allclose(np.hstack(federated), np.hstack(pooled), rtol=1e-8, atol=1e-8)
    found = (
        OUTCOMES[kind]
        .metric(next(iter(OUTCOMES[kind].metrics)))
        .compute(federated[0], Draw(experiment, np.arange(2)).truth(arms.Target("site0")))
    )
    assert found.mean() < 520 if kind == "number" else found.mean() > 0.66


def test_they_come_close_to_scikit_learns():
    benchmark = on_table("trees", bumpy())
    experiment, silos = benchmark.experiment(0), benchmark.silos
    ours = np.hstack(predictions(Boosting(), [arms.federated(silos)], experiment, np.arange(1)))[0]
    splits = {silo: Draw(experiment, np.arange(1)).split(silo) for silo in silos}
    train, test = (pd.concat(benchmark.dataset[silo].iloc[splits[silo][part][0]] for silo in silos) for part in (0, 1))
    y, x = train.pop("label"), test.drop(columns="label")
    for settings, gap in (({"max_depth": 3, "max_iter": 80, "l2_regularization": 5}, 0.01), ({}, 0.02)):
        theirs = HistGradientBoostingClassifier(**settings).fit(train, y).predict_proba(x)[:, 1]
        assert roc_auc_score(test["label"], ours) > roc_auc_score(test["label"], theirs) - gap
        assert log_loss(test["label"], 1 / (1 + np.exp(-ours))) < log_loss(test["label"], theirs) + gap


def test_one_unshrunk_tree_is_scikit_learns_on_the_same_bins():
    benchmark = on_table("trees", generated("number", (300, 200))[0], rounds=3)
    found = OneRepeat(Boosting(shrinkage=1, penalty=1e-12), benchmark.silos, benchmark)
    x, y = found.xy()
    binned = bins.binned(torch.from_numpy(x), found.model.cuts)
    expected = DecisionTreeRegressor(max_depth=3).fit(binned, y).predict(binned)
    np.testing.assert_allclose(np.concatenate([found.personal_logits(silo) for silo in benchmark.silos]), expected)


def bins_of(values):
    values, sums = torch.from_numpy(values)[:, None], []
    for _ in range(bins.EXCHANGES):
        sums.append(bins.survey(values, sums))
    return bins.binned(values, bins.cuts_of(torch.cat([one.flatten() for one in sums]), 1))[:, 0].numpy()


@given(st.integers(0, 10**6), st.sampled_from([1e-6, 1, 1e3]), st.sampled_from([0, -40, 20240101]))
def test_bins_are_even_in_any_unit_and_beside_a_wild_value(seed, unit, offset):
    values = np.random.default_rng(seed).lognormal(0, 1.5, 1000)
    found = bins_of(values)
    assert (np.diff(found[values.argsort()].astype(int)) >= 0).all() and np.bincount(found).max() <= 32
    np.testing.assert_array_equal(bins_of((values + offset) * unit), found)
    assert np.bincount(bins_of(np.r_[values, 1e9])).max() <= 100


@given(st.lists(st.sampled_from([3, 40, 2000]), min_size=2, max_size=6))
def test_a_common_value_shares_its_bin_with_no_other(counts):
    values = np.repeat(np.arange(len(counts), dtype=float), counts)
    found = bins_of(values)
    for value, count in enumerate(counts):
        if count > len(values) / 30:
            assert set(values[found == found[values == value][0]]) == {value}


def test_a_run_has_trees_in_every_arm_with_sampling_and_curves():
    benchmark = on_table("trees", bumpy((400, 300, 300)), rounds=45, trials=1)
    result = fedbench.run(benchmark, "fedavg", repeats=2, curves=True)
    aucs = mean_by_arm(result)
    assert result.manifest["method"] == "boosting" and result.curves["round"].max() == 15
    assert aucs["federated"] == pytest.approx(aucs["centralized"]) and aucs["local"] > aucs["local-tuned"]
    assert (
        mean_by_arm(fedbench.run(benchmark, "boosting", repeats=2, participation=0.6, references=False))["federated"]
        > 0.75
    )
    with pytest.raises(fedbench.FedbenchError, match="--method boosting"):
        fedbench.run(benchmark, "scaffold")
