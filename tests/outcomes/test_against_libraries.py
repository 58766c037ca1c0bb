"""Each outcome's pooled fit and metrics, against libraries that share no code with them."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from fedbench.engine import arms
from fedbench.engine.experiment import Draw
from fedbench.engine.local import predictions
from fedbench.outcomes import Number, Segmentation
from fedbench.strategies import Glore
from fedbench.strategies import ridge as references
from tests.outcomes.support import FEATURES, OUTCOMES, benchmark_of, generated

SEEDS = st.integers(0, 10**6)


def independent_fit(kind, x, rows, new):
    penalty = len(FEATURES) * OUTCOMES[kind].curvature

    def logistic(x, y):
        return LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-12).fit(x, y)

    if kind == "binary":
        return logistic(x, rows["label"]).decision_function(new)
    if kind == "classes":
        return logistic(x, rows["label"].cat.codes).predict_log_proba(new)
    if kind == "number":
        return Ridge(penalty).fit(x, rows["label"]).predict(new)
    if kind == "labels":
        known = rows[list(OUTCOMES[kind].labels)].notna()
        return np.stack([logistic(x[known[one]], rows[one][known[one]]).decision_function(new) for one in known], 1)
    from statsmodels.duration.hazard_regression import PHReg

    cox, slopes = PHReg(rows["time"], x, rows["event"], strata=rows["site"], ties="efron"), np.zeros(x.shape[1])
    for _ in range(20):
        slopes -= np.linalg.solve(
            cox.hessian(slopes) - penalty * np.eye(len(slopes)), cox.score(slopes) - penalty * slopes
        )
    return new @ slopes


@pytest.mark.parametrize("kind", OUTCOMES)
def test_the_pooled_fit_and_glore(kind):
    benchmark = benchmark_of(kind)
    experiment, silos, repeats = benchmark.experiment(3), benchmark.silos, np.arange(2)
    splits = {silo: Draw(experiment, repeats).split(silo) for silo in silos}
    train, test = (
        pd.concat([benchmark.dataset[silo].iloc[splits[silo][part][1]].assign(site=silo) for silo in silos])
        for part in (0, 1)
    )
    scaler = StandardScaler().fit(train[FEATURES])
    x, new = scaler.transform(train[FEATURES]), scaler.transform(test[FEATURES])
    expected = independent_fit(kind, x, train.reset_index(drop=True), new)
    alone = references.Ridge(len(FEATURES) * OUTCOMES[kind].curvature)
    for strategy, arm in ((alone, arms.centralized(silos)), (Glore(), arms.federated(silos))):
        found = np.concatenate([own[1] for own in predictions(strategy, [arm], experiment, repeats)])
        found = np.log(softmax(found, 1)) if kind == "classes" else found
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


def scored(kind, seed):
    """Coarse outputs, so that some are tied."""
    dataset, truth = generated(kind, [80], seed)
    outputs, targets = truth["site0"].round(1), OUTCOMES[kind].targets(dataset["site0"])
    found = {name: one.compute(outputs[None], targets[None])[0] for name, one in OUTCOMES[kind].metrics.items()}
    return outputs, targets, found


def assert_has(found, **expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@given(SEEDS)
def test_binary_metrics(seed):
    logits, y, found = scored("binary", seed)
    balanced = metrics.balanced_accuracy_score(y, logits > 0)
    assert_has(found, log_loss=metrics.log_loss(y, expit(logits)), balanced_accuracy=balanced)


@given(SEEDS)
def test_metrics_of_classes(seed):
    logits, y, found = scored("classes", seed)
    chances, chosen = softmax(logits, 1), logits.argmax(1)
    # Rounding may break a tie between two patients' chances either way.
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(y, chances, multi_class="ovr"), abs=2e-3)
    assert_has(
        found,
        log_loss=metrics.log_loss(y, chances),
        accuracy=metrics.accuracy_score(y, chosen),
        balanced_accuracy=metrics.balanced_accuracy_score(y, chosen),
        brier=np.mean([metrics.brier_score_loss(y == code, chances[:, code]) for code in range(3)]) * 3 / 2,
        recall_severe=metrics.recall_score(y, chosen, average=None)[2],
    )


@given(SEEDS)
def test_metrics_of_labels_leave_out_the_unknown(seed):
    logits, y, found = scored("labels", seed)
    known = ~np.isnan(y)
    each = [(y[known[:, label], label], logits[known[:, label], label]) for label in range(3)]
    assert_has(
        found,
        auc=np.mean([metrics.roc_auc_score(*own) for own in each]),
        ap=np.mean([metrics.average_precision_score(*own) for own in each]),
        auc_bleed=metrics.roc_auc_score(*each[1]),
        log_loss=metrics.log_loss(y[known], expit(logits[known])),
    )


@given(SEEDS)
def test_metrics_of_a_number(seed):
    outputs, y, found = scored("number", seed)
    assert_has(
        found,
        mae=metrics.mean_absolute_error(y, outputs),
        rmse=metrics.root_mean_squared_error(y, outputs),
        r2=metrics.r2_score(y, outputs),
        error_p50=metrics.median_absolute_error(y, outputs),
    )


@given(SEEDS)
def test_metrics_of_survival_with_tied_times_and_outputs(seed):
    from sksurv.metrics import concordance_index_censored
    from statsmodels.duration.hazard_regression import PHReg

    outputs, y, found = scored("survival", seed)
    likelihood = PHReg(y[:, 0], outputs[:, None], y[:, 1], ties="efron").loglike(np.ones(1))
    concordance = concordance_index_censored(y[:, 1] > 0, y[:, 0], outputs)[0]
    assert_has(found, c_index=concordance, partial_loss=-likelihood / len(y))


def test_segmentation_has_monais_loss():
    monai, random = pytest.importorskip("monai"), np.random.default_rng(0)
    masks = (random.random((4, 6, 8, 8)) < np.reshape([0.3, 0.05, 0, 0.5], (4, 1, 1, 1))).astype(float)
    logits = 2 * masks - 1 + random.normal(size=masks.shape)
    outputs, targets = (torch.from_numpy(part)[:, None] for part in (logits, masks))
    loss = monai.losses.DiceCELoss(sigmoid=True)(outputs, targets).item()
    assert Segmentation().loss(outputs[:, 0], targets[:, 0]).item() / 4 == pytest.approx(loss)


@pytest.mark.parametrize("kind", OUTCOMES)
@given(seed=SEEDS)
def test_a_gradient_is_what_torch_makes_of_the_loss(kind, seed):
    outcome, random = OUTCOMES[kind], np.random.default_rng(seed)
    frames = generated(kind, random.integers(1, 20, 2), seed)[0].values()
    targets = torch.from_numpy(outcome.pooled([outcome.targets(frame)[None] for frame in frames])[0]).double()
    outputs = torch.from_numpy(random.normal(0, 2, (len(targets), *outcome.shape)))
    expected = torch.func.grad(outcome.loss)(outputs, targets)
    np.testing.assert_allclose(outcome.gradient(outputs, targets), expected, rtol=1e-8, atol=1e-9)


def test_an_outcome_that_changes_its_parents_loss_has_the_gradient_of_its_own():
    class Absolute(Number):
        def loss(self, outputs, targets):
            return (outputs - targets).abs().sum()

    assert Absolute().gradient(torch.tensor([5.0, -3.0]), torch.zeros(2)).tolist() == [1, -1]


@pytest.mark.parametrize("kind", ["classes", "labels", "number", "survival"])
@given(seed=SEEDS)
def test_a_kernel_is_what_torch_makes_of_the_loss(kind, seed):
    outcome, random = OUTCOMES[kind], np.random.default_rng(seed)
    frames = generated(kind, random.integers(1, 20, 2), seed)[0].values()
    targets = outcome.pooled([outcome.targets(frame)[None] for frame in frames])
    design, weights = random.normal(size=(1, 3, targets.shape[1])), random.normal(size=(2, 3 * outcome.outputs))

    def loss(at):
        outputs = (at.reshape(-1, 3) @ torch.from_numpy(design[0])).T.reshape(-1, *outcome.shape)
        return outcome.loss(outputs, torch.from_numpy(targets[0]))

    definitions = loss, torch.func.grad(loss), torch.func.jacrev(torch.func.grad(loss))
    for found, definition in zip(outcome.kernel(design, targets, weights, True), definitions, strict=True):
        np.testing.assert_allclose(found[1], definition(torch.from_numpy(weights[1])), rtol=1e-8, atol=1e-7)
