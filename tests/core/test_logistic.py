import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import LogisticRegression

from fedbench import FedbenchError
from fedbench.core import Noise, Training
from fedbench.learners.descent import minibatches, private_mean
from fedbench.learners.linear import Linear
from fedbench.learners.rows import TableRows
from fedbench.strategies import FedAvg, OneShot
from fedbench.utils.randomness import Random

RANDOM = Random(torch.tensor(0), (0,))


def rows_of(x, y):
    return TableRows(torch.tensor(x), torch.arange(len(x), dtype=torch.int32), torch.tensor(y, dtype=torch.uint8))


def made_up(seed, size, columns):
    random = np.random.default_rng(seed)
    x = random.normal(size=(size, columns))
    y = (x[:, 0] + random.logistic(size=size) > 0).astype(int)
    y[:2] = 0, 1
    return x * 10.0 ** random.integers(-1, 4, columns), y


def objective(raw, rows):
    logits = raw[0] + rows.x @ raw[1:]
    summed = torch.nn.functional.binary_cross_entropy_with_logits(logits, rows.y, reduction="sum")
    return (summed + raw[1:].square().sum() / 2) / len(rows)


def training(**changes):
    return Training(
        **{"steps": 3, "batch_size": None, "rate": 0.5, "round": 0, "rounds": 1, **changes}, random=RANDOM, memory={}
    )


@given(st.integers(0, 1000), st.integers(60, 900), st.integers(1, 11))
def test_exact_fit_equals_sklearn(seed, size, columns):
    x, y = made_up(seed, size, columns)
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y)
    model, rows = Linear(columns).model(OneShot(), None, size), rows_of(x, y)
    found = model.predict(model.solve(rows, None, None), rows)
    np.testing.assert_allclose(found, expected.decision_function(x), atol=1e-6)


@given(st.integers(0, 1000), st.integers(4, 12))
def test_tiny_separable_samples_reach_a_zero_gradient(seed, size):
    rows = rows_of(*made_up(seed, size, 8))
    weights = Linear(8).model(OneShot(), None, size).solve(rows, None, None)
    assert torch.func.grad(objective)(weights, rows).abs().max() < 1e-4


def test_one_class_gives_the_smoothed_prevalence():
    weights = Linear(2).model(OneShot(), None, 9).solve(rows_of(made_up(0, 9, 2)[0], [0] * 9), None, None)
    assert weights.tolist() == pytest.approx([np.log(0.5 / 9.5), 0, 0])


@given(st.integers(0, 1000), st.integers(1, 7))
def test_whitening_keeps_the_objective_and_its_derivatives(seed, columns):
    rows, learner = rows_of(*made_up(seed, 500, columns)), Linear(columns)
    model = learner.model(FedAvg(), learner.survey(rows), len(rows))
    weights = torch.tensor(np.random.default_rng(seed).normal(size=columns + 1))

    def whitened(at):
        return objective(model.coefficients(at), rows)

    expected = (
        whitened(weights),
        torch.func.grad(whitened)(weights),
        torch.autograd.functional.hessian(whitened, weights),
    )
    torch.testing.assert_close(model.derivatives(weights, rows), expected, rtol=1e-8, atol=1e-10)
    # A quarter of the identity at zero, but for the penalty, is what white means.
    assert torch.linalg.eigvalsh(model.derivatives(0 * weights, rows)[2]).min() == pytest.approx(0.25, abs=1e-3)


@pytest.mark.parametrize("batch_size", [None, 16])
@pytest.mark.parametrize("adjust", [None, lambda weights, gradient: gradient])
def test_training_equals_torch_sgd(batch_size, adjust):
    x, y = made_up(1, 40, 3)
    rows, plan = rows_of(x / x.std(0), y), training(batch_size=batch_size, adjust=adjust)
    weights = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    optimizer, order = torch.optim.SGD([weights], lr=0.5), minibatches(40, plan)
    for batch in [slice(None)] * 3 if order is None else order:
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            weights[0] + rows.x[batch] @ weights[1:], rows.y[batch]
        )
        (loss + weights[1:].square().sum() / 80).backward()
        optimizer.step()
    found = Linear(3).model(OneShot(), None, 40).train(torch.zeros(4, dtype=torch.float64), rows, plan)
    torch.testing.assert_close(found, weights.detach())


def test_private_steps_equal_opacus_without_noise():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    x, y = made_up(2, 50, 3)
    rows = rows_of(x / x.std(0), y)
    layer = torch.nn.Linear(3, 1, dtype=torch.float64)
    torch.nn.init.zeros_(layer.weight), torch.nn.init.zeros_(layer.bias)
    network = GradSampleModule(layer)
    optimizer = DPOptimizer(
        torch.optim.SGD(layer.parameters(), 0.5), noise_multiplier=0, max_grad_norm=0.7, expected_batch_size=50
    )
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(
            network(rows.x.clone().requires_grad_())[:, 0], rows.y
        ).backward()
        optimizer.step()
    model = Linear(3, penalty=0).model(OneShot(), None, 50)
    found = model.train(torch.zeros(4, dtype=torch.float64), rows, training(noise=Noise(1, 0.7, 0)))
    torch.testing.assert_close(found, torch.cat([layer.bias, layer.weight[0]]).detach(), rtol=1e-5, atol=1e-6)


def test_private_noise_and_sampling_have_the_stated_size():
    norms = torch.ones(4000, dtype=torch.float64)
    noise = private_mean(norms, lambda factors: 0 * factors, Noise(0.25, 2.0, 3.0), RANDOM)
    assert float(noise.std()) == pytest.approx(6 / 1000, rel=0.05)
    sampled = private_mean(norms, lambda factors: factors, Noise(0.25, 2.0, 0.0), RANDOM)
    assert float((sampled > 0).double().mean()) == pytest.approx(0.25, abs=0.03)


def test_weights_of_the_wrong_shape_never_reach_a_kernel():
    with pytest.raises(FedbenchError, match=r"shape \(2,\), not \(4,\)"):
        Linear(3).model(OneShot(), None, 9).train(torch.zeros(2), rows_of(*made_up(0, 9, 3)), training())


def test_draws_are_keyed_and_the_same_when_batched():
    def draw(repeat, purpose="a"):
        return Random(repeat, (1,)).about(purpose).normal(2000)

    together = torch.func.vmap(draw)(torch.arange(3))
    assert torch.equal(together[2], draw(torch.tensor(2)))
    independent = np.vstack([together, draw(torch.tensor(0), "b")])
    assert np.abs(np.corrcoef(independent) - np.eye(4)).max() < 0.08
    assert stats.kstest(independent.ravel(), "norm").pvalue > 0.01
