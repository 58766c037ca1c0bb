"""The tuned references, against fits that share no code with them."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedbench
from fedbench import benchmarks
from fedbench.columns import Column
from fedbench.engine.evaluation import Evaluator
from fedbench.engine.experiment import Draw
from fedbench.engine.options import Options
from fedbench.engine.scores import CENTRALIZED_MIXED, LOCAL, LOCAL_TUNED
from fedbench.strategies.ridge import Mixed, Ridge
from tests.synthetic import small_benchmark


def with_metrics(benchmark, *names):
    return dataclasses.replace(benchmark, metrics=names)


def parts(experiment, repeat, validation):
    """Each silo's training columns and labels, and then its held-out ones."""
    draw = Draw(experiment, np.array([repeat]), tuning=validation)
    return {
        silo: [(table.values[rows[0]], table.targets[rows[0]]) for rows in draw.split(silo)]
        for silo, table in experiment.silos.items()
    }


def ridge_risks(silos, penalty):
    ((silo, (training, (x, _))),) = silos.items()
    model = LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-12)
    return {silo: make_pipeline(StandardScaler(), model).fit(*training).predict_proba(x)[:, 1]}


def mixed_risks(silos, penalty, pull):
    """One wide design with a block of columns for each silo, fitted by scipy."""
    scaler = StandardScaler().fit(np.concatenate([x for (x, _), _ in silos.values()]))

    def wide(silo, x):
        block = np.c_[np.ones(len(x)), scaler.transform(x)]
        return np.hstack([block, *(block * (other == silo) for other in silos)])

    x = np.concatenate([wide(silo, x) for silo, ((x, _), _) in silos.items()])
    y = np.concatenate([y for (_, y), _ in silos.values()])
    slopes = scaler.n_features_in_
    prior = np.array([0, *[penalty] * slopes, *[1, *[pull] * slopes] * len(silos)])
    weights = minimize(
        lambda w: (np.logaddexp(0, x @ w) - y * (x @ w)).sum() + prior @ w**2 / 2,
        np.zeros(len(prior)),
        jac=lambda w: (expit(x @ w) - y) @ x + prior * w,
        hess=lambda w: (x.T * (expit(x @ w) * expit(-x @ w))) @ x + np.diag(prior),
        method="trust-exact",
        options={"gtol": 1e-8},
    ).x
    return {silo: expit(wide(silo, x) @ weights) for silo, (_, (x, _)) in silos.items()}


def tuned_scores(risks_of, candidates, tuning, final):
    def loss(settings):
        risks = risks_of(tuning, **settings)
        return sum(log_loss(y, risks[silo], labels=[0, 1], normalize=False) for silo, (_, (_, y)) in tuning.items())

    risks = risks_of(final, **min(candidates, key=loss))
    return [[roc_auc_score(y, risks[silo]), log_loss(y, risks[silo])] for silo, (_, (_, y)) in final.items()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prostate-synthetic", "prostate"])
def test_each_agrees_with_an_independent_fit_and_choice(name, request):
    if name == "prostate":
        request.getfixturevalue("mirror")
    benchmark = benchmarks.get(name) if name == "prostate" else small_benchmark()
    benchmark = with_metrics(benchmark, "auc", "log_loss")
    scores = Evaluator(benchmark).run_references(None, Options(range(2), 1234))
    for repeat in range(2):
        tuning, final = (parts(benchmark.experiment(1234), repeat, validation) for validation in (True, False))
        alone = [tuned_scores(ridge_risks, Ridge.candidates, {one: tuning[one]}, {one: final[one]})[0] for one in final]
        np.testing.assert_allclose(scores.values[LOCAL_TUNED][repeat], alone, atol=1e-6)
        together = tuned_scores(mixed_risks, Mixed.candidates, tuning, final)
        np.testing.assert_allclose(scores.values[CENTRALIZED_MIXED][repeat], together, atol=1e-6)


@pytest.mark.slow
def test_their_strength_on_prostate(mirror):
    scores = Evaluator(with_metrics(benchmarks.get("prostate"), "auc")).run_references(None, Options(range(200), 1234))
    assert 100 * scores.of(LOCAL, "auc").mean() == pytest.approx(83.98, abs=0.005)
    assert 100 * scores.of(LOCAL_TUNED, "auc").mean() >= 84.7
    assert 100 * scores.of(CENTRALIZED_MIXED, "auc").mean() >= 85.1


def test_a_networks_benchmark_gets_linear_references_on_each_silos_own_columns():
    full, random = with_metrics(fedbench.spc_synthetic(size=0.03), "auc", "log_loss"), np.random.default_rng(0)
    names = dict(zip(full.silos, (["age", "sodium"], ["age", "size", "weight"]), strict=True))
    frames = {silo: pd.DataFrame(random.normal(9, 2, (200, len(own))), columns=own) for silo, own in names.items()}
    for frame in frames.values():
        frame["label"] = (frame.sum(axis=1) - 9 * frame.shape[1] > random.logistic(size=200)).astype(int)
        frame.iloc[::7, 1] = np.nan
    columns = {silo: tuple(Column(name, may_be_unknown=True) for name in own) for silo, own in names.items()}
    dataset = dataclasses.replace(full.dataset, frames=frames, columns=columns)
    benchmark = full.with_dataset(dataset)
    assert any(map(dataset.private_columns, dataset))
    scores = Evaluator(benchmark).run_references(None, Options(range(1), 5))
    for position, (silo, frame) in enumerate(dataset.items()):
        train, test = (frame.iloc[rows[0]] for rows in benchmark.split(silo, 5, np.arange(1)))
        exact = LogisticRegression(solver="newton-cholesky", tol=1e-12)
        model = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler(), exact)
        risks = model.fit(train.drop(columns="label"), train["label"]).predict_proba(test.drop(columns="label"))
        assert scores.of(LOCAL_TUNED, "log_loss")[0, position] == pytest.approx(log_loss(test["label"], risks))
