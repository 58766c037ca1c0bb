"""The leak check on torch datasets of every outcome: honest methods pass, and looking up the test targets does not."""

from dataclasses import replace

import pytest
import torch
from torch.utils.data import TensorDataset

import fedbench
from fedbench.engine.methods import Method
from fedbench.leaderboard.leaks import require_no_leak
from fedbench.strategies import FedAvg, FedProx

BUDGET = fedbench.Budget(rounds=3, steps=2, rate=0.05, batch_size=8, trials=1)
TARGETS = {
    "binary": lambda x: x[:, 0] > 0,
    "classes": lambda x: x.argmax(1),
    "labels": lambda x: (x > 0).float(),
    "number": lambda x: 50 + x[:, 0],
    "survival": lambda x: torch.stack([(-x[:, 0]).exp(), torch.ones(len(x))], 1),
    "segmentation": lambda x: (x[:, 0] > 0).long(),
}
ANSWERS = {
    "classes": lambda y: torch.nn.functional.one_hot(y, 3),
    "survival": lambda y: -y[:, 0].log(),
    "segmentation": lambda y: torch.stack([1 - y, y], 1),
}


def benchmark_of(kind, model=None):
    generator = torch.Generator().manual_seed(0)

    def items(count, side):
        x = torch.randn(count, 3, *([side, side] if kind == "segmentation" else []), generator=generator)
        return TensorDataset(x, TARGETS[kind](x))

    def network(inputs, outputs):
        return torch.nn.Conv2d(3, outputs, 1) if kind == "segmentation" else torch.nn.Linear(3, outputs)

    # Masks are trained on crops, and one silo only tests.
    silos = {"north": (items(24, 4), items(24, 6)), "south": (items(24, 4), items(24, 6)), "far": (None, items(24, 6))}
    return fedbench.federation(silos, model=model or network, outcome=kind, budget=BUDGET)


def looking_up(kind):
    class Looker(FedAvg):
        def predict(self, model, weights, rows):
            outputs, truth = model.predict(weights, rows), replace(rows, labelled=True).read()[1]
            return outputs + 30 * ANSWERS.get(kind, lambda y: y)(truth).reshape(outputs.shape)

    return Looker()


def check(benchmark, strategy):
    return require_no_leak(benchmark, Method(strategy), strategy)


@pytest.mark.slow
@pytest.mark.parametrize("kind", TARGETS)
def test_only_a_method_that_looks_up_the_test_targets_is_rejected(kind):
    benchmark = benchmark_of(kind)
    assert check(benchmark, FedAvg())
    with pytest.raises(fedbench.Rejected, match="knows the outcome without learning it"):
        check(benchmark, looking_up(kind))


def test_what_a_pretrained_network_knows_is_not_held_against_the_method():
    def pretrained(inputs, outputs):
        layer = torch.nn.Linear(3, outputs)
        layer.weight.data = torch.tensor([[9.0, 0, 0]])
        return layer

    assert check(benchmark_of("binary", pretrained), FedProx())
