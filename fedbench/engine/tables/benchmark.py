"""Benchmarks on tables: the same arms, tuning and engine for every dataset, outcome and learner."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch

from fedbench import limits
from fedbench.columns import Column, as_numbers
from fedbench.core import Learner, Strategy
from fedbench.datasets.tabular import TabularDataset
from fedbench.engine import arms, spill
from fedbench.engine.arms import Member, Target
from fedbench.engine.benchmark import Benchmark, Scored
from fedbench.engine.methods import Method
from fedbench.engine.models import NETWORK, ModelChoice
from fedbench.engine.options import Options
from fedbench.engine.scores import CENTRALIZED, CENTRALIZED_MIXED, LOCAL, LOCAL_TUNED, Scores, Series
from fedbench.engine.tables import differences, models
from fedbench.engine.tables.chunks import in_chunks
from fedbench.engine.tables.design import Task
from fedbench.engine.tables.experiment import Draw, Experiment
from fedbench.engine.tables.features import Encode, Features, apply_features, model_columns
from fedbench.engine.tables.holding import TableEngine, score
from fedbench.engine.tables.indicators import Indicators
from fedbench.engine.tables.method_run import run_method
from fedbench.engine.tables.references import Mixed, Ridge
from fedbench.engine.tables.splits import Split, Splits
from fedbench.errors import FedbenchError
from fedbench.learners.mlp import Mlp
from fedbench.learners.networks.on_tables import TableNetwork
from fedbench.learners.standardized import linear_learner
from fedbench.learners.trees.model import Trees
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary

Untrained = Callable[[TabularDataset, str], np.ndarray]
"""Fixed outputs for each patient of a silo, as from a published calculator."""

BASE_RATE = Series("base-rate", "untrained")
"""The trivial baseline: every patient gets what the outcome's `base_rate` makes of their hospital's training rows."""

_SPLITS_AT_ONCE = 256
_VALUES_PER_CHUNK = 50_000_000


@dataclass(frozen=True, kw_only=True)
class TabularBenchmark(Benchmark):
    load: Callable[[], TabularDataset]
    splits: Splits
    learner: Callable[[tuple[Column, ...], Encode], Learner]
    """Builds the learner for the model's columns."""
    alone: Strategy
    """How a single silo trains, in the `local` and `centralized` arms."""
    outcome: Outcome = field(default_factory=Binary)
    features: Features | None = None
    """None gives the learner every column that some silo has, as it is."""
    untrained: Mapping[str, Untrained] = field(default_factory=dict)
    base_rate: bool = False
    """Whether the references include `BASE_RATE`."""
    reference_trials: int | None = None
    """How many candidates the linear references try. None gives them the budget's trials, as a method gets."""
    chunk: int = 100
    resumable: bool = True
    """Whether its name, version and data say all about it, so that kept work can be found by them."""

    @cached_property
    def dataset(self) -> TabularDataset:
        dataset = self.load()
        limits.check_sites(len(dataset))
        return dataset

    @property
    def silos(self) -> tuple[str, ...]:
        return tuple(self.dataset)

    @property
    def penalty_scale(self) -> float:
        """Multiplies the penalties that the linear references try."""
        return 1.0

    def labelled(self) -> Self:
        return self.marked_synthetic() if self.dataset.card.synthetic else self

    def patients(self) -> Mapping[str, int]:
        return {silo: len(frame) for silo, frame in self.dataset.items()}

    def site_differences(self) -> dict[str, float]:
        return differences.between_sites(self.dataset, self.outcome)

    def with_model(self, model: ModelChoice) -> Self:
        own = "linear" if "convex" in self.offers else "mlp"
        if self.model is None and model.kind == own:
            return self
        offers, budget, alone = models.terms_of(model.kind, self.outcome)
        verified = min(self.verified_repeats or 3, 3)
        changes = {"verified_repeats": verified, "reference_trials": self.reference_trials or self.budget.trials}
        offers |= self.offers & {"open features"}
        return replace(self, model=model, offers=offers, budget=budget, alone=alone, **changes)  # type: ignore[arg-type]

    def on_device(self, device: str) -> Self:
        if NETWORK in self.offers:
            return replace(self, device=device)
        if device == "cpu":
            return self
        # The built-in network computes in float64, which mps lacks.
        if "embedding" in self.offers and device.startswith("cuda"):
            return replace(self, device=device)
        raise FedbenchError(f"This model cannot run on {device}. Take --device cpu, or a network from --model FILE.py.")

    def learner_for(self, raw: tuple[Column, ...], method: Method | None = None) -> Learner:
        """For tables with these columns. It takes no data."""
        features = self.features_for(method, raw)
        columns = model_columns(features, raw)
        limits.check_model_columns(len(Indicators(columns).names), self.outcome.outputs)
        if self.model is None:
            learner = self.learner(columns, encoder(features, raw))
        else:
            columns = columns if self.features else models.unknown_anywhere(columns)
            learner = models.learner_of(self.model, columns, features, self.outcome, self.device)
        return replace(learner, device=self.device) if self.device and type(learner) is Mlp else learner

    def experiment(self, seed: int, method: Method | None = None) -> Experiment:
        """The data as the learner gets it, in `method`'s columns if it brings its own."""
        raw = self.dataset.all_columns
        return self._experiment(seed, self.features_for(method, raw), self.learner_for(raw, method))

    def linear_experiment(self, seed: int, method: Method | None = None) -> Experiment:
        """The data as the linear references get it: in the model's columns, or else in all that some silo has."""
        features = self._own_features(method) or Indicators.of_all(self.dataset)
        flags = features.flags if isinstance(features, Indicators) else ()
        columns = len(model_columns(features, self.dataset.all_columns))
        return self._experiment(seed, features, linear_learner(columns, self.outcome, 0.0, flags))

    def _own_features(self, method: Method | None) -> Features | None:
        return method.strategy.features if method and method.brings_features else self.features

    def features_for(self, method: Method | None, raw: tuple[Column, ...]) -> Features | None:
        """Only a linear model needs indicators. The others encode levels and unknown values for themselves."""
        own = self._own_features(method)
        if self.model is None or not (own is None or isinstance(own, Indicators)):
            return own
        return Indicators(models.unknown_anywhere(raw)) if self.model.kind == "linear" else None

    def _chunk(self, experiment: Experiment) -> int:
        """Fewer repeats of a large network are batched, and none of one that computes in float32."""
        learner = getattr(experiment.learner, "inner", experiment.learner)
        if isinstance(learner, TableNetwork):
            network = learner.network(learner.most_inputs)
            if network.dtype != torch.float64 or network.device.type != "cpu":
                return 1
            # Each silo has weights, a reply and Adam's moments, and a pass holds about as much for 32 rows.
            held = network.size * (4 * len(self.silos) + max(self.patients().values()) // 32)
            return min(max(_VALUES_PER_CHUNK // held, 1), self.chunk)
        return min(self.chunk, 25) if isinstance(learner, Trees) else self.chunk

    def _experiment(self, seed: int, features: Features | None, learner: Learner) -> Experiment:
        dataset, encode = self.dataset, encoder(features, self.dataset.all_columns)
        tables = {silo: np.array(encode(frame), order="C") for silo, frame in dataset.items()}
        return Experiment(
            tables, self._targets, learner, self.splits, self.budget, seed, dataset.patient_ids, self.outcome
        )

    @cached_property
    def _targets(self) -> dict[str, np.ndarray]:
        for silo, frame in self.dataset.items():
            if fault := self.outcome.fault_in(frame):
                raise FedbenchError(f"Every patient's outcome must be {fault}. At silo {silo!r}, some is not.")
        return {silo: self.outcome.targets(frame) for silo, frame in self.dataset.items()}

    def split(self, silo: str, seed: int, repeats: np.ndarray) -> Split:
        patients = self.dataset.patient_ids[silo] if self.dataset.patient_ids else None
        return self.splits.draw(silo, self.outcome.strata(self._targets[silo]), seed, repeats, patients)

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

    def identity(self, method: Method | None = None) -> object:
        """What tells this run's kept chunks from any other's. None if nothing can, and then none are kept."""
        if not self.resumable or (method and not method.sha256) or (self.model and not self.model.key):
            return None
        known = (self.name, self.version, self.dataset.digest(), method and (method.code_key, method.strategy))
        return (*known, self.model and self.model.key, self.device)

    def run_method(self, method: Method, options: Options) -> Scored:
        engine = TableEngine(self.experiment(options.seed, method), self.metrics)
        return run_method(
            engine, self, self.silos, method, options, self._chunk(engine.experiment), self.identity(method)
        )

    def run_references(self, method: Method | None, options: Options) -> Scores:
        own = method if method and method.brings_features else None
        experiment, identity = self.experiment(options.seed, own), self.identity(own)
        values = self.train_references(experiment, options, identity)
        values |= self.train_linear_references(own, options, identity, values)
        for name in self.untrained:
            values[Series(name, "untrained")] = self.score_untrained(name, experiment, options.repeats, self.metrics)
        if self.base_rate:
            values[BASE_RATE] = self.score_base_rate(experiment, options.repeats, self.metrics)
        return Scores(self.silos, self.metrics, values, self.undefined_when)

    def train_references(self, experiment: Experiment, options: Options, identity: object) -> dict[Series, np.ndarray]:
        """The local and centralized arms' (repeats, silos, metrics)."""
        strategy = Ridge(scale=self.penalty_scale) if self.alone == Ridge() else self.alone
        candidates = Method(strategy).candidates(self.budget.trials)
        tasks = [Task(candidates, (arm,)) for arm in (arms.centralized(self.silos), *map(arms.local, self.silos))]
        if NETWORK in self.offers and (size := self.budget.batch_size):
            # In a step, the pooled model sees as many patients as all silos of a federation do.
            wide = replace(experiment, budget=replace(self.budget, batch_size=size * len(self.silos)))
            pooled = self.side_by_side(wide, tasks[:1], options, identity)
            return {LOCAL: self.side_by_side(experiment, tasks[1:], options, identity), CENTRALIZED: pooled}
        pooled, alone = np.split(self.side_by_side(experiment, tasks, options, identity), 2, axis=1)
        return {LOCAL: alone, CENTRALIZED: pooled}

    def train_linear_references(
        self, method: Method | None, options: Options, identity: object, trained: Mapping[Series, np.ndarray]
    ) -> dict[Series, np.ndarray]:
        """The (repeats, silos, metrics) of `LOCAL_TUNED` and `CENTRALIZED_MIXED`."""
        trials = self.reference_trials or self.budget.trials
        tasks = [Task(Method(Mixed(scale=self.penalty_scale)).candidates(trials), (arms.federated(self.silos),))]
        if self.alone != Ridge() or self.model:
            ridges = Method(Ridge(scale=self.penalty_scale)).candidates(trials)
            tasks += [Task(ridges, (arms.local(silo),)) for silo in self.silos]
        values = self.side_by_side(self.linear_experiment(options.seed, method), tasks, options, identity)
        mixed, alone = np.split(values, [len(self.silos)], axis=1)
        return {LOCAL_TUNED: alone if alone.size else trained[LOCAL], CENTRALIZED_MIXED: mixed}

    def side_by_side(
        self, experiment: Experiment, tasks: Sequence[Task], options: Options, identity: object
    ) -> np.ndarray:
        """(repeats, the targets of all tasks, metrics)."""
        return in_chunks(
            TableEngine(experiment, self.metrics), tasks, options, self._chunk(experiment), identity
        ).values

    def score_untrained(
        self, name: str, experiment: Experiment, repeats: Sequence[int], metrics: Sequence[str]
    ) -> np.ndarray:
        """(repeats, silos, metrics) on the test rows."""
        outputs = {silo: self.untrained[name](self.dataset, silo) for silo in self.silos}
        return self._score_fixed(
            lambda draw, target: outputs[target.hospital].take(draw.scored(target), 0), experiment, repeats, metrics
        )

    def score_base_rate(self, experiment: Experiment, repeats: Sequence[int], metrics: Sequence[str]) -> np.ndarray:
        """(repeats, silos, metrics) on the test rows."""

        def outputs(draw: Draw, target: Target) -> np.ndarray:
            rates = self.outcome.base_rate(draw.training(Member((target.hospital,)))[1])
            return rates[:, None].repeat(draw.scored(target).shape[1], axis=1)

        return self._score_fixed(outputs, experiment, repeats, metrics)

    def _score_fixed(
        self,
        outputs: Callable[[Draw, Target], np.ndarray],
        experiment: Experiment,
        repeats: Sequence[int],
        metrics: Sequence[str],
    ) -> np.ndarray:
        values = spill.undefined(len(repeats), len(self.silos), len(metrics))
        for start in range(0, len(repeats), self.chunk):
            draw = Draw(experiment, np.asarray(repeats[start : start + self.chunk]))
            for column, target in enumerate(arms.tests_of(self.silos)):
                found = score(outputs(draw, target), draw.truth(target), self.outcome, metrics)
                values[start : start + self.chunk, column] = found
                spill.release(values)
        return values


def encoder(features: Features | None, raw: tuple[Column, ...]) -> Encode:
    def encode(frame: pd.DataFrame) -> np.ndarray:
        return as_numbers(frame, raw) if features is None else apply_features(features, frame, raw).to_numpy()

    return encode
