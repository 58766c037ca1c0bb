"""The compiled MLP of any outcome, against the torch network that defines it."""

import numpy as np
import pytest
import torch

from fedbench.columns import Column
from fedbench.core import Training
from fedbench.learners import encoding, mlp_network
from fedbench.learners.descent import minibatches
from fedbench.learners.plain_mlp import PlainMlp
from fedbench.learners.rows import TableRows
from fedbench.strategies import FedAvg
from fedbench.utils.randomness import Random
from tests.outcomes.support import OUTCOMES, generated

COLUMNS = (Column("age"), Column("stage", "ordinal", ("I", "II", "III")), Column("side", "categorical", ("l", "r")))
RANDOM, PATIENTS, STEPS, PENALTY = Random(torch.tensor(0), (0,)), 150, 3, 5.0


@pytest.mark.parametrize("kind", OUTCOMES)
@pytest.mark.parametrize("batch_size", [None, 70])
def test_predictions_and_each_steps_gradient_with_dropout(kind, batch_size):
    outcome, random = OUTCOMES[kind], np.random.default_rng(0)
    table = np.column_stack([random.normal(60, 9, PATIENTS), *(random.integers(n, size=PATIENTS) for n in (3, 2))])
    table[random.random(table.shape) < 0.1] = np.nan
    targets = torch.from_numpy(outcome.targets(generated(kind, [PATIENTS])[0]["site0"]))
    rows = TableRows(torch.from_numpy(table), torch.from_numpy(random.permutation(PATIENTS)).int(), targets)
    learner = PlainMlp(COLUMNS, PENALTY, outcome=outcome)
    model = learner.model(FedAvg(), learner.survey(rows), PATIENTS)
    inputs = encoding.encoding_of(COLUMNS, encoding.survey(COLUMNS, rows), torch.tensor(1), PATIENTS).inputs(rows.x)
    # Half the ReLUs are off at such weights.
    weights, met = 0.5 * RANDOM.normal(len(model.head)), []

    def note(current, gradient):
        met.append(gradient)
        return torch.zeros_like(gradient)

    training = Training(STEPS, batch_size, 0.01, 0, 1, RANDOM, {}, note)
    model.train(weights, rows, training)
    batches = minibatches(PATIENTS, training) if batch_size else torch.arange(PATIENTS).expand(STEPS, -1)
    keep = (RANDOM.about("dropout").uniform(batches.shape[1] + STEPS, 12) >= 0.2).double() / 0.8

    def loss(at, step):
        batch = batches[step]
        outputs = mlp_network.forward(at, inputs[batch], keep[step : step + len(batch)], outcome.shape)[0]
        first = mlp_network.layers_of(at, inputs.shape[1], outcome.shape).first
        return outcome.loss(outputs, rows.y[batch]) / len(batch) + PENALTY / PATIENTS * first.square().sum() / 2

    expected = [torch.func.grad(loss)(weights, step) for step in range(STEPS)]
    np.testing.assert_allclose(torch.stack(met), torch.stack(expected), rtol=1e-10, atol=1e-10)
    outputs = mlp_network.forward(weights, inputs, None, outcome.shape)[0]
    np.testing.assert_allclose(model.predict(weights, rows), outputs, rtol=0, atol=1e-12)
