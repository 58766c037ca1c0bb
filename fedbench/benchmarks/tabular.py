"""Benchmarks on tables: the same arms, tuning and runner for every dataset and learner."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.benchmarks import arms
from fedbench.benchmarks.arms import Member, Target
from fedbench.benchmarks.base import Benchmark, Options, Outcome
from fedbench.benchmarks.evaluation import score
from fedbench.benchmarks.experiment import Draw, Experiment
from fedbench.benchmarks.indicators import Indicators
from fedbench.benchmarks.methods import Method, blamed_on_method
from fedbench.benchmarks.references import Mixed, Ridge
from fedbench.benchmarks.runner import run_tasks
from fedbench.benchmarks.scores import CENTRALIZED, CENTRALIZED_MIXED, LOCAL, LOCAL_TUNED, Scores, Series
from fedbench.benchmarks.splits import Split, Splits
from fedbench.benchmarks.tuning import Task
from fedbench.core import Learner, Strategy
from fedbench.datasets.tabular import LABEL, Column, TabularDataset, as_numbers
from fedbench.errors import FedbenchError
from fedbench.learners.standardized import StandardizedLogistic
from fedbench.metrics.catalog import metric

Features = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
"""One patient's model columns, from that patient's raw values."""

Encode = Callable[[pd.DataFrame], np.ndarray]
"""Any patients' (patients, model columns) values."""

Untrained = Callable[[TabularDataset, str], np.ndarray]
"""A fixed logit for each patient of a silo, as from a published calculator."""

BASE_RATE = Series("base-rate", "untrained")
"""The trivial baseline: every patient gets the share of positives in their own hospital's training rows."""

_SPLITS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class TabularBenchmark(Benchmark):
    load: Callable[[], TabularDataset]
    splits: Splits
    learner: Callable[[tuple[Column, ...], Encode], Learner]
    """Builds the learner for the model's columns."""
    alone: Strategy
    """How a single silo trains, in the `local` and `centralized` arms."""
    features: Features | None = None
    """None gives the learner every column that some silo has, as it is."""
    untrained: Mapping[str, Untrained] = field(default_factory=dict)
    base_rate: bool = False
    """Whether the references include `BASE_RATE`."""
    reference_trials: int | None = None
    """How many candidates the linear references try. None gives them the budget's trials, as a method gets."""
    chunk: int = 100

    @cached_property
    def dataset(self) -> TabularDataset:
        return self.load()

    @property
    def silos(self) -> tuple[str, ...]:
        return tuple(self.dataset)

    def labelled(self) -> Self:
        return self.marked_synthetic() if self.dataset.card.synthetic else self

    def patients(self) -> Mapping[str, int]:
        return {silo: len(frame) for silo, frame in self.dataset.items()}

    def experiment(self, seed: int, method: Method | None = None) -> Experiment:
        """The data as the learner gets it, in `method`'s columns if it brings its own."""
        return self._experiment(seed, self._features(method), self.learner)

    def linear_experiment(self, seed: int, method: Method | None = None) -> Experiment:
        """The data as the linear references get it: in the model's columns, or else in all that some silo has."""
        features = self._features(method) or Indicators(_with_gaps(self.dataset))
        flags = features.flags if isinstance(features, Indicators) else ()
        return self._experiment(seed, features, lambda columns, _: StandardizedLogistic(len(columns), 0.0, flags=flags))

    def _features(self, method: Method | None) -> Features | None:
        return method.strategy.features if method and method.brings_features else self.features

    def _experiment(
        self, seed: int, features: Features | None, learner: Callable[[tuple[Column, ...], Encode], Learner]
    ) -> Experiment:
        raw = self.dataset.all_columns

        def encode(frame: pd.DataFrame) -> np.ndarray:
            return as_numbers(frame, raw) if features is None else apply_features(features, frame, raw).to_numpy()

        first = self.dataset[self.silos[0]]
        columns = raw if features is None else tuple(map(Column, apply_features(features, first, raw)))
        tables = {silo: np.ascontiguousarray(encode(frame)) for silo, frame in self.dataset.items()}
        labels = {silo: self._labels(silo) for silo in tables}
        return Experiment(
            tables, labels, learner(columns, encode), self.splits, self.budget, seed, self.dataset.patient_ids
        )

    def split(self, silo: str, seed: int, repeats: np.ndarray) -> Split:
        patients = self.dataset.patient_ids[silo] if self.dataset.patient_ids else None
        return self.splits.draw(silo, self._labels(silo), seed, repeats, patients)

    def test_size(self, patients: int) -> int:
        return patients - self.splits.train_size(patients)

    def fingerprint(self, options: Options) -> Mapping[str, str]:
        digest, repeats = hashlib.sha256(), np.asarray(options.repeats)
        for silo in sorted(self.silos):
            digest.update(silo.encode())
            for start in range(0, len(repeats), _SPLITS_AT_ONCE):
                split = self.split(silo, options.seed, repeats[start : start + _SPLITS_AT_ONCE])
                digest.update(np.concatenate(split, axis=1).astype("<i4").tobytes())
        return {"data": self.dataset.digest(), "splits": digest.hexdigest()}

    def run_method(self, method: Method, options: Options) -> Outcome:
        silos, candidates = self.silos, method.candidates(self.budget.trials)
        left_out = [arms.free_riding(silo, silos) for silo in silos] if len(silos) > 1 else []
        task = Task(candidates, (arms.federated(silos), *left_out))
        identity = method.sha256 and self.identity(method)
        (result,) = run_tasks(
            self.experiment(options.seed, method), [task], self.metrics, options, self.chunk, identity
        )
        values = {Series(method.name, "federated"): result.values[:, : len(silos)]}
        if left_out:
            values[Series(method.name, "free-riding")] = result.values[:, len(silos) :]
        details = {"tuning": tuning_tally(candidates, result.choices)} if len(candidates) > 1 else {}
        return Outcome(self._scores(values), result.cost, details)

    def run_references(self, method: Method | None, options: Options) -> Scores:
        own = method if method and method.brings_features else None
        experiment = self.experiment(options.seed, own)
        identity = (own is None or own.sha256) and self.identity(own)
        values = self.train_references(experiment, options, identity)
        values |= self.train_linear_references(own, options, identity, values)
        for name in self.untrained:
            values[Series(name, "untrained")] = self.score_untrained(name, experiment, options.repeats, self.metrics)
        if self.base_rate:
            values[BASE_RATE] = self.score_base_rate(experiment, options.repeats, self.metrics)
        return self._scores(values)

    def train_references(self, experiment: Experiment, options: Options, identity: object) -> dict[Series, np.ndarray]:
        """The local and centralized arms' (repeats, silos, metrics)."""
        candidates = Method(self.alone).candidates(self.budget.trials)
        tasks = [Task(candidates, (arm,)) for arm in (arms.centralized(self.silos), *map(arms.local, self.silos))]
        pooled, *alone = run_tasks(experiment, tasks, self.metrics, options, self.chunk, identity)
        return {LOCAL: np.concatenate([part.values for part in alone], axis=1), CENTRALIZED: pooled.values}

    def train_linear_references(
        self, method: Method | None, options: Options, identity: object, trained: Mapping[Series, np.ndarray]
    ) -> dict[Series, np.ndarray]:
        """The (repeats, silos, metrics) of `LOCAL_TUNED` and `CENTRALIZED_MIXED`."""
        ridges, mixed = (
            Method(one).candidates(self.reference_trials or self.budget.trials) for one in (Ridge(), Mixed())
        )
        tasks = [Task(mixed, (arms.federated(self.silos),))]
        if self.alone != Ridge():
            tasks += [Task(ridges, (arms.local(silo),)) for silo in self.silos]
        experiment = self.linear_experiment(options.seed, method)
        pooled, *alone = run_tasks(experiment, tasks, self.metrics, options, self.chunk, identity)
        local = np.concatenate([part.values for part in alone], axis=1) if alone else trained[LOCAL]
        return {LOCAL_TUNED: local, CENTRALIZED_MIXED: pooled.values}

    def score_untrained(
        self, name: str, experiment: Experiment, repeats: Sequence[int], metrics: Sequence[str]
    ) -> np.ndarray:
        """(repeats, silos, metrics) on the test rows."""
        logits = {silo: self.untrained[name](self.dataset, silo) for silo in self.silos}
        return self._score_fixed(
            lambda draw, target: logits[target.hospital].take(draw.scored(target)), experiment, repeats, metrics
        )

    def score_base_rate(self, experiment: Experiment, repeats: Sequence[int], metrics: Sequence[str]) -> np.ndarray:
        """(repeats, silos, metrics) on the test rows."""

        def logits(draw: Draw, target: Target) -> np.ndarray:
            _, labels = draw.training(Member((target.hospital,)))
            positives = labels.sum(1, keepdims=True)
            # Half a patient in each class keeps the odds of a one-class hospital finite.
            log_odds = np.log((positives + 0.5) / (labels.shape[1] - positives + 0.5))
            return log_odds.repeat(draw.scored(target).shape[1], axis=1)

        return self._score_fixed(logits, experiment, repeats, metrics)

    def _score_fixed(
        self,
        logits: Callable[[Draw, Target], np.ndarray],
        experiment: Experiment,
        repeats: Sequence[int],
        metrics: Sequence[str],
    ) -> np.ndarray:
        targets = arms.tests_of(self.silos)
        values = np.empty((len(repeats), len(targets), len(metrics)))
        for start in range(0, len(repeats), self.chunk):
            draw = Draw(experiment, np.asarray(repeats[start : start + self.chunk]))
            tested = [logits(draw, target) for target in targets]
            values[start : start + self.chunk] = score(tested, targets, draw, metrics)
        return values

    def _labels(self, silo: str) -> np.ndarray:
        return self.dataset[silo][LABEL].to_numpy(np.uint8, copy=True)

    def identity(self, method: Method | None = None) -> object:
        """What the runner needs, to know that kept chunks belong to this run."""
        return (self.name, self.version, self.dataset.digest(), method and (method.code_key, method.strategy))

    def _scores(self, values: Mapping[Series, np.ndarray]) -> Scores:
        return Scores(self.silos, self.metrics, values, {name: metric(name).undefined_when for name in self.metrics})


def _with_gaps(dataset: TabularDataset) -> tuple[Column, ...]:
    """Every column. One that a silo lacks is unknown there."""
    return tuple(
        dataclasses.replace(
            column,
            may_be_unknown=any(column.name not in rows or rows[column.name].isna().any() for rows in dataset.values()),
        )
        for column in dataset.all_columns
    )


def apply_features(features: Features, frame: pd.DataFrame, raw: tuple[Column, ...]) -> pd.DataFrame:
    """vmap shows `features` one patient at a time, so that it cannot learn from test rows or from other silos."""
    patients = dict(zip((column.name for column in raw), torch.from_numpy(as_numbers(frame, raw)).T, strict=True))
    with blamed_on_method():
        columns = torch.func.vmap(features)(patients)
    if not isinstance(columns, Mapping) or not columns or any(part.ndim != 1 for part in columns.values()):
        raise FedbenchError("features must return a dict with one number for each of its columns.")
    table = pd.DataFrame({name: part.double().numpy() for name, part in columns.items()})
    if broken := [name for name in table if not np.isfinite(table[name]).all()]:
        raise FedbenchError(f"features gave NaN or infinity in {', '.join(broken)}.")
    return table


def tuning_tally(candidates: Sequence[Strategy], choices: np.ndarray | None) -> list[dict[str, object]]:
    """Each candidate's distinguishing settings, and in how many repeats it was chosen."""
    keys = [key for key in vars(candidates[0]) if any(vars(one)[key] != vars(candidates[0])[key] for one in candidates)]
    counts = Counter(() if choices is None else choices.tolist())
    return [
        {"settings": {key: vars(candidate)[key] for key in keys}, "chosen": counts[position]}
        for position, candidate in enumerate(candidates)
    ]
