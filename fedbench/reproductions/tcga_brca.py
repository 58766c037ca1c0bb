"""FLamby's concordance indices on Fed-TCGA-BRCA, with its methods at its settings."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from fedbench.benchmarks.heart import AdamAlone
from fedbench.core import Budget, Strategy
from fedbench.designs.published import PublishedSplit
from fedbench.engine import arms
from fedbench.engine.arms import Arm
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.experiment import Draw
from fedbench.engine.local import predictions
from fedbench.engine.options import Options
from fedbench.learners.seeded_logistic import SeededLogistic
from fedbench.metrics.averages import av_h
from fedbench.outcomes.survival import Survival
from fedbench.reproductions.base import Reproduction, ReproductionRequest
from fedbench.reproductions.flamby import POOLED, POOLED_TEST, SEEDS, BySeed, FlambyCyclic, compared, figures_of
from fedbench.strategies.fedavg import FedAvg
from fedbench.strategies.fedopt import FedAdagrad, FedAdam, FedYogi
from fedbench.strategies.fedprox import FedProx
from fedbench.strategies.scaffold import Scaffold
from fedbench.utils.errors import FedbenchError

REGIONS = "mean over regions"
ALONE_BUDGET = Budget(rounds=1, steps=1, epochs=30, batch_size=8, rate=0.1, trials=1)
# At rates of 1, a strategy's paces are its learning rates.
BUDGET = Budget(rounds=5, steps=100, batch_size=8, rate=1.0, server_rate=1.0, trials=1)
METHODS: tuple[Strategy, ...] = (
    FedAvg(pace=0.1),
    FedProx(pace=0.1, mu=0.1),
    Scaffold(pace=0.01),
    FedAdam(pace=0.01, server_pace=0.1, beta2=0.999, tau=1e-8),
    FedYogi(pace=0.01, server_pace=0.1, beta2=0.999, tau=1e-8),
    FedAdagrad(pace=0.01, server_pace=1.0, beta1=0.9, tau=1e-8),
    FlambyCyclic(pace=0.01, first="region-0"),
)
# The mean and SD of the five seeds that FLamby released.
_PUBLISHED = {
    POOLED: ((0.704, 0.114), (0.676, 0.095)),
    "local region-0": ((0.695, 0.043), (0.728, 0.038)),
    "local region-1": ((0.728, 0.048), (0.750, 0.037)),
    "local region-2": ((0.604, 0.031), (0.498, 0.026)),
    "local region-3": ((0.565, 0.070), (0.656, 0.065)),
    "local region-4": ((0.725, 0.035), (0.712, 0.032)),
    "local region-5": ((0.710, 0.005), (0.691, 0.008)),
    "fedavg": ((0.735, 0.175), (0.732, 0.181)),
    "fedprox": ((0.717, 0.162), (0.729, 0.168)),
    "scaffold": ((0.699, 0.035), (0.687, 0.036)),
    "fedadam": ((0.842, 0.017), (0.815, 0.026)),
    "fedyogi": ((0.842, 0.017), (0.815, 0.026)),
    "fedadagrad": ((0.834, 0.007), (0.813, 0.005)),
    "flamby-cyclic": ((0.661, 0.075), (0.658, 0.043)),
}
PUBLISHED = figures_of(_PUBLISHED, (POOLED_TEST, REGIONS))
_NOTES = (
    "On unscaled columns most of these settings barely converge, so seeds lie far apart, and tolerances are wide.",
    "Every model is scored on all six regions, even one that was trained on a single one. As in FLamby's class, "
    "flamby-cyclic never passes the model on, and region 0's copy is scored.",
)


@dataclass(frozen=True)
class _OneRiskSet(Survival):
    """FLamby's pooled training lets patients of different regions be at risk together."""

    def pooled(self, silos: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(silos, 1)


def compute(benchmark: Benchmark, options: Options) -> BySeed:
    silos, outcome, repeats = benchmark.silos, _OneRiskSet(), np.asarray(options.repeats)
    learner, tests = SeededLogistic(len(benchmark.dataset.all_columns), 0.0, outcome=outcome), arms.tests_of(silos)
    changes = {
        "design": dataclasses.replace(cast(PublishedSplit, benchmark.design), bootstrap=False),
        "learner": learner,
        "outcome": outcome,
    }
    whole = dataclasses.replace(benchmark.experiment(options.seed), **changes)  # type: ignore[arg-type]
    runs = {POOLED: (AdamAlone(), arms.centralized(silos), ALONE_BUDGET)}
    runs |= {f"local {silo}": (AdamAlone(), Arm(arms.local(silo).members, tests), ALONE_BUDGET) for silo in silos}
    federated = {method.name: (method, arms.federated(silos), BUDGET) for method in METHODS}
    truths, c_index = list(map(Draw(whole, repeats).truth, tests)), outcome.metric("c_index").compute
    found: BySeed = {}
    for name, (method, arm, budget) in {**runs, **federated}.items():
        outputs = predictions(method, [arm], dataclasses.replace(whole, budget=budget), repeats)
        found[name, POOLED_TEST] = c_index(np.concatenate(outputs, 1), np.concatenate(truths, 1))
        found[name, REGIONS] = av_h(np.stack(list(map(c_index, outputs, truths)), 1))
    return found


def reproduce(request: ReproductionRequest, folder: Path) -> Reproduction:
    if request.figure is not None:
        raise FedbenchError("tcga-brca has one table to reproduce. Leave out --figure.")
    found = compute(request.benchmark, request.options(SEEDS))
    return compared(request, folder, "C-index", found, PUBLISHED, _NOTES)
