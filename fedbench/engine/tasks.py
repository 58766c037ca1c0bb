"""The trials of a method, and the choice of its settings within each repeat.

A choice shared between repeats would leak, because one repeat's training rows are another's test rows.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from fedbench.core import Strategy
from fedbench.designs.base import Design
from fedbench.engine.arms import Arm
from fedbench.engine.curves import Points
from fedbench.engine.trials import Cost, Engine, Finished, Trial
from fedbench.outcomes.base import Outcome
from fedbench.runtimes.link import PREVIEW
from fedbench.utils import keys

# Losses this close count as equal and the earlier candidate wins, so that rounding cannot change a choice.
_TIE = 1e-9


class SplitEngine(Engine, Protocol):
    @property
    def outcome(self) -> Outcome: ...

    @property
    def metrics(self) -> Sequence[str] | None: ...

    @property
    def design(self) -> Design: ...

    def held_out(self, hospital: str) -> int:
        """How many of its training rows judge the candidates."""


@dataclass(frozen=True)
class Evaluation:
    values: np.ndarray
    """(repeats, targets of all arms, metrics), with NaN for a silo that was lost."""
    cost: Cost
    """The cost of the first arm."""
    looped_because: str | None = None
    choices: np.ndarray | None = None
    """Which candidate each repeat took."""
    points: Points | None = None


@dataclass(frozen=True)
class Task:
    """Arms that share their settings. Those are chosen in the first arm."""

    candidates: tuple[Strategy, ...]
    arms: tuple[Arm, ...]
    curves: bool = False

    @property
    def targets(self) -> int:
        return sum(len(arm.targets) for arm in self.arms)

    def evaluate(self, engine: SplitEngine, repeats: np.ndarray) -> Evaluation:
        shared = engine.design.trainings(repeats)
        place, trainings = pd.factorize(shared)
        tuned_in, tunings = pd.factorize(engine.design.tunings(trainings))
        choices, tuning_bytes = self.choose(engine, tunings)
        choices = choices[tuned_in]
        each_round = PREVIEW if self.curves else None
        trials = [
            Trial(self.candidates[choice], arm, trainings[choices == choice], int(choice), each_round=each_round)
            for choice in np.unique(choices)
            for arm in self.arms
        ]
        starts = itertools.accumulate((len(arm.targets) for arm in self.arms), initial=0)
        first_column = dict(zip(map(id, self.arms), starts, strict=False))
        values = np.full((len(repeats), self.targets, len(engine.metrics or ())), np.nan)
        cost, looped_because, points = Cost(tuning_bytes=tuning_bytes), None, list[Points]()
        for finished in engine.run(trials):
            arm, rows = finished.trial.arm, _rows_of(finished, shared)
            for column, target in enumerate(arm.targets, first_column[id(arm)]):
                if target in finished.scores:
                    values[rows, column] = finished.scores[target]
            points += _points_of(finished, first_column[id(arm)])
            cost = cost.maximum(finished.cost) if arm is self.arms[0] else cost
            looped_because = looped_because or finished.looped_because
        return Evaluation(values, cost, looped_because, choices[place], Points.joined(points) if points else None)

    def tally(self, choices: np.ndarray | None) -> list[dict[str, object]]:
        """Each candidate's distinguishing settings, and in how many repeats it was chosen."""
        first = vars(self.candidates[0])
        varied = [key for key in first if any(vars(one)[key] != first[key] for one in self.candidates)]
        counts = Counter(() if choices is None else choices.tolist())
        return [
            {"settings": {key: vars(candidate)[key] for key in varied}, "chosen": counts[position]}
            for position, candidate in enumerate(self.candidates)
        ]

    def choose(self, engine: SplitEngine, repeats: np.ndarray) -> tuple[np.ndarray, int]:
        """Each repeat's candidate with the least loss over all held-out patients, and the bytes that this took."""
        if len(self.candidates) == 1:
            return np.zeros(len(repeats), int), 0
        arm = self.arms[0]
        trials = [Trial(one, arm, repeats, position, tuning=True) for position, one in enumerate(self.candidates)]
        losses = np.full((len(trials), len(repeats), len(arm.targets)), np.nan)
        present, spent = np.ones(len(arm.targets), bool), np.zeros(len(trials), int)
        for finished in engine.run(trials):
            candidate, rows = finished.trial.candidate, _rows_of(finished, repeats)
            present &= [target in finished.scores for target in arm.targets]
            for column in np.flatnonzero(present):
                losses[candidate, rows, column] = finished.scores[arm.targets[column]][:, 0]
            spent[candidate] = max(spent[candidate], finished.cost.bytes)
        patients = np.array([engine.held_out(target.hospital) for target in itertools.compress(arm.targets, present)])
        return best_candidates(losses[..., present], patients, engine.outcome.in_units), int(spent.sum())


keys.freeze(Task, "Task", "candidates", "arms")


@np.errstate(invalid="ignore", over="ignore")
def best_candidates(losses: np.ndarray, patients: np.ndarray, in_units: bool = False) -> np.ndarray:
    """Return each repeat's best candidate, from (candidates, repeats, silos) losses.

    A silo where no candidate has a defined one has no say.
    """
    means = np.where(np.isnan(losses).all(0), 0.0, losses) @ patients / patients.sum()
    means[np.isnan(means)] = np.inf
    least = means.min(0)
    return (means <= least + _TIE * (least if in_units else 1)).argmax(0)


def _rows_of(finished: Finished, repeats: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.isin(repeats, finished.repeats))


def _points_of(finished: Finished, first_column: int) -> Iterator[Points]:
    for round in finished.rounds:
        for column, target in enumerate(finished.trial.arm.targets, first_column):
            if target in round.scores:
                place = np.broadcast_arrays(finished.repeats, round.number, column, round.bytes_up, round.bytes_down)
                yield Points(np.stack(place, 1), round.scores[target])
