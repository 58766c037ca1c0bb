"""A trial is one federation, run and scored. A design says which to run, and an engine runs them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from fedbench.core import Budget, Learner, Predictor, Rows, Strategy
from fedbench.engine.arms import Arm, Member, Target
from fedbench.runtimes.link import FINISH, Link, Request, Setup
from fedbench.runtimes.server import Server
from fedbench.utils.randomness import Random

ByTarget = Mapping[Target, np.ndarray]
"""(repeats, metrics) scores. A silo that was lost has none."""


@dataclass(frozen=True)
class Cost:
    """What one federation of all silos spent, in the repeat that spent most."""

    rounds: int = 0
    bytes: int = 0
    """The size of all tensors sent either way, with the set-up exchange and the final model."""
    trainings: int = 0
    """Calls of `Silo.train` at the busiest silo, with personalization."""
    tuning_bytes: int = 0

    def maximum(self, other: "Cost") -> "Cost":
        return Cost(*map(max, vars(self).values(), vars(other).values()))

    def overruns(self, budget: Budget) -> list[str]:
        # As many trainings again are allowed for personalization.
        limits = {"it took {} rounds": (self.rounds, 1), "a silo trained {} times": (self.trainings, 2)}
        return [
            f"{text.format(count)}, where the budget allows {factor * budget.rounds}"
            for text, (count, factor) in limits.items()
            if count > factor * budget.rounds
        ]


@dataclass(frozen=True)
class Conditions:
    """What all trials of a run share."""

    learner: Learner
    budget: Budget
    seed: int

    def random(self, repeat: Tensor) -> Random:
        """Return a repeat's random draws, which are the same in every arm, so that arms are paired."""
        return Random(repeat, (self.seed,))


@dataclass(frozen=True, eq=False)
class Trial:
    strategy: Strategy
    arm: Arm
    repeats: np.ndarray
    """The numbers of the repeats, or of the folds, in which it is run."""
    candidate: int = 0
    """The strategy's position among its method's, by which another process finds it."""
    tuning: bool = False
    """Whether held-out training rows stand in for the test rows."""
    each_round: str | None = None
    """The step in which the targets are also scored after every round."""


class Round(NamedTuple):
    """Bytes are those of a federation that ended here."""

    number: int
    bytes_up: int
    bytes_down: int
    scores: ByTarget


class Finished(NamedTuple):
    """A trial in some of its repeats, which all spent the same."""

    trial: Trial
    repeats: np.ndarray
    scores: ByTarget
    cost: Cost
    rounds: Sequence[Round]
    looped_because: str | None = None


class TrialData(Protocol):
    """The data of some hospitals in some repeats.

    It is the only code that sees the labels of the rows that are scored.
    """

    def training(self, member: Member) -> Rows: ...

    def score(self, target: Target, predict: Predictor, final: bool) -> np.ndarray:
        """(repeats, metrics). `final` is false for a model on the way."""


class Engine(Protocol):
    @property
    def conditions(self) -> Conditions: ...

    def run(self, trials: Sequence[Trial]) -> Iterator[Finished]:
        """Yield the finished trials, in any order."""


class Silos(Link, Protocol):
    """One trial's members and targets, wherever they are."""

    @property
    def trainings(self) -> int:
        """The number of trainings at the busiest member, once it has finished."""

    def score(self, request: Request) -> ByTarget: ...


Checkpoint = Callable[[Round, Tensor, Setup], Round]
"""Keeps a round's global model, and returns the round with its scores."""


def run_trial(
    trial: Trial, conditions: Conditions, repeat: Tensor, silos: Silos, checkpoint: Checkpoint | None = None
) -> Finished:
    """Run a trial and return its scores. This is the one loop from sites to scores.

    What is scored on the way never reaches the strategy.
    """
    shared = (trial.strategy, conditions.learner, conditions.budget)
    server = Server(*shared, silos, conditions.random(repeat))
    rounds = []
    for number, weights in enumerate(server.checkpoints(), 1):
        ended = Round(number, server.bytes_up, server.bytes_down + server.bytes_to_hand_out(weights), {})
        if checkpoint:
            rounds.append(checkpoint(ended, weights, server.setup))
        elif trial.each_round:
            rounds.append(scored_round(ended, trial.each_round, weights, server.setup, silos))
    scores = silos.score(Request(-1, FINISH, (weights,), server.setup))
    spent = server.bytes_up + server.bytes_down + server.bytes_to_hand_out(weights)
    return Finished(trial, trial.repeats, scores, Cost(server.rounds_used, spent, silos.trainings), rounds)


def scored_round(round: Round, step: str, weights: Tensor, setup: Setup, silos: Silos) -> Round:
    return round._replace(scores=silos.score(Request(-1, step, (weights,), setup, round.number)))
