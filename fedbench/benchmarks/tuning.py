"""Choosing a method's settings within each repeat, on that repeat's training rows alone.

A choice shared between repeats would leak, because one repeat's training rows are another's test rows.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedbench.benchmarks.arms import Arm
from fedbench.benchmarks.base import Cost
from fedbench.benchmarks.evaluation import Evaluation, evaluate, predict, score
from fedbench.benchmarks.experiment import Draw
from fedbench.core import Strategy

# Losses this close count as equal and the earlier candidate wins, so that rounding cannot change a choice.
_TIE = 1e-9
CRITERION = "log_loss"


@dataclass(frozen=True)
class Task:
    """Arms that share their settings. Those are chosen in the first arm."""

    candidates: tuple[Strategy, ...]
    arms: tuple[Arm, ...]

    def evaluate(self, draw: Draw, metrics: Sequence[str]) -> Evaluation:
        if len(self.candidates) == 1:
            return evaluate(self.candidates[0], self.arms, draw, metrics)
        choices, tuning_bytes = self._choose(Draw(draw.experiment, draw.repeats, validation=True))
        values = np.empty((len(choices), sum(len(arm.targets) for arm in self.arms), len(metrics)))
        cost, looped_because = Cost(), None
        for choice in np.unique(choices):
            chosen = choices == choice
            part = evaluate(self.candidates[choice], self.arms, Draw(draw.experiment, draw.repeats[chosen]), metrics)
            values[chosen] = part.values
            cost, looped_because = cost.or_more(part.cost), looped_because or part.looped_because
        return Evaluation(values, dataclasses.replace(cost, tuning_bytes=tuning_bytes), looped_because, choices)

    def _choose(self, held_out: Draw) -> tuple[np.ndarray, int]:
        """Each repeat's candidate with the least log loss over all held-out patients, and the bytes that this took."""
        arm = self.arms[0]
        patients = np.array([held_out.scored(target).shape[1] for target in arm.targets])
        losses, spent = [], 0
        for candidate in self.candidates:
            predictions = predict(candidate, [arm], held_out)
            with np.errstate(invalid="ignore", over="ignore"):
                losses.append(score(predictions.logits, arm.targets, held_out, [CRITERION])[:, :, 0])
            spent += predictions.cost.bytes
        return best_candidates(losses, patients), spent


def best_candidates(by_silo: Sequence[np.ndarray], patients: np.ndarray) -> np.ndarray:
    """Each repeat's choice, from each candidate's (repeats, silos) losses and each silo's held-out patients."""
    with np.errstate(invalid="ignore", over="ignore"):
        losses = np.array([part @ patients / patients.sum() for part in by_silo])
    losses[np.isnan(losses)] = np.inf
    return (losses <= losses.min(0) + _TIE).argmax(0)
