"""FLamby's accuracies on Fed-Heart-Disease, with its methods at its settings, on the whole test set."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from torch import Tensor

from fedbench.benchmarks.heart import ALONE_BUDGET, FlambyHeart, FlambySplit
from fedbench.core import Budget, Federation, Strategy
from fedbench.datasets.heart.complete import flamby_split
from fedbench.engine import arms
from fedbench.engine.options import Options
from fedbench.engine.tables.chunks import run_tasks
from fedbench.engine.tables.design import Task
from fedbench.engine.tables.experiment import Experiment
from fedbench.engine.tables.holding import TableEngine
from fedbench.errors import FedbenchError
from fedbench.report.figures import COLOURS, figure
from fedbench.report.numbers import fixed
from fedbench.report.page import Block, Picture
from fedbench.reproductions.base import COMPARISON_COLUMNS, Reproduction, Request
from fedbench.strategies.cyclic import Cyclic
from fedbench.strategies.fedavg import FedAvg
from fedbench.strategies.fedopt import FedAdam, FedYogi
from fedbench.strategies.fedprox import FedProx
from fedbench.strategies.scaffold import Scaffold

SEEDS = 5
CHUNK = 100
LEAST_TOLERANCE = 0.03
POOLED, BASE_RATE = "pooled", "base-rate"
POOLED_TEST, HOSPITALS = "pooled test set", "mean over hospitals"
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


@dataclass(frozen=True)
class FlambyCyclic(FedAvg):
    """What FLamby's class computes: in each round one hospital trains its own copy, and the first copy is scored."""

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        copies = dict.fromkeys(fed.sizes, fed.initial_weights)
        for round in range(fed.rounds):
            cycle, turn = divmod(round, len(copies))
            silo = fed.shuffled(cycle)[turn]
            copies[silo] = fed.ask(self.local, copies[silo], silos=[silo])[silo]
            yield copies["cleveland"]


IN_RANDOM_ORDER = (FlambyCyclic(pace=0.01), Cyclic(pace=0.01))


class Published(NamedTuple):
    mean: float = np.nan
    sd: float = np.nan

    @property
    def tolerance(self) -> float:
        return max(LEAST_TOLERANCE, 2 * self.sd)


_PUBLISHED = {
    POOLED: ((0.795, 0.003), (0.735, 0.003)),
    "fedavg": ((0.748, 0.027), (0.685, 0.028)),
    "fedprox": ((0.748, 0.027), (0.685, 0.028)),
    "scaffold": ((0.748, 0.027), (0.684, 0.028)),
    "fedadam": ((0.779, 0.015), (0.726, 0.014)),
    "fedyogi": ((0.779, 0.015), (0.731, 0.013)),
    "flamby-cyclic": ((0.785, 0.012), (0.718, 0.029)),
}
PUBLISHED = {
    (method, column): Published(*pair)
    for method, pairs in _PUBLISHED.items()
    for column, pair in zip((POOLED_TEST, HOSPITALS), pairs, strict=True)
}

Accuracies = dict[tuple[str, str], np.ndarray]
"""Each seed's accuracy, by method and column."""


def compute(benchmark: FlambyHeart, options: Options) -> Accuracies:
    """As in FLamby, every model is scored twice: with the test rows on the pooled scale, and on each hospital's."""
    silos = benchmark.silos
    whole = dataclasses.replace(benchmark.experiment(options.seed), splits=FlambySplit(resample=False))
    patients = [len(flamby_split(silo, whole.labels[silo])[1]) for silo in silos]
    accuracies: Accuracies = {}
    for column, weights in ((POOLED_TEST, patients), (HOSPITALS, None)):
        pooled, federated = (
            benchmark.standardized(
                dataclasses.replace(whole, budget=budget), pooled_training=together, pooled_tests=column == POOLED_TEST
            )
            for together, budget in ((True, ALONE_BUDGET), (False, BUDGET))
        )
        by_silo = {POOLED: _batched(benchmark.alone, arms.centralized(silos), pooled, options)}
        by_silo |= {one.name: _batched(one, arms.federated(silos), federated, options) for one in METHODS}
        by_silo |= {one.name: _one_by_one(one, arms.federated(silos), federated, options) for one in IN_RANDOM_ORDER}
        by_silo[BASE_RATE] = benchmark.score_base_rate(whole, options.repeats, ["accuracy"])
        accuracies |= {(name, column): np.average(part[:, :, 0], 1, weights) for name, part in by_silo.items()}
    return accuracies


def _batched(method: Strategy, arm: arms.Arm, experiment: Experiment, options: Options) -> np.ndarray:
    return run_tasks(experiment, [Task((method,), (arm,))], ["accuracy"], options, CHUNK)[0].values


def _one_by_one(method: Strategy, arm: arms.Arm, experiment: Experiment, options: Options) -> np.ndarray:
    """Repeats under one seed share their order of hospitals, so here each repeat gets a seed of its own."""
    seeded = (dataclasses.replace(experiment, seed=options.seed + repeat) for repeat in options.repeats)
    task = Task((method,), (arm,))
    return np.concatenate([task.evaluate(TableEngine(one, ["accuracy"]), np.arange(1)).values for one in seeded])


def reproduce(request: Request, folder: Path) -> Reproduction:
    if request.figure is not None:
        raise FedbenchError("heart has one table to reproduce. Leave out --figure.")
    options = request.options(SEEDS)
    accuracies = compute(cast(FlambyHeart, request.benchmark), options)
    cells = [
        ("accuracy", *key, PUBLISHED.get(key, Published()).mean, seeds.mean()) for key, seeds in accuracies.items()
    ]
    title = f"{request.benchmark.title}: accuracy over {len(options.repeats):,} seeds"
    _draw(folder / "accuracy.png", title, accuracies)
    blocks: list[Block] = [
        Picture(folder / "accuracy.png", "Means, with bars of one SD over seeds. The grey band is the tolerance."),
        "Both columns hold the same test patients: standardized by the pooled training rows in the first, and by their "
        "own hospital's in the second. base-rate guesses the commoner class of each hospital's training rows.",
    ]
    reason = request.why_no_verdict(SEEDS)
    matches, verdict = (None, reason) if reason else judge(accuracies)
    comparison = pd.DataFrame(cells, columns=COMPARISON_COLUMNS)
    return Reproduction(title, comparison, _summary(accuracies), matches, f"{verdict} {CYCLIC_NOTE}", blocks)


def judge(accuracies: Accuracies) -> tuple[bool, str]:
    misses = {key: abs(accuracies[key].mean() - known.mean) for key, known in PUBLISHED.items()}
    rule = f"{LEAST_TOLERANCE}, or two published SDs if that is more"
    if failed := [", ".join(key) for key, miss in misses.items() if not miss <= PUBLISHED[key].tolerance]:
        return False, f"Not reproduced. These differ by more than {rule}: {'; '.join(failed)}."
    largest = f"The largest difference is {max(misses.values()):.3f}."
    return True, f"Reproduced: all {len(misses)} published figures are within {rule}. {largest}"


def _summary(accuracies: Accuracies) -> pd.DataFrame:
    rows: dict[str, dict[str, str]] = {}
    for (method, column), seeds in accuracies.items():
        known = PUBLISHED.get((method, column))
        row = rows.setdefault(method, {"method": method})
        row[f"{column}: published"] = f"{known.mean:.3f} ± {known.sd:.3f}" if known else ""
        row[f"{column}: obtained"] = fixed(seeds.mean(), 3) + (f" ± {seeds.std(ddof=1):.3f}" if len(seeds) > 1 else "")
    return pd.DataFrame(rows.values())


def _draw(path: Path, title: str, accuracies: Accuracies) -> None:
    with figure(path, title, (8, 3.6), synthetic=False) as canvas:
        for plot, column in zip(canvas.subplots(1, 2, sharey=True), (POOLED_TEST, HOSPITALS), strict=True):
            rows = np.arange(len(_PUBLISHED))
            known = [PUBLISHED[method, column] for method in _PUBLISHED]
            (means, sds), reach = np.array(known).T, np.array([one.tolerance for one in known])
            ours = np.array([accuracies[method, column] for method in _PUBLISHED])
            spread = ours.std(1, ddof=1) if ours.shape[1] > 1 else None
            plot.barh(rows, 2 * reach, 0.7, means - reach, color="#eeeeee")
            plot.errorbar(means, rows - 0.14, xerr=sds, fmt="s", color=COLOURS[6], label="published")
            plot.errorbar(ours.mean(1), rows + 0.14, xerr=spread, fmt="o", color=COLOURS[0], label="obtained")
            plot.axvline(accuracies[BASE_RATE, column].mean(), color=COLOURS[1], linestyle=":", label=BASE_RATE)
            plot.set_yticks(rows, list(_PUBLISHED))
            plot.set(title=column, xlabel="accuracy", xlim=(0.6, 0.85), ylim=(len(rows) - 0.5, -0.5))
        canvas.legend(*plot.get_legend_handles_labels(), loc="outside lower center", ncols=3)
