import dataclasses

import numpy as np
import pytest
import torch
from scipy.special import expit

from fedbench import strategies
from fedbench.benchmarks.spc import spc_synthetic
from fedbench.core import GradientStrategy, Training
from fedbench.engine import arms
from fedbench.engine.evaluation import Evaluator
from fedbench.engine.experiment import Draw
from fedbench.engine.local import predictions
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.learners import mlp_network
from fedbench.learners.mlp import class_weights
from fedbench.strategies import FedAvg, FedProx, Lf2lDistill
from fedbench.utils.errors import FedbenchError
from fedbench.utils.randomness import Random
from tests.synthetic import finished, scores_of

GRADIENT_METHODS = [
    name
    for name in strategies.summaries()
    if issubclass(kind := strategies.built_in(name), GradientStrategy) and "network" not in kind.needs
]
RANDOM = Random(torch.tensor(0), (0,))


def federated_logits(strategy, experiment, repeats):
    ended = finished(strategy, arms.federated(list(experiment.silos)), experiment, repeats)
    assert ended.looped_because is None
    return np.hstack(list(ended.scores.values()))


@pytest.fixture(scope="module")
def seer(small, rows_of):
    """A model without dropout, its rows, and weights at which half the ReLUs are off."""
    experiment = small.experiment(0)
    learner, rows = (
        dataclasses.replace(experiment.learner, dropout=0.0),
        rows_of(experiment.silos["seer"].values, experiment.targets["seer"]),
    )
    model = learner.model(FedAvg(), learner.survey(rows), len(rows))
    return model, rows, 0.5 * RANDOM.normal(len(model.head))


@pytest.mark.parametrize("strategy", [FedProx(), Lf2lDistill()], ids=lambda strategy: strategy.name)
def test_the_kernels_agree_with_torch_and_its_autograd(small, strategy):
    compiled = small.experiment(0)
    in_torch = dataclasses.replace(compiled, learner=dataclasses.replace(compiled.learner, device="cpu"))
    expected = federated_logits(strategy, in_torch, [0, 1])
    np.testing.assert_allclose(federated_logits(strategy, compiled, [0, 1]), expected, rtol=0, atol=1e-10)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_gives_the_result_of_the_cpu(small):
    on_gpu = small.on_device("cuda").experiment(0)
    on_cpu = dataclasses.replace(on_gpu, learner=dataclasses.replace(on_gpu.learner, device="cpu"))
    found, expected = (federated_logits(Lf2lDistill(), one, [0, 1]) for one in (on_gpu, on_cpu))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-8)


def test_the_torch_network_stays_on_the_device_of_its_rows(seer):
    model, rows, weights = seer
    inputs, keep = model.encoding.inputs(rows.x.to("meta")), torch.ones(len(rows), 12)
    gradient = torch.func.grad(lambda at: mlp_network.forward(at, inputs, keep)[0].sum())(weights.to("meta"))
    assert (gradient.device.type, gradient.shape) == ("meta", weights.shape)


def gradients_met(model, rows, weights, steps, batch_size):
    met = []

    def note(current, gradient):
        met.append(gradient)
        return torch.zeros_like(gradient)

    model.train(weights, rows, Training(steps, batch_size, 0.01, 0, 1, RANDOM, {}, note))
    return torch.stack(met)


def test_training_follows_the_slope_of_the_reported_loss(seer):
    model, rows, weights = seer
    direction = RANDOM.about("direction").normal(len(weights)) * 1e-7
    rise = (model.loss(weights + direction, rows) - model.loss(weights - direction, rows)) / 2
    assert float(gradients_met(model, rows, weights, 1, None)[0] @ direction / rise) == pytest.approx(1, abs=1e-5)


def test_minibatches_drawn_by_class_weight_are_unbiased(seer):
    whole, sampled = gradients_met(*seer, 1, None)[0], gradients_met(*seer, 400, 256)
    assert ((sampled.mean(0) - whole).abs() <= 5 * sampled.std(0) / 400**0.5 + 1e-6).all()


def test_class_weights_are_one_over_the_effective_number():
    effective = np.array([sum(0.999**k for k in range(count)) for count in (950, 50)])
    weights = class_weights(torch.tensor(50.0, dtype=torch.float64), 1000).numpy()
    assert weights[1] / weights[0] == pytest.approx(effective[0] / effective[1])
    assert weights @ [950, 50] == pytest.approx(1000)


def test_risks_are_calibrated_despite_the_class_weights():
    experiment = spc_synthetic(size=0.3).experiment(0)
    metrics = ["calibration_intercept", "calibration_slope"]
    scores = scores_of(FedAvg(), arms.local("seer"), experiment, [0, 1], metrics)
    # Without the correction, the intercept would be near -2.3.
    np.testing.assert_allclose(scores.mean((0, 1)), [0, 1], atol=0.2)


@pytest.mark.parametrize("name", [*GRADIENT_METHODS, "ensemble"])
def test_each_method_learns_and_batching_changes_nothing(small, name):
    strategy, experiment = strategies.built_in(name)(), small.experiment(0)
    together = federated_logits(strategy, experiment, [0, 1, 2])
    np.testing.assert_allclose(federated_logits(strategy, experiment, [2])[0], together[2], rtol=0, atol=1e-11)
    tested = Draw(experiment, np.arange(3)).split("seer").test[2]
    assert np.corrcoef(together[2, -len(tested) :], small.dataset.true_risk["seer"][tested])[0, 1] > 0.3


def test_chunks_change_no_score(small):
    one, other = (
        Evaluator(small).run_method(Method(strategies.Lf2l()), Options(range(3), 0, chunk=chunk, resume=False))
        for chunk in (2, 3)
    )
    for series, values in one.scores.values.items():
        np.testing.assert_allclose(values, other.scores.values[series], rtol=0, atol=1e-9)


def test_equal_patients_tie_exactly(seer, rows_of):
    model, rows, weights = seer
    assert len(model.predict(weights, rows_of(rows.table[[7] * 131].numpy())).unique()) == 1


def test_a_free_rider_that_lacks_columns_gets_sensible_risks(small):
    experiment = dataclasses.replace(small.experiment(0), budget=spc_synthetic().budget)
    draw = Draw(experiment, np.arange(1))
    risks = expit(predictions(FedAvg(), [arms.free_riding("taiwan", small.silos)], experiment, draw.repeats)[0][0])
    true = small.dataset.true_risk["taiwan"][draw.split("taiwan").test[0]]
    assert np.corrcoef(risks, true)[0, 1] > 0.5
    assert 0.5 < risks.mean() / true.mean() < 2


def test_privacy_is_refused_and_so_are_misshapen_weights(small, seer):
    assert "privacy" in small.unsuited(Method(FedAvg(epsilon=1.0)))
    model, rows, weights = seer
    with pytest.raises(FedbenchError, match="shape"):
        model.predict(weights[:-1], rows)
