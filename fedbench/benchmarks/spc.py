"""Second primary cancer after lung cancer: the protocol of Lin and Tseng, on two registries with different columns."""

import dataclasses
from functools import partial

import numpy as np

from fedbench.core import Budget
from fedbench.datasets.spc import registries, synthetic
from fedbench.datasets.tabular import TabularDataset
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.engine.tables.splits import RepeatedSplits
from fedbench.learners.mlp import Mlp
from fedbench.metrics.intervals import ResampledT
from fedbench.strategies.fedavg import FedAvg

TEST_SHARE = 0.3


def true_risk(dataset: TabularDataset, silo: str) -> np.ndarray:
    """The generator's own logits. No model can expect to score better."""
    assert dataset.true_risk is not None
    risk = dataset.true_risk[silo]
    # Rounded, so that equal risks tie on every machine.
    return np.round(np.log(risk) - np.log1p(-risk), 9)


SPC = TabularBenchmark(
    name="spc",
    version=1,
    title="Second primary cancer, Taiwan and SEER",
    load=registries.load,
    splits=RepeatedSplits(TEST_SHARE),
    learner=lambda columns, encode: Mlp(columns, penalty=50.0),
    alone=FedAvg(),
    base_rate=True,
    offers=frozenset({"tabular", "embedding"}),
    budget=Budget(rounds=20, steps=10, rate=0.01, batch_size=512, server_rate=0.03, trials=1),
    metrics=(
        *("auc", "ap", "brier", "calibration_slope", "calibration_intercept", "prevalence"),
        *(f"net_benefit_{percent}" for percent in (2, 5, 10, 15)),
        "log_loss",
    ),
    uncertainty=ResampledT(TEST_SHARE),
    repeats=30,
    verified_repeats=5,
    chunk=5,
)
SPC_SYNTHETIC = dataclasses.replace(
    SPC,
    name="spc-synthetic",
    title="Second primary cancer, two synthetic registries",
    load=synthetic.load,
    untrained={"true-risk": true_risk},
    synthetic=True,
)


def spc_synthetic(*, seed: int = 0, size: float = 1.0, overlap: float = 1.0, shift: float = 1.0) -> TabularBenchmark:
    """`spc-synthetic` on other generated data, for experiments. Its runs do not belong on the board."""
    load = partial(synthetic.load, seed=seed, size=size, overlap=overlap, shift=shift)
    return dataclasses.replace(SPC_SYNTHETIC, load=load)
