"""One more hospital beside a table benchmark's. Every option is scored on its held-out patients."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pandas as pd

from fedbench.advice import prostate
from fedbench.advice.options import Option, pooled_fit
from fedbench.advice.overlap import overlapping
from fedbench.advice.rule import ALONE, BORROW, FREE_RIDE, JOIN, PERSONALIZE, TITLES, Recommendation, decide
from fedbench.core import Budget
from fedbench.data.base import RowIndex
from fedbench.data.features import Features, apply_features
from fedbench.data.indicators import Indicators
from fedbench.data.tables import SiloTable
from fedbench.datasets.prostate.release import COLUMNS as PROSTATE_COLUMNS
from fedbench.datasets.tabular import TabularDataset
from fedbench.designs.repeated import RepeatedSplits
from fedbench.engine import arms
from fedbench.engine.arms import Target
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.executor import run_tasks
from fedbench.engine.experiment import Draw, Experiment
from fedbench.engine.local import predictions
from fedbench.engine.options import Options
from fedbench.engine.tasks import Task
from fedbench.final.performance import each_output
from fedbench.learners.linear import Linear
from fedbench.metrics.intervals import Interval, ResampledT
from fedbench.outcomes.binary import Binary
from fedbench.outcomes.survival import EVENT
from fedbench.references.fixed import calculators_of
from fedbench.utils import limits
from fedbench.utils.batching import one_thread
from fedbench.utils.errors import FedbenchError

HOSPITAL = "<hospital>"
REPEATS, TEST_SHARE = 100, 0.2
MIN_PATIENTS, MAX_PATIENTS = 20, 100_000
MIN_GROUP = 5
"""No figure describes fewer patients."""
THRESHOLDS = tuple(range(5, 55, 5))
LEARNING = (ALONE, BORROW, JOIN, PERSONALIZE)
UNCERTAINTY = ResampledT(TEST_SHARE)

_METRICS = {
    "binary": ("brier", "auc", "prevalence", *(f"net_benefit_{percent}" for percent in THRESHOLDS)),
    "classes": ("brier", "auc"),
    "labels": ("brier", "auc"),
    "number": ("mse", "mae"),
    "survival": ("partial_loss", "c_index"),
}
_SMALLEST_SIZE, _MOST_SIZES = 10, 8
_VALUES_PER_CHUNK = 10_000_000
_DESIGN = RepeatedSplits(TEST_SHARE)


def is_prostate(cohorts: Benchmark) -> bool:
    return cohorts.dataset.all_columns == PROSTATE_COLUMNS and cohorts.outcome == Binary()


class Assessment:
    """The splits are not stratified. That would tell the options that learn from the hospital its test rows' risk."""

    def __init__(self, patients: pd.DataFrame, cohorts: Benchmark, seed: int) -> None:
        self.benchmark, self.outcome, self.is_prostate = cohorts, cohorts.outcome, is_prostate(cohorts)
        if self.outcome.name not in _METRICS:
            raise FedbenchError(f"advise knows the outcomes {', '.join(_METRICS)}, and not {self.outcome.name}.")
        self.metrics = _METRICS[self.outcome.name]
        """The first decides, and the second is shown beside it."""
        self.patients, self.options = patients.reset_index(drop=True), Options(range(REPEATS), seed)
        self._check_size()
        dataset = cohorts.dataset
        self.columns = tuple(one for one in dataset.all_columns if one.name in patients and patients[one.name].count())
        """The dataset's columns that the hospital has."""
        if not self.columns:
            raise FedbenchError(f"The file has no value in any column of {cohorts.name}.")
        self.left_out = overlapping(self.patients, dataset, None if self.is_prostate else self.columns)
        if len(self.left_out) == len(cohorts.silos):
            raise FedbenchError("The file has patients of every cohort, so none is left to join. Give one hospital's.")
        self.cohorts = dataset.select(*(silo for silo in cohorts.silos if silo not in self.left_out))
        self.names = {
            silo: silo if one.title == silo else f"{one.title} ({silo})" for silo, one in dataset.card.silos.items()
        }
        self.others = pd.concat(self.cohorts.values(), ignore_index=True)
        self.calculators = tuple(
            name for name in prostate.CALCULATORS if self.is_prostate and name in calculators_of(cohorts)
        )
        self.titles = {key: text for key, text in TITLES.items() if key in (FREE_RIDE, *LEARNING, *self.calculators)}
        self._encode({HOSPITAL: self.patients, **self.cohorts})
        self.sizes = _sizes(len(patients) - _DESIGN.test_size(len(patients)))
        """The numbers of training patients on the learning curve. The last is all that are not held out."""

    def _encode(self, frames: Mapping[str, pd.DataFrame]) -> None:
        """All terms are on the others' scale, as their published fit would be. An unknown number is at their mean."""
        indicators = Indicators.of_all(TabularDataset(self.cohorts.card, frames, dict.fromkeys(frames, self.columns)))
        features: Features = prostate.terms if self.is_prostate else indicators
        table = pd.concat({silo: apply_features(features, frame, self.columns) for silo, frame in frames.items()})
        limits.check_model_columns(table.shape[1], self.outcome.outputs)
        for number, flag in indicators.flags if features is indicators else ():
            table.iloc[table.iloc[:, flag].to_numpy() == 1, number] = np.nan
        theirs = table.drop(index=HOSPITAL)
        self.centres = theirs.mean().fillna(table.mean())
        self.spreads = theirs.std().where(lambda sd: sd > 0, table.std()).where(lambda sd: sd > 0, 1.0)
        standard = ((table - self.centres) / self.spreads).fillna(0.0)
        self.tables = {silo: np.array(standard.loc[silo], order="C") for silo in frames}
        self.targets = {silo: self.outcome.targets(frame) for silo, frame in frames.items()}
        self.learner = Linear(table.shape[1], table.shape[1] * self.outcome.curvature, outcome=self.outcome)
        own = SiloTable(
            self.tables[HOSPITAL], targets := self.targets[HOSPITAL], RowIndex(self.outcome.strata(targets))
        )
        parts = (self.learner, _DESIGN, Budget(rounds=1, steps=1, rate=1.0), self.options.seed)
        self.experiment = Experiment({HOSPITAL: own}, *parts, self.outcome)
        weights = (1 + table.shape[1]) * self.outcome.outputs
        self._chunk = min(_VALUES_PER_CHUNK // (weights * (len(self.patients) + 4 * weights)) + 1, REPEATS)

    @cached_property
    def strategies(self) -> dict[str, Option]:
        with one_thread():
            others = pooled_fit(self.learner, self.tables, self.targets, list(self.cohorts))
        return {option: Option(option, others, self.learner.penalty) for option in (FREE_RIDE, *LEARNING)}

    def scores(self, option: str, metric: str, size: int | None = None) -> np.ndarray:
        """One for each repeat."""
        return self._scores[option][:, self.sizes.index(size) if size else -1, self.metrics.index(metric)]

    def mean(self, option: str, metric: str, size: int | None = None) -> float:
        return UNCERTAINTY.estimate(self.scores(option, metric, size))

    def difference(self, option: str, other: str, metric: str, size: int | None = None) -> Interval:
        return UNCERTAINTY.interval(self.scores(option, metric, size) - self.scores(other, metric, size))

    def verdict(self, size: int | None = None) -> Recommendation:
        return decide({option: self.scores(option, self.metrics[0], size) for option in self.titles}, UNCERTAINTY)

    @cached_property
    def held_out_outputs(self) -> dict[str, np.ndarray]:
        """Each patient's mean output, over the repeats in which the option did not train on him."""
        totals = {option: np.zeros((len(self.patients), *self.outcome.shape)) for option in self.strategies}
        times = np.zeros((len(self.patients), *self.outcome.shape))
        for start in range(0, REPEATS, self._chunk):
            repeats = np.arange(REPEATS)[start : start + self._chunk]
            tested = Draw(self.experiment, repeats).scored(Target(HOSPITAL))
            np.add.at(times, tested, 1)
            for option, strategy in self.strategies.items():
                found = predictions(strategy, [arms.local(HOSPITAL)], self.experiment, repeats)[0]
                np.add.at(totals[option], tested, found)
        fixed = {
            name: calculators_of(self.benchmark)[name].outputs(self._hospital_alone(), HOSPITAL)
            for name in self.calculators
        }
        return {option: total / times for option, total in totals.items()} | fixed

    @cached_property
    def _scores(self) -> dict[str, np.ndarray]:
        """Each option's (repeats, sizes, metrics)."""
        curve = [*self.sizes[:-1], None]
        tasks = [
            Task((strategy,), tuple(arms.local(HOSPITAL, size) for size in (curve if option in LEARNING else [None])))
            for option, strategy in self.strategies.items()
        ]
        # With no identity the runner keeps no chunks, so nothing about these patients reaches the cache.
        results = run_tasks(self.experiment, tasks, self.metrics, self.options, self._chunk)
        values = {option: result.values for option, result in zip(self.strategies, results, strict=True)}
        for name in self.calculators:
            values[name] = calculators_of(self.benchmark)[name].scores(
                self._hospital_alone(), self.experiment, self.options.repeats, self.metrics
            )
        return {name: np.broadcast_to(part, (REPEATS, len(curve), len(self.metrics))) for name, part in values.items()}

    def _hospital_alone(self) -> TabularDataset:
        return TabularDataset(self.cohorts.card, {HOSPITAL: self.patients}, {HOSPITAL: self.columns})

    def _check_size(self) -> None:
        count, outcome = len(self.patients), self.outcome
        if count > MAX_PATIENTS:
            raise FedbenchError(
                f"The file has {count:,} patients, and advise takes {MAX_PATIENTS:,}. Give it a sample."
            )
        if count < MIN_PATIENTS:
            raise FedbenchError(f"The file has {count:,} usable patients, and advise needs {MIN_PATIENTS} patients.")
        if outcome.name == "number":
            return
        sides = [
            own for _, own in each_output(outcome, np.zeros((count, *outcome.shape)), outcome.targets(self.patients))
        ]
        events = [(len(own), int((own[:, EVENT] if own.ndim > 1 else own).sum())) for own in sides]
        known, positive = max(events, key=lambda pair: min(pair[1], pair[0] - pair[1]))
        if positive < MIN_GROUP or (known - positive < MIN_GROUP and outcome.name != "survival"):
            event = "significant cancer" if self.is_prostate else "the outcome"
            raise FedbenchError(
                f"The file has {count:,} usable patients, {positive:,} of them with {event}. To compare models, advise "
                f"needs {MIN_GROUP} who have it and {MIN_GROUP} who do not. Add patients."
            )


def _sizes(training: int) -> list[int]:
    """Evenly spaced on a log scale, at two significant digits."""
    count = min(round(np.log2(training / _SMALLEST_SIZE)) + 2, _MOST_SIZES)
    return [*(int(float(f"{size:.2g}")) for size in np.geomspace(_SMALLEST_SIZE, training, count)[:-1]), training]
