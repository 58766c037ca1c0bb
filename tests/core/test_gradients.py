"""What looks differentiable to a method is."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import fedbench
from fedbench.engine.arms import Member
from fedbench.engine.experiment import Draw
from fedbench.engine.trial_data import SplitData
from fedbench.references.trained import linear_experiment
from fedbench.runtimes.link import Setup, surveyed
from fedbench.runtimes.site import Site, SiteSilo
from fedbench.strategies import FedAvg
from fedbench.utils.randomness import Random
from tests.synthetic import small_benchmark


@dataclass(frozen=True)
class ByBackward(fedbench.Strategy):
    def gradient(self, silo, weights):
        weights.requires_grad_()
        silo.loss(weights).backward()
        return weights.grad

    def federate(self, fed):
        weights = fed.initial_weights
        for _ in range(fed.rounds):
            weights = weights - 4 * fed.mean(fed.ask(self.gradient, weights))
            yield weights


@dataclass(frozen=True)
class ByGrad(ByBackward):
    def gradient(self, silo, weights):
        return torch.func.grad(silo.loss)(weights)


@pytest.mark.slow
@pytest.mark.parametrize("method", [ByBackward, ByGrad])
def test_plain_gradient_descent_reaches_the_pooled_fit(method):
    scores = fedbench.run(small_benchmark(rounds=150, trials=1), method, repeats=2).scores
    losses = scores.query("metric == 'log_loss'").set_index("arm")["value"]
    np.testing.assert_allclose(losses["federated"], losses["centralized"], atol=1e-5)


@pytest.fixture(params=["logistic", "standardized", "network"])
def silo(request):
    if request.param == "logistic":
        experiment = small_benchmark().experiment(0)
    else:
        registries = fedbench.spc_synthetic(size=0.02)
        experiment = registries.experiment(0) if request.param == "network" else linear_experiment(registries, None, 0)
    name, learner = next(iter(experiment.silos)), experiment.learner
    rows = SplitData(Draw(experiment, np.arange(1)), torch.tensor(0), "", None).training(Member((name,)))
    site = Site(name, rows, FedAvg(), learner, experiment.budget, Random(torch.tensor(0), (0,)))
    survey = surveyed(learner, FedAvg(), lambda *earlier: learner.survey(rows, *earlier))
    return SiteSilo(site, Setup(len(rows), survey), None)


def test_gradients_equal_finite_differences_of_the_kernels(silo):
    start = silo.model.initial_weights(silo.random)
    weights = start + 0.1 * silo.random.about("at").normal(len(start))
    direction = 1e-6 * silo.random.about("along").normal(len(start))
    functions = [
        silo.loss,
        lambda at: silo.model.predict(at, silo.rows).tanh().mean(),
        lambda at: (silo.loss(at) - silo.loss(start)) ** 2,
    ]
    if hasattr(silo.model, "solve"):
        functions.append(lambda at: sum(part.square().sum() for part in silo.derivatives(at)))
    for function in functions:
        change = float(function(weights + direction) - function(weights - direction)) / 2
        leaf = weights.clone().requires_grad_()
        function(leaf).backward()
        for gradient in (leaf.grad, torch.func.grad(function)(weights)):
            assert float(gradient @ direction) == pytest.approx(change, rel=1e-4)


def test_a_gradient_through_training_is_refused_and_never_zero(silo):
    weights = silo.model.initial_weights(silo.random)
    with pytest.raises(fedbench.FedbenchError, match="cannot take a gradient through"):
        silo.loss(silo.train(weights.clone().requires_grad_())).backward()
    with pytest.raises(fedbench.FedbenchError, match="cannot take a gradient through"):
        torch.func.grad(lambda at: silo.loss(silo.train(at)))(weights)
