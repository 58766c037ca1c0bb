import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from fedbench.benchmarks.heart import HEART, HEART_MIXED, AdamAlone
from fedbench.core import Budget
from fedbench.datasets.heart.complete import flamby_split
from fedbench.engine import arms
from fedbench.engine.evaluation import Evaluator
from fedbench.engine.experiment import Draw
from fedbench.engine.local import predictions
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.scores import CENTRALIZED, LOCAL
from fedbench.references.fixed import BASE_RATE
from fedbench.reproductions.flamby import judge
from fedbench.reproductions.heart import PUBLISHED
from fedbench.strategies import FedAvg, Lf2l, Lf2lDistill
from fedbench.utils.randomness import Random
from tests.synthetic import finished

pytestmark = pytest.mark.usefixtures("mirror")
WHOLE = dataclasses.replace(HEART.design, bootstrap=False)


@pytest.fixture(scope="module")
def experiment(mirror):
    return HEART.experiment(HEART.seed)


def training_rows(experiment, silo):
    rows = flamby_split(silo, experiment.targets[silo])[0]
    return experiment.silos[silo].values[rows], experiment.targets[silo][rows]


def test_the_split_has_flambys_sizes_and_repeats_resample_its_test_rows(experiment):
    draw = Draw(experiment, np.arange(40))
    sizes = [(draw.split(silo).train.shape[1], draw.split(silo).test.shape[1]) for silo in HEART.silos]
    assert sizes == [(199, 104), (172, 89), (30, 16), (85, 45)]
    for silo, labels in experiment.targets.items():
        (train, test), whole = draw.split(silo), flamby_split(silo, labels)
        assert (train == whole[0]).all() and set(test.ravel()) == set(whole[1])
        assert (labels[test].sum(1) == labels[whole[1]].sum()).all() and len(np.unique(test, axis=0)) == 40
        np.testing.assert_array_equal(Draw(experiment, np.array([17])).split(silo).test[0], test[17])


def test_thirteen_columns_are_standardized_by_each_hospitals_training_rows(experiment):
    for silo, frame in HEART.dataset.items():
        columns = pd.get_dummies(frame.drop(columns="label"), drop_first=True).astype(float)
        train = columns.iloc[flamby_split(silo, experiment.targets[silo])[0]]
        assert columns.shape[1] == 13
        np.testing.assert_allclose(
            experiment.silos[silo].values, (columns - train.mean()) / (train.std() + 1e-9), atol=1e-12
        )


def test_adam_alone_is_torchs_adam(experiment):
    whole = dataclasses.replace(experiment, design=WHOLE, budget=Budget(rounds=1, steps=40, rate=0.01))
    draw, (x, y) = Draw(whole, np.arange(1)), map(torch.tensor, training_rows(experiment, "hungary"))
    random = Random(torch.tensor(0), (HEART.seed, "server", "initial weights"))
    weights = experiment.learner.model(AdamAlone(), None, len(y)).initial_weights(random).requires_grad_()
    optimizer = torch.optim.Adam([weights], 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(weights[0] + x @ weights[1:], y.double()).backward()
        optimizer.step()
    expected = (
        weights[0] + torch.tensor(experiment.silos["hungary"].values[draw.split("hungary").test[0]]) @ weights[1:]
    )
    found = predictions(AdamAlone(), [arms.local("hungary")], whole, draw.repeats)[0][0]
    np.testing.assert_allclose(found, expected.detach(), atol=1e-3)


def test_default_fedavg_nears_the_pooled_fit(experiment):
    x, y = (
        np.concatenate(part) for part in zip(*(training_rows(experiment, silo) for silo in HEART.silos), strict=True)
    )
    everyone = arms.Arm(arms.federated(HEART.silos).members, tuple(arms.Target(silo, True) for silo in HEART.silos))
    logits = predictions(FedAvg(), [everyone], experiment, np.arange(1))
    trained = [
        part[0, flamby_split(silo, experiment.targets[silo])[0]] for silo, part in zip(HEART.silos, logits, strict=True)
    ]
    ours, best = (
        np.logaddexp(0, np.where(y, -z, z)).mean()
        for z in (np.concatenate(trained), LogisticRegression(C=1e6).fit(x, y).decision_function(x))
    )
    assert best <= ours < best + 0.02


@pytest.mark.slow
def test_the_references_and_the_refusal_of_privacy():
    scores = Evaluator(dataclasses.replace(HEART, design=WHOLE)).run_references(None, Options(range(2), 0))
    assert scores.of(BASE_RATE, "accuracy").mean() == pytest.approx(0.721, abs=5e-4)
    assert np.average(scores.of(CENTRALIZED, "accuracy").mean(0), weights=[104, 89, 16, 45]) == pytest.approx(
        0.795, abs=0.01
    )
    assert scores.of(LOCAL, "auc")[:, :2].min() > 0.8
    assert "privacy" in HEART.unsuited(Method(FedAvg(epsilon=1.0)))


@pytest.mark.slow
def test_reproduce_matches_flamby(command, tmp_path):
    result = command("reproduce", "heart", "--out", tmp_path / "heart")
    assert result.returncode == 0 and "Reproduced: all 14" in result.stdout
    judged = pd.read_csv(tmp_path / "heart" / "comparison.csv").dropna(subset="published")
    assert len(judged) == 14 and (judged["obtained"] - judged["published"]).abs().max() < 0.03


def test_a_figure_outside_its_tolerance_fails():
    accuracies = {key: np.array([known.mean]) for key, known in PUBLISHED.items()}
    accuracies["fedavg", "pooled test set"] += 0.05
    assert judge(accuracies, PUBLISHED)[0]
    accuracies["pooled", "pooled test set"] += 0.031
    matches, verdict = judge(accuracies, PUBLISHED)
    assert not matches and verdict.endswith("pooled, pooled test set.")


@pytest.mark.slow
@pytest.mark.parametrize("form", [Lf2l(), Lf2lDistill()], ids=lambda form: form.name)
def test_a_full_length_run_on_heart_mixed_does_not_depend_on_batching(form):
    experiment, arm = HEART_MIXED.experiment(HEART_MIXED.seed), arms.federated(HEART_MIXED.silos)
    together, alone = (finished(form, arm, experiment, repeats) for repeats in (range(9), [4]))
    assert together.looped_because is None
    for target in arm.targets:
        np.testing.assert_allclose(together.scores[target][4], alone.scores[target][0], rtol=0, atol=1e-10)
