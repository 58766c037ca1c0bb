"""The engine that runs an experiment's trials on this machine: many repeats at once, or one training at a time."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedbench.core import Strategy
from fedbench.datasets.fetch import cache_folder
from fedbench.designs.base import Design
from fedbench.engine.arms import Arm, Target
from fedbench.engine.experiment import Draw, Experiment
from fedbench.engine.in_process import LocalSilos
from fedbench.engine.options import Options
from fedbench.engine.stress import split_data
from fedbench.engine.trials import ByTarget, Conditions, Cost, Finished, Round, Trial, run_trial
from fedbench.engine.workers import map_kept
from fedbench.outcomes.base import Outcome
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.spilling import SpillingLink
from fedbench.runtimes.store import Record, Store
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils import keys
from fedbench.utils.batching import one_thread, with_threads
from fedbench.utils.errors import raise_if_interrupted
from fedbench.utils.files import writable
from fedbench.utils.interleaving import Result, gather
from fedbench.utils.progress import progress_bar

MOST_WEIGHTS_IN_MEMORY = 30_000_000
"""The limit on the weights of all members together. Each has a reply and two moments, so that is about 0.4 GB."""


@dataclass(frozen=True)
class LocalEngine:
    """Implements `SplitEngine`."""

    experiment: Experiment
    metrics: Sequence[str] | None
    options: Options = Options(range(1), 0)  # noqa: RUF009
    store: Store | None = None
    """Keeps each training that is run by itself."""

    @property
    def conditions(self) -> Conditions:
        return self.experiment.conditions

    @property
    def outcome(self) -> Outcome:
        return self.experiment.outcome

    @property
    def design(self) -> Design:
        return self.experiment.design

    @property
    def batched(self) -> bool:
        return self.experiment.chunk is not None and not self.design.resamples

    def held_out(self, silo: str) -> int:
        return Draw(self.experiment, np.arange(1), tuning=True).split(silo).test.shape[1]

    def run(self, trials: Sequence[Trial]) -> Iterator[Finished]:
        return self._in_batches(trials) if self.batched else self._one_at_a_time(trials)

    def _in_batches(self, trials: Sequence[Trial]) -> Iterator[Finished]:
        # Candidates are tried on the same rows, and a strategy's arms share what a silo computes once.
        repeats = len(np.unique(np.concatenate([trial.repeats for trial in trials])))
        at_once = max((self.experiment.chunk or 1) // repeats, 1) if self.experiment.learner.interleaves else 1

        def calls() -> Iterator[Callable[[], list[Finished]]]:
            for _, on_same_rows in itertools.groupby(trials, lambda one: (one.tuning, one.repeats.tobytes())):
                draw = None
                for _, group in itertools.groupby(on_same_rows, lambda one: id(one.strategy)):
                    alike = list(group)
                    draw = draw or Draw(self.experiment, alike[0].repeats, alike[0].tuning)
                    yield partial(self._under_vmap, alike, draw, at_once)

        return itertools.chain.from_iterable(_gathered(calls(), at_once))

    def _under_vmap(self, trials: Sequence[Trial], draw: Draw, at_once: int) -> list[Finished]:
        """Run all repeats at once or, if the strategy branches on data, one by one with the same result."""
        finished, looped_because = list[Finished](), None

        def run(own: Draw, repeat: Tensor) -> Tensor:
            data = split_data(own, repeat, trials[0].strategy.name, self.metrics)

            def ended(trial: Trial) -> Finished:
                found = run_trial(trial, self.conditions, repeat, LocalSilos(trial, self.conditions, repeat, data))
                return found._replace(repeats=own.repeats, looped_because=looped_because)

            finished.extend(_gathered((partial(ended, trial) for trial in trials), at_once))
            return repeat

        # Under sampling, each repeat asks other silos.
        if len(draw.repeats) > 1 and self.conditions.budget.participation == 1:
            try:
                torch.func.vmap(lambda repeat: run(draw, repeat))(torch.tensor(draw.repeats, dtype=torch.int64))
                return finished
            except (Exception, SystemExit) as error:
                raise_if_interrupted(error)
                # A real fault comes up again in the loop, where its message is plainer.
                looped_because = f"{type(error).__name__}: {str(error).partition('. ')[0]}"
                finished.clear()
        with blamed_on_user():
            for one in draw.repeats[:, None]:
                run(
                    draw if len(draw.repeats) == 1 else Draw(self.experiment, one, draw.tuning),
                    torch.tensor(int(one[0])),
                )
        return finished

    def _one_at_a_time(self, trials: Sequence[Trial]) -> Iterator[Finished]:
        each = [replace(trial, repeats=one) for trial in trials for one in trial.repeats[:, None]]
        # A worker would take fewer threads, and their number changes the order of sums.
        threads = torch.get_num_threads() if self.experiment.chunk is None else 1
        calls = {self._name(one): (self.experiment, self.metrics, self.options.repeats, one, threads) for one in each}
        gpus = int(str(self.experiment.learner.device).startswith("cuda"))
        ended = map_kept(_train, calls, self.options, self.store, "trainings", gpus)
        records = dict(progress_bar("training", len(calls), "model", iterable=ended))
        return (_finished(trial, records[self._name(trial)]) for trial in each)

    def _name(self, trial: Trial) -> str:
        parts = (trial.strategy, trial.candidate, trial.arm, int(trial.repeats[0]), trial.tuning, trial.each_round)
        return keys.digest(*parts)[:24]


def _gathered(calls: Iterator[Callable[[], Result]], at_once: int) -> Iterator[Result]:
    while some := list(itertools.islice(calls, at_once)):
        with one_thread():
            results = gather(some)
        yield from results


def _train(
    experiment: Experiment, metrics: Sequence[str] | None, repeats: Sequence[int], trial: Trial, threads: int
) -> Record:
    conditions, members, repeat = experiment.conditions, len(trial.arm.members), torch.tensor(int(trial.repeats[0]))
    data = split_data(Draw(experiment, trial.repeats, trial.tuning), repeat, trial.strategy.name, metrics, repeats)
    large = members > 2 and members * experiment.learner.size > MOST_WEIGHTS_IN_MEMORY
    link = partial(SpillingLink, folder=writable(cache_folder())) if large else LocalLink
    with with_threads(threads), blamed_on_user():
        ended = run_trial(trial, conditions, repeat, LocalSilos(trial, conditions, repeat, data, link))
    rounds = [[*round[:3], _stored(round.scores)] for round in ended.rounds]
    return {"scores": _stored(ended.scores), "cost": vars(ended.cost), "rounds": rounds}


def _stored(scores: ByTarget) -> dict[str, Tensor]:
    return {target.hospital: torch.from_numpy(values) for target, values in scores.items()}


def _finished(trial: Trial, record: Record) -> Finished:
    def by_target(stored: Mapping[str, Tensor]) -> dict[Target, np.ndarray]:
        return {one: stored[one.hospital].numpy().copy() for one in trial.arm.targets if one.hospital in stored}

    rounds = [Round(number, up, down, by_target(scores)) for number, up, down, scores in record["rounds"]]
    return Finished(trial, trial.repeats, by_target(record["scores"]), Cost(**record["cost"]), rounds)


def predictions(
    strategy: Strategy, arms: Sequence[Arm], experiment: Experiment, repeats: np.ndarray
) -> list[np.ndarray]:
    """Return the (repeats, patients, ...) outputs for each target of each arm, in order."""
    trials = [Trial(strategy, arm, repeats) for arm in arms]
    finished = list(LocalEngine(experiment, None).run(trials))
    return [
        np.concatenate([one.scores[target] for one in finished if one.trial.arm is trial.arm])
        for trial in trials
        for target in trial.arm.targets
    ]
