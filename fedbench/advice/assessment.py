"""The prostate benchmark with one more hospital, on whose held-out patients every option is scored."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedbench.advice.overlap import overlapping
from fedbench.advice.rule import ALONE, ETTALA, FREE_RIDE, JOIN, NOH, PERSONALIZE, TITLES, Verdict, decide
from fedbench.benchmarks.prostate import TEST_SHARE
from fedbench.columns import LABEL
from fedbench.core import Strategy
from fedbench.datasets.prostate.release import COLUMNS
from fedbench.datasets.tabular import TabularDataset
from fedbench.engine.arms import Arm, Member, Target
from fedbench.engine.options import Options
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.engine.tables.chunks import run_tasks
from fedbench.engine.tables.design import Task
from fedbench.engine.tables.experiment import Draw, Experiment
from fedbench.engine.tables.holding import predictions
from fedbench.engine.tables.splits import RepeatedSplits, Split
from fedbench.errors import FedbenchError
from fedbench.metrics.intervals import Interval
from fedbench.strategies.glore import Glore
from fedbench.strategies.one_shot import OneShot
from fedbench.strategies.shrinkage import Shrinkage

HOSPITAL, OTHERS = "hospital", "others"
REPEATS = 100
MIN_PATIENTS, MAX_PATIENTS = 20, 100_000
MIN_GROUP = 5
"""No figure describes fewer patients."""
THRESHOLDS = tuple(range(5, 55, 5))
METRICS = ("brier", "auc", "prevalence", *(f"net_benefit_{percent}" for percent in THRESHOLDS))

STRATEGIES: Mapping[str, Strategy] = {FREE_RIDE: OneShot(), ALONE: OneShot(), JOIN: Glore(), PERSONALIZE: Shrinkage()}
"""With one member, one-shot averaging is that member's exact fit."""
CALCULATORS, LEARNING = (ETTALA, NOH), (ALONE, JOIN, PERSONALIZE)

_SMALLEST_SIZE, _MOST_SIZES = 10, 8
_ROWS_PER_CHUNK = 400_000
# GLORE reaches the pooled fit, to rounding, in about six.
_ROUNDS = 10


@dataclass(frozen=True)
class _HospitalSplits(RepeatedSplits):
    """Only the hospital is split; the others train on all their patients.

    The split is not stratified. That would give training and test rows the same share of cancers, which flatters the
    options that learn that share from the hospital, and hides its uncertainty from the intervals.
    """

    def draw(
        self, silo: str, labels: np.ndarray, seed: int, repeats: np.ndarray, patients: np.ndarray | None = None
    ) -> Split:
        if silo == HOSPITAL:
            return super().draw(silo, np.zeros_like(labels), seed, repeats)
        everyone = np.tile(np.arange(len(labels), dtype=np.int32), (len(repeats), 1))
        return Split(everyone, everyone[:, :0])


def arm(option: str, size: int | None = None) -> Arm:
    """The others are one member, because GLORE gives the pooled fit however they are divided."""
    ours, theirs = Member((HOSPITAL,), size), Member((OTHERS,))
    members = {FREE_RIDE: (theirs,), ALONE: (ours,)}.get(option, (ours, theirs))
    return Arm(members, (Target(HOSPITAL),))


class Assessment:
    def __init__(self, patients: pd.DataFrame, cohorts: TabularBenchmark, seed: int) -> None:
        _check_size(patients)
        self.patients, self.options = patients.reset_index(drop=True), Options(range(REPEATS), seed)
        self.left_out = overlapping(patients, cohorts.dataset)
        if len(self.left_out) == len(cohorts.silos):
            raise FedbenchError("The file has patients of every cohort, so none is left to join. Give one hospital's.")
        self.cohorts = cohorts.dataset.select(*(silo for silo in cohorts.silos if silo not in self.left_out))
        self.names = {silo: f"{card.title} ({silo})" for silo, card in cohorts.dataset.card.silos.items()}
        self.others = pd.concat(self.cohorts.values(), ignore_index=True)
        frames = {HOSPITAL: self.patients, OTHERS: self.others}
        dataset = TabularDataset(self.cohorts.card, frames, dict.fromkeys(frames, COLUMNS))
        splits = _HospitalSplits(TEST_SHARE)
        chunk = min(_ROWS_PER_CHUNK // (len(patients) + len(self.others)) + 1, REPEATS // 2)
        budget = dataclasses.replace(cohorts.budget, rounds=_ROUNDS)
        self.benchmark = dataclasses.replace(cohorts, load=lambda: dataset, splits=splits, budget=budget, chunk=chunk)
        self.sizes = _sizes(splits.train_size(len(patients)))
        """The numbers of training patients on the learning curve. The last is all that are not held out."""

    @cached_property
    def experiment(self) -> Experiment:
        return self.benchmark.experiment(self.options.seed)

    def scores(self, option: str, metric: str, size: int | None = None) -> np.ndarray:
        """One for each repeat."""
        return self._scores[option][:, self.sizes.index(size) if size else -1, METRICS.index(metric)]

    def mean(self, option: str, metric: str, size: int | None = None) -> float:
        return self.benchmark.uncertainty.estimate(self.scores(option, metric, size))

    def difference(self, option: str, other: str, metric: str, size: int | None = None) -> Interval:
        return self.benchmark.uncertainty.interval(self.scores(option, metric, size) - self.scores(other, metric, size))

    def verdict(self, size: int | None = None) -> Verdict:
        return decide({option: self.scores(option, "brier", size) for option in TITLES}, self.benchmark.uncertainty)

    @cached_property
    def held_out_logits(self) -> dict[str, np.ndarray]:
        """Each patient's mean logit, over the repeats in which the option did not train on him."""
        totals = {option: np.zeros(len(self.patients)) for option in STRATEGIES}
        times = np.zeros(len(self.patients))
        for start in range(0, REPEATS, self.benchmark.chunk):
            repeats = np.arange(REPEATS)[start : start + self.benchmark.chunk]
            tested = Draw(self.experiment, repeats).scored(Target(HOSPITAL))
            np.add.at(times, tested, 1)
            for option, strategy in STRATEGIES.items():
                np.add.at(totals[option], tested, predictions(strategy, [arm(option)], self.experiment, repeats)[0])
        fixed = {name: self.benchmark.untrained[name](self.benchmark.dataset, HOSPITAL) for name in CALCULATORS}
        return {option: total / times for option, total in totals.items()} | fixed

    @cached_property
    def _scores(self) -> dict[str, np.ndarray]:
        """Each option's (repeats, sizes, metrics)."""
        curve = [*self.sizes[:-1], None]
        tasks = [
            Task((strategy,), tuple(arm(option, size) for size in (curve if option in LEARNING else [None])))
            for option, strategy in STRATEGIES.items()
        ]
        # With no identity the runner keeps no chunks, so nothing about these patients reaches the cache.
        results = run_tasks(self.experiment, tasks, METRICS, self.options, self.benchmark.chunk)
        values = {option: result.values for option, result in zip(STRATEGIES, results, strict=True)}
        hospital = dataclasses.replace(self.benchmark, load=self._hospital_alone)
        for name in CALCULATORS:
            values[name] = hospital.score_untrained(name, self.experiment, self.options.repeats, METRICS)
        return {name: np.broadcast_to(part, (REPEATS, len(curve), len(METRICS))) for name, part in values.items()}

    def _hospital_alone(self) -> TabularDataset:
        return TabularDataset(self.cohorts.card, {HOSPITAL: self.patients}, {HOSPITAL: COLUMNS})


def _sizes(training: int) -> list[int]:
    """Evenly spaced on a log scale, at two significant digits."""
    count = min(round(np.log2(training / _SMALLEST_SIZE)) + 2, _MOST_SIZES)
    return [*(int(float(f"{size:.2g}")) for size in np.geomspace(_SMALLEST_SIZE, training, count)[:-1]), training]


def _check_size(patients: pd.DataFrame) -> None:
    count, positive = len(patients), int(patients[LABEL].sum())
    if count > MAX_PATIENTS:
        raise FedbenchError(f"The file has {count:,} patients, and advise takes {MAX_PATIENTS:,}. Give it a sample.")
    if count < MIN_PATIENTS or min(positive, count - positive) < MIN_GROUP:
        raise FedbenchError(
            f"The file has {count:,} usable patients, {positive:,} of them with significant cancer. To compare models, "
            f"advise needs {MIN_PATIENTS} patients, of whom {MIN_GROUP} have it and {MIN_GROUP} do not. Add patients."
        )
