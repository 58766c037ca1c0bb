"""Datasets across processes. Each site executes the study's file, and opens only its own silo."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbench.deployment.study import Study
from fedbench.deployment.table_hospital import SentTrial
from fedbench.engine.arms import Member, Target
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import Scored
from fedbench.engine.remote import RemoteEngine
from fedbench.engine.samples.benchmark import run_on
from fedbench.engine.samples.data import TEST, TRAIN
from fedbench.engine.samples.design import BySeed
from fedbench.engine.samples.holding import held_out
from fedbench.engine.trials import Conditions, Finished, Trial
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.link import FINISH, Request
from fedbench.runtimes.site import Site
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.progress import log

PATIENCE = 6 * 3600.0
WEIGHTS_AT_ONCE = 5_000_000
"""In one message, which carries a round of as many trials as that allows."""


def silos(benchmark: Benchmark) -> Sequence[str]:
    return benchmark.silos


def schema(benchmark: Benchmark, silos: Sequence[str]) -> Mapping[str, Any]:
    if strangers := [silo for silo in silos if silo not in benchmark.silos]:
        raise unknown_name(f"silo of {benchmark.name}", strangers[0], benchmark.silos)
    return {"network": _described(benchmark)}


def _described(benchmark: Benchmark) -> str:
    """Frozen weights are never sent, so every site must build the same."""
    network = benchmark.learner.network
    frozen = b"".join(weights.detach().cpu().half().numpy().tobytes() for weights in network.frozen())
    return f"{network.size} weights, frozen {hashlib.sha256(frozen).hexdigest()[:16]}"


def write_data(benchmark: Benchmark, silo: str, folder: Path) -> None:
    """Write nothing, since a site opens the datasets that the study's file names."""


def open_hospital(study: Study, silo: str, folder: Path) -> "SampleHospital":
    with study.in_its_directory():
        return SampleHospital(study, silo)


class SampleHospital:
    """Implements `Hospital`."""

    ledger = None

    def __init__(self, study: Study, silo: str) -> None:
        benchmark = self._benchmark = study.benchmark
        self._study, self._name = study, silo
        if _described(benchmark) != study.schema["network"]:
            raise FedbenchError("Its network has other layers or other frozen weights than the study's.")
        training = benchmark.data.size(silo, TRAIN)
        self.facts = {
            "silo": silo,
            "terms": study.terms,
            "hashes": {"data": benchmark.checked_digest([silo])},
            "patients": training + benchmark.data.size(silo, TEST),
            "training": training,
        }

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._study.in_its_directory(), blamed_on_user():
            yield

    def site(self, federation: Mapping[str, Any]) -> Site:
        which, benchmark, options = SentTrial(**federation), self._benchmark, self._study.options
        strategy = self._study.methods[which.method].candidates(benchmark.budget.trials)[which.candidate]
        rows = benchmark.holding(which.repeat, which.tuning, options).training(Member((self._name,)))
        random = Conditions(benchmark.learner, benchmark.budget, options.seed).random(torch.tensor(which.repeat))
        return Site(self._name, rows, strategy, benchmark.learner, benchmark.budget, random)

    def score(self, federation: Mapping[str, Any], site: Site, request: Request) -> Tensor:
        which = SentTrial(**federation)
        if which.without not in (None, self._name):
            return torch.empty(0)
        holding = self._benchmark.holding(which.repeat, which.tuning, self._study.options)
        predict = site.scored_model(request, not which.without)
        return torch.from_numpy(holding.score(Target(self._name), predict, request.step == FINISH)[0])


def conduct(study: Study, position: int, hub: Hub) -> Scored:
    benchmark, options = study.benchmark, study.options
    with study.in_its_directory():
        conditions = Conditions(benchmark.learner, benchmark.budget, options.seed)
    inner, repeats = _Engine(conditions, study, position, hub), np.asarray(options.repeats)
    engine = BySeed(inner, benchmark.seeds, repeats, benchmark.outcome, benchmark.metrics, inner.held_out)
    return run_on(engine, benchmark, study.silos, study.methods[position], options)


@dataclasses.dataclass(frozen=True)
class _Engine:
    """Implements `Engine`, and the `Agreement` that its remote engine needs."""

    conditions: Conditions
    study: Study
    position: int
    hub: Hub

    def run(self, trials: Sequence[Trial]) -> Iterator[Finished]:
        at_once = max(WEIGHTS_AT_ONCE // self.study.benchmark.learner.network.size, 1)
        for start in range(0, len(trials), at_once):
            log.info("%s: %d of %d trainings done.", trials[0].strategy.name, start, len(trials))
            yield from RemoteEngine(self.conditions, self.hub, self).run(trials[start : start + at_once])

    def held_out(self, silo: str) -> int:
        return held_out(self.hub.facts[silo]["training"])

    def described(self, trial: Trial) -> Mapping[str, Any]:
        return vars(SentTrial.of(trial, self.position, self.study.silos))

    def training_size(self, silo: str, trial: Trial) -> int:
        return self.hub.facts[silo]["training"] - trial.tuning * self.held_out(silo)

    def scores_in(self, sent: Tensor, silo: str, trial: Trial) -> np.ndarray:
        if sent.ndim != 2 or sent.shape[1] != (1 if trial.tuning else len(self.study.benchmark.metrics)):
            raise FedbenchError(f"Silo {silo!r} sent scores of shape {tuple(sent.shape)}, and was refused.")
        return sent.numpy()
