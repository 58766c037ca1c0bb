"""A hospital in a table study. It splits, trains on and scores its own table."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.batching import one_thread
from fedbench.benchmarks.arms import Member, Target
from fedbench.benchmarks.evaluation import checked, require_finite, score
from fedbench.benchmarks.experiment import Draw
from fedbench.benchmarks.methods import blamed_on_method
from fedbench.benchmarks.remote.study import Study
from fedbench.benchmarks.remote.table_files import PATIENT, columns_of
from fedbench.benchmarks.tabular import TabularBenchmark
from fedbench.benchmarks.tuning import CRITERION
from fedbench.datasets.base import Card
from fedbench.datasets.tabular import Column, TabularDataset
from fedbench.learners.rows import TableRows
from fedbench.randomness import Random
from fedbench.runtimes.ledger import Ledger
from fedbench.runtimes.link import Request
from fedbench.runtimes.site import Site, global_predictor

FEDERATIONS_AT_ONCE = 1000


def holding(study: Study, silo: str, frame: pd.DataFrame, columns: tuple[Column, ...]) -> TabularBenchmark:
    """The benchmark as a machine with only this table sees it."""
    card = Card(study.benchmark.name, "", "", "", "", {})
    patient_ids = {silo: frame[PATIENT].to_numpy()} if PATIENT in frame else None
    rows = frame.drop(columns=PATIENT, errors="ignore")
    dataset = TabularDataset(card, {silo: rows}, {silo: columns}, patient_ids=patient_ids)
    return dataclasses.replace(cast(TabularBenchmark, study.benchmark), load=lambda: dataset)


def all_columns(study: Study) -> tuple[Column, ...]:
    """Every silo's, in the order in which a machine with all the tables lays them out."""
    return tuple(dict.fromkeys(column for silo in sorted(study.silos) for column in columns_of(study, silo)))


@dataclasses.dataclass(frozen=True)
class TableFederation:
    method: int
    candidate: int
    repeat: int
    tuning: bool = False
    without: str | None = None
    """The free-rider, which is the only silo scored."""


def random_of(study: Study, repeat: int) -> Random:
    return Random(torch.tensor(repeat), (study.options.seed,))


class TableHospital:
    """Implements `Hospital`."""

    ledger: Ledger | None = None

    def __init__(self, study: Study, silo: str, frame: pd.DataFrame) -> None:
        self._study, self._name = study, silo
        benchmark = holding(study, silo, frame, all_columns(study))
        self._experiments = [benchmark.experiment(study.options.seed, method) for method in study.methods]
        self._candidates = [method.candidates(benchmark.budget.trials) for method in study.methods]
        self._draw = functools.lru_cache(maxsize=FEDERATIONS_AT_ONCE)(self._drawn)
        own = holding(study, silo, frame, columns_of(study, silo))
        first = study.options.repeats[0]
        self.facts: dict[str, Any] = {
            "silo": silo,
            "terms": study.terms,
            "hashes": own.fingerprint(study.options),
            "patients": len(frame),
            "training": len(self._draw(0, first, False)[1]),
            "tuning": len(self._draw(0, first, True)[1]),
        }

    @contextmanager
    def working(self) -> Iterator[None]:
        with one_thread(), blamed_on_method():
            yield

    def site(self, federation: Mapping[str, Any]) -> Site:
        which = TableFederation(**federation)
        draw, rows = self._draw(which.method, which.repeat, which.tuning)
        strategy, experiment = self._candidates[which.method][which.candidate], draw.experiment
        random = random_of(self._study, which.repeat)
        return Site(self._name, rows, strategy, experiment.learner, experiment.budget, random)

    def score(self, federation: Mapping[str, Any], site: Site, request: Request) -> Tensor:
        which, target = TableFederation(**federation), Target(self._name)
        setup, (weights,) = request.setup, request.tensors
        if which.without is None:
            predictor = site.predictor(setup, weights)
        elif which.without == self._name:
            predictor = global_predictor(site.strategy, setup.model(site.learner, site.strategy), weights)
        else:
            return torch.empty(0)
        draw, rows = self._draw(which.method, which.repeat, which.tuning)
        held_out = TableRows(rows.table, torch.from_numpy(draw.scored(target)[0]))
        logits = checked(predictor, held_out).detach().double().contiguous().numpy()[None]
        if not which.tuning:
            require_finite(site.strategy, target, logits, draw)
        metrics = [CRITERION] if which.tuning else self._study.benchmark.metrics
        with np.errstate(invalid="ignore", over="ignore"):
            return torch.from_numpy(score([logits], [target], draw, metrics)[0, 0])

    def _drawn(self, method: int, repeat: int, tuning: bool) -> tuple[Draw, TableRows]:
        draw = Draw(self._experiments[method], np.array([repeat]), validation=tuning)
        positions, labels = (torch.from_numpy(part[0]) for part in draw.training(Member((self._name,))))
        return draw, TableRows(torch.from_numpy(draw.experiment.table_of([self._name])), positions, labels)
