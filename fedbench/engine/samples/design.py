"""A fixed test set and a few training seeds.

Repeat r takes the network of seed r mod `seeds`. The first `seeds` repeats score the test set as it is, and each later
one a bootstrap draw of its patients. So intervals cover seeds and patients, at the cost of `seeds` trainings.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedbench.engine.trials import Conditions, Engine, Finished, Trial
from fedbench.outcomes.base import Outcome


def draws_of(seed: int, seeds: int, repeats: Sequence[int]) -> list[int | None]:
    """As `SampleHolding` takes them."""
    return [None if repeat < seeds else int(repeat) for repeat in repeats if repeat % seeds == seed]


@dataclass(frozen=True)
class BySeed:
    """Implements `SplitEngine`, over an engine whose trials have a training seed as their one repeat."""

    inner: Engine
    seeds: int
    repeats: np.ndarray
    outcome: Outcome
    metrics: Sequence[str]
    held_out: Callable[[str], int]

    @property
    def conditions(self) -> Conditions:
        return self.inner.conditions

    def run(self, trials: Sequence[Trial]) -> Iterator[Finished]:
        each = [
            dataclasses.replace(trial, repeats=np.array([seed]))
            for trial in trials
            for seed in np.unique(trial.repeats % self.seeds)
        ]
        for finished in self.inner.run(each):
            seed = finished.trial.repeats[0]
            scores = {target: values[0] for target, values in finished.scores.items()}
            yield finished._replace(repeats=self.repeats[self.repeats % self.seeds == seed], scores=scores, rounds=())
            # A curve is of the test set as it is.
            if finished.rounds and seed in self.repeats:
                rounds = [
                    one._replace(scores={key: own[0] for key, own in one.scores.items()}) for one in finished.rounds
                ]
                yield finished._replace(scores={}, rounds=rounds)
