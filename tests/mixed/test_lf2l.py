import dataclasses
import math

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from torch import nn

from fedbench.engine import arms
from fedbench.engine.experiment import Draw
from fedbench.engine.local import predictions
from fedbench.learners.mlp_network import layers_of
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site, SiteSilo
from fedbench.strategies.fedavg import FedAvg
from fedbench.strategies.lf2l import Lf2l, Lf2lDistill, Lf2lLiteral, blend
from fedbench.strategies.lf2l_prune import PENALTY, Embedding, fit_prune
from fedbench.utils.randomness import Random
from tests.mixed.support import with_values
from tests.synthetic import finished, scores_of

FORMS = pytest.mark.parametrize("form", [Lf2l(), Lf2lLiteral(), Lf2lDistill()], ids=lambda form: form.name)


def at_taiwan(strategy, experiment, rows_of):
    """Taiwan's site after a federation on all rows, with what the server settled and the global weights."""
    shared, random = (strategy, experiment.learner, experiment.budget), Random(torch.tensor(0), (0,))
    sites = [Site(silo, rows_of(own.values, own.targets), *shared, random) for silo, own in experiment.silos.items()]
    server = Server(*shared, LocalLink(sites), random)
    weights = server.run()
    return next(site for site in sites if site.name == "taiwan"), server.setup, weights


def test_the_literal_form_is_local_training(small):
    experiment, repeats = small.experiment(0), np.arange(2)
    literal = predictions(Lf2lLiteral(), [arms.federated(small.silos)], experiment, repeats)
    local = predictions(small.model.alone, [arms.local(silo) for silo in small.silos], experiment, repeats)
    np.testing.assert_array_equal(np.hstack(literal), np.hstack(local))


def test_the_literal_form_is_what_autograd_makes_of_the_fused_loss(small, rows_of):
    """torch's own layers and Adam, on main loss + β · prune loss, with both nets and β trained together."""
    experiment = small.experiment(0)
    learner, budget = (
        dataclasses.replace(experiment.learner, dropout=0.0),
        dataclasses.replace(small.budget, batch_size=None),
    )
    site, setup, weights = at_taiwan(
        Lf2lLiteral(), dataclasses.replace(experiment, learner=learner, budget=budget), rows_of
    )
    silo, y = SiteSilo(site, setup, None), site.rows.y
    own, embedded = silo.alone(), Embedding(silo.model, weights).design(site.rows)
    x = own.model.encoding.inputs(site.rows.x)
    layers = [nn.Linear(x.shape[1], 12), nn.ReLU(), nn.LayerNorm(12), nn.Linear(12, 6), nn.Sigmoid(), nn.Linear(6, 1)]
    main, prune, log_beta = nn.Sequential(*layers).double(), nn.Linear(7, 1).double(), nn.Parameter(torch.zeros(()))
    for parameter, start in zip(main.parameters(), layers_of(own.initial_weights, x.shape[1]), strict=True):
        parameter.data = start.t().reshape(parameter.shape).clone()
    negative, positive = own.model.class_weights
    loss = nn.BCEWithLogitsLoss(torch.where(y > 0, positive, negative))
    optimizer, steps = (
        torch.optim.Adam([*main.parameters(), *prune.parameters(), log_beta]),
        budget.rounds * budget.steps,
    )
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = budget.rate * (0.55 + 0.45 * math.cos(math.pi * step / steps))
        optimizer.zero_grad()
        penalty = learner.penalty / (2 * len(y)) * main[0].weight.square().sum()
        (loss(main(x)[:, 0], y) + penalty + log_beta.exp() * loss(prune(embedded)[:, 0], y)).backward()
        optimizer.step()

    expected = main(x)[:, 0].detach() - (positive / negative).log()
    np.testing.assert_allclose(site.predictor(setup, weights)(site.rows), expected, rtol=0, atol=1e-9)
    assert log_beta < 0 and 0 < site.memory.state["beta"] < 1


def test_the_prune_net_is_scikit_learns_logistic_fit(small, rows_of):
    site, setup, weights = at_taiwan(Lf2l(), small.experiment(0), rows_of)
    design = Embedding(setup.model(site.learner, site.strategy), weights).design(site.rows)
    fit = LogisticRegression(C=1 / PENALTY, fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    np.testing.assert_allclose(fit_prune(design, site.rows.y), fit.fit(design, site.rows.y).coef_[0], atol=1e-6)


@pytest.mark.parametrize("beta", [0.0, 0.7, 2.0])
def test_the_blend_is_a_mean_of_probabilities_and_stays_finite(beta):
    main, prune = torch.tensor([[-3.0, 0.5, 900.0], [1.0, -2.0, 900.0]], dtype=torch.float64)
    logits = blend(main, prune, torch.tensor(beta, dtype=torch.float64)).numpy()
    np.testing.assert_allclose(expit(logits), (main.sigmoid() + beta * prune.sigmoid()) / (1 + beta))
    assert np.isfinite(logits).all()


def test_beta_leans_on_the_federation_only_when_it_helps(small, rows_of):
    experiment = dataclasses.replace(small.experiment(0), budget=dataclasses.replace(small.budget, steps=25))
    table = experiment.silos["taiwan"].values
    mutated = table[:, [column.name for column in experiment.learner.columns].index("egfr")] == 1
    private = experiment.with_targets({**experiment.targets, "taiwan": mutated.astype(np.uint8)})
    betas = []
    for strategy, data in ((Lf2l(), private), (Lf2l(), experiment), (Lf2lDistill(), private)):
        site, setup, weights = at_taiwan(strategy, data, rows_of)
        site.predictor(setup, weights)
        betas.append(float(site.memory.state["beta"]))
    assert betas[0] == 0 < betas[1] <= 2
    assert 0 < betas[2] <= Lf2lDistill.highest_beta


def test_distillation_moves_the_main_net_toward_the_federation(small, rows_of):
    agreement = []
    for form in (Lf2lLiteral(), Lf2lDistill()):
        experiment = dataclasses.replace(small.experiment(0), budget=dataclasses.replace(small.budget, steps=25))
        site, setup, weights = at_taiwan(form, experiment, rows_of)
        federated = setup.model(site.learner, form).predict(weights, site.rows)
        agreement.append(np.corrcoef(site.predictor(setup, weights)(site.rows), federated)[0, 1])
    assert agreement[1] > agreement[0] + 0.05


@FORMS
def test_fusion_sends_nothing_and_keeps_to_the_budget(small, form):
    experiment, arm = small.experiment(0), arms.federated(small.silos)
    fused, plain = (finished(one, arm, experiment, [0]).cost for one in (form, FedAvg()))
    assert (fused.bytes, fused.rounds, fused.trainings) == (plain.bytes, plain.rounds, 2 * small.budget.rounds)


@FORMS
def test_test_rows_teach_nothing(small, form):
    """All test patients but one get other values, and that one's prediction stays."""
    experiment, arm = small.experiment(0), arms.federated(small.silos)
    tables = {silo: own.values.copy() for silo, own in experiment.silos.items()}
    for silo, table in tables.items():
        others = Draw(experiment, np.arange(1)).split(silo).test[0, 1:]
        table[others] = np.where(np.arange(table.shape[1]) % 2, np.nan, 0)
    before, after = (
        predictions(form, [arm], one, np.arange(1)) for one in (experiment, with_values(experiment, tables))
    )
    for one, other in zip(before, after, strict=True):
        assert one[0, 0] == pytest.approx(other[0, 0], abs=1e-12) and one[0, 1] != other[0, 1]


@FORMS
@pytest.mark.parametrize("label", [0, 1])
def test_a_one_class_silo_gets_that_class_and_no_auc(small, form, label):
    experiment = small.experiment(0)
    labels = {**experiment.targets, "taiwan": np.full_like(experiment.targets["taiwan"], label)}
    experiment = experiment.with_targets(labels)
    taiwan, seer = scores_of(form, arms.federated(small.silos), experiment, [0, 1], ["auc", "accuracy"]).mean(0)
    assert np.isnan(taiwan[0]) and taiwan[1] == 1 and seer[0] > 0.55
