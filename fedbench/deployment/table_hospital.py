"""A hospital in a table study. It splits, trains on and scores its own table."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.columns import Column
from fedbench.data.features import model_columns
from fedbench.datasets.base import Card
from fedbench.datasets.tabular import TabularDataset
from fedbench.deployment import step_names
from fedbench.deployment.disclosure import RULES_FACT, withheld
from fedbench.deployment.sent_log import Labels
from fedbench.deployment.study import Study
from fedbench.deployment.table_files import PATIENT, all_columns, columns_of
from fedbench.engine.arms import Member, Target
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.experiment import Draw, Experiment
from fedbench.engine.methods import Method
from fedbench.engine.trial_data import SplitData
from fedbench.engine.trials import Trial
from fedbench.runtimes.ledger import Ledger
from fedbench.runtimes.link import FINISH, Request
from fedbench.runtimes.site import Site
from fedbench.small_cells import Rules
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils.batching import one_thread
from fedbench.utils.randomness import Random

FEDERATIONS_AT_ONCE = 1000


def with_only(study: Study, silo: str, frame: pd.DataFrame, columns: tuple[Column, ...]) -> Benchmark:
    """The benchmark as a machine with only this table sees it."""
    benchmark, card = study.benchmark, Card(study.benchmark.name, "", "", "", "", {})
    patient_ids = {silo: frame[PATIENT].to_numpy()} if PATIENT in frame else None
    rows = frame.drop(columns=PATIENT, errors="ignore")
    dataset = TabularDataset(card, {silo: rows}, {silo: columns}, None, patient_ids, benchmark.outcome)
    return dataclasses.replace(benchmark, load=lambda: dataset)


@dataclasses.dataclass(frozen=True)
class SentTrial:
    """A trial, as it is sent."""

    method: int
    candidate: int
    repeat: int
    tuning: bool = False
    without: str | None = None
    """The free-rider, which is the only silo scored."""

    @staticmethod
    def of(trial: Trial, method: int, silos: Sequence[str]) -> "SentTrial":
        without = None if len(trial.arm.members) == len(silos) else trial.arm.targets[0].hospital
        return SentTrial(method, trial.candidate, int(trial.repeats[0]), trial.tuning, without)


class TableHospital:
    """Implements `Hospital`."""

    ledger: Ledger | None = None

    def __init__(self, study: Study, silo: str, frame: pd.DataFrame, rules: Rules | None = None) -> None:
        self._study, self._name, self._frame, self._rules = study, silo, frame, rules
        benchmark = with_only(study, silo, frame, all_columns(study))
        self._experiments = [self._experiment(benchmark, method) for method in study.methods]
        self._candidates = [method.candidates(benchmark.budget.trials) for method in study.methods]
        self._holding = functools.lru_cache(maxsize=FEDERATIONS_AT_ONCE)(self._new_holding)
        own = with_only(study, silo, frame, columns_of(study, silo))
        final, tuning = (self._holding(0, study.options.repeats[0], one).draw.split(silo) for one in (False, True))
        self.facts: dict[str, Any] = {
            "silo": silo,
            "terms": study.terms,
            "hashes": own.fingerprint(study.options),
            "patients": len(frame),
            "training": final.train.size,
            "tuning": tuning.train.size,
        }
        # Where patients have several rows, some lie on neither side.
        if tuning.train.size + tuning.test.size != final.train.size:
            self.facts["held out"] = tuning.test.size
        if rules:
            self.facts[RULES_FACT] = vars(rules)

    def _experiment(self, benchmark: Benchmark, method: Method) -> Experiment:
        return benchmark.experiment(self._study.options.seed, method)

    def training_rows(self, repeat: int, tuning: bool) -> np.ndarray:
        """Return the positions of the rows that a split trains on, which are the same for all methods."""
        return self._holding(0, repeat, tuning).draw.split(self._name).train[0]

    def labels(self, call: Mapping[str, Any], parts: Sequence[Tensor]) -> Labels:
        """Return the words for a reply in the site's log."""
        which, study = SentTrial(**call["federation"]), self._study
        method, columns = study.methods[which.method], all_columns(study)
        features = study.benchmark.features_for(method, columns)
        learner, inputs = self._experiments[which.method].learner, model_columns(features, columns)
        metrics = [study.benchmark.outcome.criterion] if which.tuning else study.benchmark.metrics
        return step_names.of_table(call, parts, method.strategy, learner, inputs, metrics)

    @contextmanager
    def working(self) -> Iterator[None]:
        with one_thread(), blamed_on_user():
            yield

    def site(self, federation: Mapping[str, Any]) -> Site:
        which = SentTrial(**federation)
        holding, experiment = self._holding(which.method, which.repeat, which.tuning), self._experiments[which.method]
        shared = (self._candidates[which.method][which.candidate], experiment.learner, experiment.budget)
        random = Random(holding.repeat, (experiment.seed,))
        return Site(self._name, holding.training(Member((self._name,))), *shared, random)

    def score(self, federation: Mapping[str, Any], site: Site, request: Request) -> Tensor:
        which = SentTrial(**federation)
        if which.without not in (None, self._name):
            return torch.empty(0)
        holding, predict = (
            self._holding(which.method, which.repeat, which.tuning),
            site.scored_model(request, not which.without),
        )
        target = Target(self._name)
        scores = holding.score(target, predict, request.step == FINISH)[0]
        if not self._rules:
            return torch.from_numpy(scores)
        tested = self._frame.iloc[holding.draw.scored(target)[0]]
        ids = tested[PATIENT].to_numpy() if PATIENT in tested else None
        if which.tuning:
            # Equal for all candidates, so that the other sites choose.
            few = self._rules.is_small(len(tested) if ids is None else len(set(ids)))
            return torch.from_numpy(np.zeros_like(scores) if few else scores)
        outputs = dataclasses.replace(holding, metrics=None).score(target, predict, False)[0]
        benchmark = self._study.benchmark
        held = withheld(self._rules, benchmark.outcome, benchmark.metrics, outputs, tested, ids)
        return torch.from_numpy(np.where(held, np.nan, scores))

    def _new_holding(self, method: int, repeat: int, tuning: bool) -> SplitData:
        draw, benchmark = Draw(self._experiments[method], np.array([repeat]), tuning=tuning), self._study.benchmark
        metrics = [benchmark.outcome.criterion] if tuning else benchmark.metrics
        return SplitData(draw, torch.tensor(repeat), self._study.methods[method].name, metrics)
