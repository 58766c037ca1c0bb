"""Silos, candidates and repeats that train as one batch get the results that they get alone."""

import random

import numpy as np
import pytest
from torch import nn

import fedbench
from fedbench.learners.networks import on_tables, stacked
from tests.networks.support import model, on_table, table


def drawing(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 4), nn.AlphaDropout(0.2), nn.Linear(4, outputs))


class Skipping(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)

    def forward(self, x):
        return super().forward(x) * (random.random() < 0.9)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.inner, self.drop, self.head = nn.Linear(inputs, inputs), nn.Dropout(0.3), nn.Linear(inputs, outputs)

    def forward(self, x):
        x *= 2
        return self.head(self.drop(x + self.drop(self.inner(x).relu_()))).squeeze(1)


def scores(network, method, **options):
    benchmark = on_table(network, table((90, 70, 20)), rounds=2, steps=2, batch_size=32, trials=3)
    return fedbench.run(benchmark, method, references=False, free_riders=1, **options).scores["value"].to_numpy()


@pytest.mark.parametrize(("network", "method", "repeats"), [(model, "fedavg", 2), (Residual, "ditto", 1)])
def test_the_scores_are_those_of_training_one_by_one(network, method, repeats, monkeypatch):
    sizes, train = [], stacked._train
    monkeypatch.setattr(stacked, "_train", lambda jobs: (train(jobs), sizes.append(len(jobs)))[0])
    found = scores(network, method, repeats=repeats)
    # Three candidates at the two silos that fill a batch.
    assert max(sizes) == 6
    monkeypatch.setattr(on_tables, "StackedModel", on_tables.TorchModel)
    np.testing.assert_allclose(found, scores(network, method, repeats=repeats), rtol=1e-8)


@pytest.mark.parametrize("network", [drawing, Skipping])
def test_a_network_that_draws_for_itself_trains_alone(network, monkeypatch):
    found = scores(network, "fedavg", repeats=1)
    monkeypatch.setattr(on_tables, "StackedModel", on_tables.TorchModel)
    np.testing.assert_array_equal(found, scores(network, "fedavg", repeats=1))
