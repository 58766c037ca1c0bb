"""Tables and datasets whose label is an interaction, and networks to learn it."""

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedbench
from fedbench.models.choice import ModelChoice
from tests.outcomes.support import dataset_of

NETWORK = """
from torch import nn


def model(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, outputs))
"""
FEDERATION = f"""
import torch
from torch.utils.data import TensorDataset

import fedbench
{NETWORK}

def patients(size, seed):
    x = torch.randn(size, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x.prod(1) > 0)


silos = {{"north": (patients(90, 0), patients(40, 1)), "south": (patients(70, 2), patients(30, 3))}}
budget = fedbench.Budget(rounds=2, steps=8, rate=0.03, batch_size=16, trials=1)
fedbench.federation(silos, model=model, budget=budget, seeds=2, synthetic=True)
"""


def model(inputs, outputs, dropout=0.1):
    layers = nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, outputs)
    return nn.Sequential(*layers)


def without_dropout(inputs, outputs):
    return model(inputs, outputs, 0.0)


def patients(size, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(size, 3))
    return x, (5 * x[:, 0] * x[:, 1] > random.logistic(size=size)).astype(int)


def table(sizes=(300, 200)):
    frames = {}
    for number, size in enumerate(sizes):
        x, y = patients(size, number)
        frames[f"site{number}"] = pd.DataFrame(x * [10, 1, 100] + [60, 7, 0], columns=list("abc")).assign(label=y)
    return dataset_of(frames, None, list("abc"))


def on_table(network=model, dataset=None, **budget):
    benchmark = fedbench.federation(dataset or table()).with_model(ModelChoice.of(network))
    return benchmark.with_budget(**budget)


def tensors(size, seed):
    x, y = patients(size, seed)
    return TensorDataset(torch.from_numpy(x).float(), torch.from_numpy(y))


def datasets(sizes=(300, 200)):
    return {f"site{number}": (tensors(size, number), tensors(100, 50 + number)) for number, size in enumerate(sizes)}


def mean_by_arm(result, metric="auc"):
    scores = result.scores
    return scores[scores["metric"] == metric].groupby("arm", observed=True)["value"].mean()
