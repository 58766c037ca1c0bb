"""FLamby's accuracies on Fed-Heart-Disease, with its methods at its settings, on the whole test set."""

import dataclasses
from pathlib import Path
from typing import cast

import numpy as np

from fedbench.benchmarks.heart import ALONE_BUDGET, Standardized
from fedbench.core import Budget, Strategy
from fedbench.datasets.heart.complete import flamby_split
from fedbench.designs.published import PublishedSplit
from fedbench.engine import arms
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.executor import run_tasks
from fedbench.engine.experiment import Experiment
from fedbench.engine.local import LocalEngine
from fedbench.engine.options import Options
from fedbench.engine.tasks import Task
from fedbench.references.fixed import BaseRate
from fedbench.reproductions.base import Reproduction, ReproductionRequest
from fedbench.reproductions.flamby import (
    BASE_RATE,
    POOLED,
    POOLED_TEST,
    SEEDS,
    BySeed,
    FlambyCyclic,
    compared,
    figures_of,
)
from fedbench.strategies.cyclic import Cyclic
from fedbench.strategies.fedavg import FedAvg
from fedbench.strategies.fedopt import FedAdam, FedYogi
from fedbench.strategies.fedprox import FedProx
from fedbench.strategies.scaffold import Scaffold
from fedbench.utils.errors import FedbenchError

CHUNK = 100
HOSPITALS = "mean over hospitals"
# At a rate of 1, a strategy's pace is its learning rate.
BUDGET = Budget(rounds=15, steps=100, batch_size=4, rate=1.0, server_rate=0.01, trials=1)
METHODS: tuple[Strategy, ...] = (
    FedAvg(pace=0.001),
    FedProx(pace=0.001, mu=0.01),
    Scaffold(pace=0.001),
    FedAdam(pace=0.01, beta2=0.999, tau=1e-8),
    FedYogi(pace=0.003162, beta2=0.999, tau=1e-8),
)
CYCLIC_NOTE = (
    "FLamby's cyclic never passes the model on, and scores Cleveland's copy. flamby-cyclic does the same, and is what "
    "the published figure is set against. cyclic is the method itself, at the same rate."
)
IN_RANDOM_ORDER = (FlambyCyclic(pace=0.01, first="cleveland"), Cyclic(pace=0.01))
_PUBLISHED = {
    POOLED: ((0.795, 0.003), (0.735, 0.003)),
    "fedavg": ((0.748, 0.027), (0.685, 0.028)),
    "fedprox": ((0.748, 0.027), (0.685, 0.028)),
    "scaffold": ((0.748, 0.027), (0.684, 0.028)),
    "fedadam": ((0.779, 0.015), (0.726, 0.014)),
    "fedyogi": ((0.779, 0.015), (0.731, 0.013)),
    "flamby-cyclic": ((0.785, 0.012), (0.718, 0.029)),
}
PUBLISHED = figures_of(_PUBLISHED, (POOLED_TEST, HOSPITALS))


def compute(benchmark: Benchmark, options: Options) -> BySeed:
    """Return each model's accuracies.

    As in FLamby, every model is scored twice: with the test rows on the pooled scale, and on each hospital's.
    """
    silos = benchmark.silos
    plain = dataclasses.replace(
        benchmark, design=dataclasses.replace(cast(PublishedSplit, benchmark.design), bootstrap=False)
    )
    whole = plain.experiment(options.seed)
    patients = [len(flamby_split(silo, whole.targets[silo])[1]) for silo in silos]
    accuracies: BySeed = {}
    for column, weights in ((POOLED_TEST, patients), (HOSPITALS, None)):
        pooled, federated = (
            Standardized(together, column == POOLED_TEST).of(plain.with_budget(budget)).experiment(options.seed)
            for together, budget in ((True, ALONE_BUDGET), (False, BUDGET))
        )
        by_silo = {POOLED: _batched(benchmark.model.alone, arms.centralized(silos), pooled, options)}
        by_silo |= {one.name: _batched(one, arms.federated(silos), federated, options) for one in METHODS}
        by_silo |= {one.name: _one_by_one(one, arms.federated(silos), federated, options) for one in IN_RANDOM_ORDER}
        by_silo[BASE_RATE] = BaseRate().scores(whole, options.repeats, ["accuracy"])
        accuracies |= {(name, column): np.average(part[:, :, 0], 1, weights) for name, part in by_silo.items()}
    return accuracies


def _batched(method: Strategy, arm: arms.Arm, experiment: Experiment, options: Options) -> np.ndarray:
    return run_tasks(experiment, [Task((method,), (arm,))], ["accuracy"], options, CHUNK)[0].values


def _one_by_one(method: Strategy, arm: arms.Arm, experiment: Experiment, options: Options) -> np.ndarray:
    """Repeats under one seed share their order of hospitals, so here each repeat gets a seed of its own."""
    seeded = (dataclasses.replace(experiment, seed=options.seed + repeat) for repeat in options.repeats)
    task = Task((method,), (arm,))
    return np.concatenate([task.evaluate(LocalEngine(one, ["accuracy"]), np.arange(1)).values for one in seeded])


def reproduce(request: ReproductionRequest, folder: Path) -> Reproduction:
    if request.figure is not None:
        raise FedbenchError("heart has one table to reproduce. Leave out --figure.")
    accuracies = compute(request.benchmark, request.options(SEEDS))
    columns = (
        "Both columns hold the same test patients: standardized by the pooled training rows in the first, and by their "
        "own hospital's in the second. base-rate guesses the commoner class of each hospital's training rows."
    )
    return compared(request, folder, "accuracy", accuracies, PUBLISHED, (CYCLIC_NOTE, columns))
