"""The engine that trains datasets' networks one trial at a time, and keeps each finished trial."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from fedbench import keys
from fedbench.datasets.fetch import cache_folder
from fedbench.engine.arms import Target
from fedbench.engine.in_process import LocalSilos
from fedbench.engine.methods import blamed_on_method
from fedbench.engine.options import Options
from fedbench.engine.samples.holding import SampleHolding
from fedbench.engine.trials import ByTarget, Conditions, Cost, Finished, Round, Trial, run_trial
from fedbench.engine.workers import map_calls
from fedbench.files import writable
from fedbench.progress import log, progress_bar
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.spilling import SpillingLink
from fedbench.runtimes.store import Record, Store

MOST_WEIGHTS_IN_MEMORY = 30_000_000
"""Of all members together. Each has a reply and two moments, so that is about 0.4 GB."""


@dataclasses.dataclass(frozen=True)
class SampleEngine:
    conditions: Conditions
    holding: Callable[[Trial], SampleHolding]
    weights: int
    options: Options
    store: Store | None

    def run(self, trials: Sequence[Trial]) -> Iterator[Finished]:
        records = {trial: self.store and self.store.get(self._name(trial)) for trial in trials}
        due = [trial for trial in trials if not records[trial]]
        if len(due) < len(trials):
            log.info("Resuming: %d of %d trainings were already done.", len(trials) - len(due), len(trials))
        calls = [(trial, self.conditions, self.holding(trial), self.weights, torch.get_num_threads()) for trial in due]
        gpus = int(getattr(self.conditions.learner, "device", "").startswith("cuda"))
        ended = progress_bar("training", len(due), "network", iterable=map_calls(_train, calls, self.options, gpus))
        for trial, record in zip(due, ended, strict=True):
            records[trial] = record
            if self.store:
                self.store.put(self._name(trial), record)
        return (_finished(trial, record) for trial, record in records.items() if record)

    def _name(self, trial: Trial) -> str:
        draws, budget = self.holding(trial).draws, self.conditions.budget
        return keys.digest(
            trial.strategy, trial.arm, int(trial.repeats[0]), trial.tuning, trial.each_round, draws, budget
        )[:24]


def _train(trial: Trial, conditions: Conditions, holding: SampleHolding, weights: int, threads: int) -> Record:
    # A worker would take fewer threads, and their number changes the order of sums.
    torch.set_num_threads(threads)
    large = weights * len(trial.arm.members) > MOST_WEIGHTS_IN_MEMORY and len(trial.arm.members) > 2
    link = partial(SpillingLink, folder=writable(cache_folder())) if large else LocalLink
    seed = torch.tensor(int(trial.repeats[0]))
    with blamed_on_method():
        ended = run_trial(trial, conditions, seed, LocalSilos(trial, conditions, seed, holding, link))
    rounds = [[*round[:3], _stored(round.scores)] for round in ended.rounds]
    return {"scores": _stored(ended.scores), "cost": vars(ended.cost), "rounds": rounds}


def _stored(scores: ByTarget) -> dict[str, torch.Tensor]:
    return {target.hospital: torch.from_numpy(values) for target, values in scores.items()}


def _finished(trial: Trial, record: Record) -> Finished:
    def by_target(stored: Mapping[str, torch.Tensor]) -> dict[Target, np.ndarray]:
        return {Target(hospital): values.numpy().copy() for hospital, values in stored.items()}

    rounds = [Round(number, up, down, by_target(scores)) for number, up, down, scores in record["rounds"]]
    return Finished(trial, trial.repeats, by_target(record["scores"]), Cost(**record["cost"]), rounds)
