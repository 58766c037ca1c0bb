"""The four heart hospitals: under FLamby's protocol (Ogier du Terrail et al. 2022), and each with its own columns."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedbench.columns import Column
from fedbench.core import Budget, Federation, Silo, Strategy
from fedbench.datasets.heart import complete, mixed
from fedbench.engine import arms
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.scores import CENTRALIZED, LOCAL, Series
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.engine.tables.design import Task
from fedbench.engine.tables.experiment import Experiment
from fedbench.engine.tables.features import Encode
from fedbench.engine.tables.splits import RepeatedSplits, Split
from fedbench.learners.mlp import Mlp
from fedbench.learners.seeded_logistic import SeededLogistic
from fedbench.metrics.intervals import Bootstrap, ResampledT
from fedbench.randomness import Random
from fedbench.strategies.fedavg import FedAvg

MIXED_TEST_SHARE = 0.3
ALONE_BUDGET = Budget(rounds=1, steps=1, epochs=50, batch_size=4, rate=0.001, trials=1)
"""FLamby's, for local and pooled training."""
# FLamby has no penalty. This one is too small to matter to gradient steps, and keeps exact fits finite.
PENALTY = 1e-3
METRICS = (
    *("auc", "ap", "accuracy", "brier", "calibration_slope", "calibration_intercept", "prevalence"),
    *(f"net_benefit_{percent}" for percent in (10, 20, 30, 50)),
    "log_loss",
)


@dataclass(frozen=True)
class FlambySplit:
    """The same training rows in every repeat."""

    resample: bool = True
    """Each repeat scores a bootstrap resample of the test rows, within each class. Otherwise, it scores them all."""

    def train_size(self, patients: int) -> int:
        return math.floor(complete.TRAIN_SHARE * patients)

    def draw(
        self, silo: str, labels: np.ndarray, seed: int, repeats: np.ndarray, patients: np.ndarray | None = None
    ) -> Split:
        train, test = self.sides(silo, labels)
        tests = [self._resampled(test, labels, Random(torch.tensor(repeat), (seed, silo))) for repeat in repeats]
        return Split(np.tile(train, (len(repeats), 1)), np.stack(tests))

    def sides(self, silo: str, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return complete.flamby_split(silo, labels)

    def _resampled(self, test: np.ndarray, labels: np.ndarray, random: Random) -> np.ndarray:
        if not self.resample:
            return test
        # Within classes, because Switzerland's one negative patient would be missing from a third of the resamples.
        classes = {label: test[labels[test] == label] for label in (0, 1)}
        draws = {label: random.about("bootstrap", label).uniform(len(rows)).numpy() for label, rows in classes.items()}
        return np.concatenate([rows[(draws[label] * len(rows)).astype(int)] for label, rows in classes.items()])


@dataclass(frozen=True)
class AdamAlone(Strategy):
    """One call of `train`, in which Adam turns each gradient into the direction to step along."""

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        first, second, step = torch.zeros_like(weights), torch.zeros_like(weights), 0

        def adam(current: Tensor, gradient: Tensor) -> Tensor:
            nonlocal first, second, step
            first, second, step = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2, step + 1
            return first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + 1e-8)

        return silo.train(weights, adam)

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        yield fed.mean(fed.ask(self.local, fed.initial_weights))


@dataclass(frozen=True, kw_only=True)
class FlambyHeart(TabularBenchmark):
    """Each hospital standardizes by its own training rows, and centralized training by the pooled ones."""

    def experiment(self, seed: int, method: Method | None = None) -> Experiment:
        return self.standardized(super().experiment(seed, method), pooled_training=False, pooled_tests=False)

    def standardized(self, experiment: Experiment, *, pooled_training: bool, pooled_tests: bool) -> Experiment:
        """The same experiment, with training rows and test rows each on their hospital's scale or the pooled one."""
        plain = super().experiment(experiment.seed).tables
        training = {silo: complete.flamby_split(silo, labels)[0] for silo, labels in experiment.labels.items()}
        everyone = np.concatenate([plain[silo][training[silo]] for silo in sorted(plain)])
        tables = {}
        for silo, rows in training.items():
            own = plain[silo][rows]
            tables[silo] = _standardize(plain[silo], everyone if pooled_tests else own)
            tables[silo][rows] = _standardize(own, everyone if pooled_training else own)
        return dataclasses.replace(experiment, tables=tables)

    def train_references(self, experiment: Experiment, options: Options, identity: object) -> dict[Series, np.ndarray]:
        if self.model:
            return super().train_references(experiment, options, identity)
        separate = dataclasses.replace(experiment, budget=ALONE_BUDGET)
        together = self.standardized(separate, pooled_training=True, pooled_tests=True)
        local, centralized = tuple(map(arms.local, self.silos)), (arms.centralized(self.silos),)
        return {
            series: self.side_by_side(data, [Task((self.alone,), memberships)], options, identity)
            for series, data, memberships in ((LOCAL, separate, local), (CENTRALIZED, together, centralized))
        }


def _standardize(values: np.ndarray, training: np.ndarray) -> np.ndarray:
    return (values - training.mean(0)) / (training.std(0, ddof=1) + 1e-9)


def flamby_columns(patient: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """13 columns: chest pain and the resting ECG are one-hot, without their first level."""
    numbers = {column.name: patient[column.name] for column in complete.COLUMNS if not column.levels}
    return numbers | {
        f"{column.name}_{level}": patient[column.name] == level
        for column in complete.COLUMNS
        for level in range(1, len(column.levels))
    }


def _logistic(columns: tuple[Column, ...], encode: Encode) -> SeededLogistic:
    return SeededLogistic(len(columns), PENALTY)


HEART = FlambyHeart(
    name="heart",
    version=1,
    title="Heart disease, 4 hospitals, FLamby's protocol",
    load=complete.load,
    splits=FlambySplit(),
    features=flamby_columns,
    learner=_logistic,
    alone=AdamAlone(),
    base_rate=True,
    offers=frozenset({"convex", "tabular"}),
    # Ten times FLamby's default rate, at which FedAvg stops far short of the pooled fit.
    budget=Budget(rounds=15, steps=100, batch_size=4, rate=0.01, server_rate=0.03),
    metrics=METRICS,
    uncertainty=Bootstrap(description="percentile intervals over training seeds and a bootstrap of the test patients"),
    repeats=200,
    verified_repeats=10,
    chunk=200,
)
HEART_MIXED = TabularBenchmark(
    name="heart-mixed",
    version=1,
    title="Heart disease, 4 hospitals with their own columns",
    load=mixed.load,
    splits=RepeatedSplits(MIXED_TEST_SHARE),
    learner=lambda columns, encode: Mlp(columns, penalty=5.0),
    alone=FedAvg(),
    base_rate=True,
    offers=frozenset({"tabular", "embedding"}),
    budget=Budget(rounds=20, steps=8, rate=0.01, server_rate=0.03, trials=1),
    metrics=METRICS,
    uncertainty=ResampledT(MIXED_TEST_SHARE),
    repeats=100,
    verified_repeats=20,
    reference_trials=6,
    chunk=50,
)
