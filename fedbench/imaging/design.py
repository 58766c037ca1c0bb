"""Folds and then a test: who trains together, and how the folds' validation scores choose a round."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedbench.core import Strategy
from fedbench.data.base import RowIndex
from fedbench.datasets.scans.studies import TEST_FOLD, Studies, Study
from fedbench.designs.base import Design, Split, same_in_all
from fedbench.engine import arms
from fedbench.engine.arms import Arm, Member, Target
from fedbench.engine.curves import Points, curves_of
from fedbench.engine.scores import FEDERATED
from fedbench.engine.trials import Round, Trial
from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.intervals import Bootstrap, over_seeds
from fedbench.metrics.lesion.metrics_file import strict
from fedbench.runtimes.link import VALIDATE
from fedbench.utils.errors import unknown_name


@dataclass(frozen=True)
class Folds(Design):
    """Five given folds, which choose a round, and then a fixed test of their ensemble.

    Every arm also scores its last round at all centres, on the studies that a fold held out.
    """

    clients: tuple[str, ...]
    external: str | None
    """The centre that tests. Without one, each client holds some of its patients out of every fold."""
    seeds: int = 1

    @property
    def uncertainty(self) -> Bootstrap:
        return over_seeds(self.seeds)

    def split(self, silo: str, index: RowIndex, seed: int, repeats: np.ndarray) -> Split:
        tested = np.asarray(index.tested) | (silo == self.external)
        return same_in_all(repeats, np.flatnonzero(~tested), np.flatnonzero(tested))

    def draws(self, studies: Sequence[Study], seed: int, repeats: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return how often each repeat draws each patient, and each study's patient. The first `seeds` take all."""
        patients, patient_of = np.unique([study.patient for study in studies], return_inverse=True)
        copies = np.ones((len(repeats), len(patients)), np.int64)
        for row, repeat in enumerate(repeats):
            if repeat >= self.seeds:
                drawn = np.random.default_rng([seed, repeat]).integers(len(patients), size=len(patients))
                copies[row] = np.bincount(drawn, minlength=len(patients))
        return copies, patient_of

    @property
    def centres(self) -> tuple[str, ...]:
        return (*self.clients, self.external) if self.external else self.clients

    @property
    def testers(self) -> tuple[str, ...]:
        return (self.external,) if self.external else self.clients

    def tested(self, studies: Studies, centre: str) -> tuple[Study, ...]:
        return tuple(study for study in studies[centre] if self.external or study.fold == TEST_FOLD)

    @property
    def federated(self) -> Arm:
        return self._federation(FEDERATED, self.clients)

    @property
    def locals(self) -> tuple[Arm, ...]:
        return tuple(self._federation(f"local-{centre.lower()}", [centre]) for centre in self.clients)

    @property
    def references(self) -> tuple[Arm, ...]:
        return (*self.locals, Arm((Member(self.clients),), arms.tests_of(self.centres), "centralized"))

    @property
    def all_centres(self) -> Arm:
        return self._federation("all-centres", self.centres) if self.external else self.federated

    @property
    def without(self) -> dict[str, Arm]:
        """The federation that each centre rides on."""
        others = {left: arms.free_riding(left, self.centres).hospitals for left in self.clients}
        found = {left: self._federation(f"without-{left.lower()}", rest) for left, rest in others.items() if rest}
        if self.external:
            return found | {self.external: self.federated}
        # With two centres, each rides on the other's local model.
        return {
            left: self.locals[self.clients.index(arm.hospitals[0])] if len(arm.members) == 1 else arm
            for left, arm in found.items()
        }

    @property
    def leave_centre_out(self) -> tuple[Arm, ...]:
        return (*self.without.values(), self.all_centres)

    def named(self, name: str) -> tuple[Arm, ...]:
        """One arm, or the group `references` or `leave-centre-out`."""
        each = (self.federated, *self.references, *self.leave_centre_out)
        choices: dict[str, tuple[Arm, ...]] = {arm.name: (arm,) for arm in each}
        choices |= {"references": self.references, "leave-centre-out": self.leave_centre_out}
        if name not in choices:
            raise unknown_name("arm", name, choices)
        return choices[name]

    def _federation(self, name: str, members: Sequence[str]) -> Arm:
        return dataclasses.replace(arms.federated(members, self.centres), name=name)


def trial_of(strategy: Strategy, arm: Arm, fold: int) -> Trial:
    return Trial(strategy, arm, np.array([fold]), each_round=VALIDATE)


def record_of(round: Round, centres: Sequence[str]) -> dict[str, Any]:
    """A round in JSON, as `History` takes it."""
    scores = {centre: round.scores.get(Target(centre), np.full((1, 1), np.nan)).item() for centre in centres}
    return strict({"validation": scores, "bytes_up": round.bytes_up, "bytes_down": round.bytes_down})


class History:
    """Each fold's rounds. A method may stop early, and sooner in one fold than in another."""

    def __init__(self, folds: Sequence[Sequence[Mapping[str, Any]]]) -> None:
        self.rounds = [own[: min(map(len, folds))] for own in folds]
        self.validation = np.array([[list(one["validation"].values()) for one in own] for own in self.rounds], float)
        """(folds, rounds, the arm's centres): the global model's score, or NaN where it is undefined."""
        self.curve = np.array([mean_of_defined(scores.ravel()) for scores in self.validation.swapaxes(0, 1)])
        self.chosen_round = best_round(self.curve)

    def details(self, own_models: Mapping[str, float]) -> dict[str, Any]:
        """Return the chosen round and the validation curve, for a manifest."""
        chosen = {"chosen_round": self.chosen_round, "validation_by_round": self.curve.tolist()}
        return strict(chosen | {"members_own_models": dict(own_models)})

    def curves(self, method: str, metric: str) -> pd.DataFrame:
        """The validation scores, with a fold as the repeat. The external centre sees only the chosen round."""
        centres = list(self.rounds[0][0]["validation"])
        places = [
            (fold, number, centre, one.get("bytes_up", -1), one.get("bytes_down", -1))
            for fold, own in enumerate(self.rounds)
            for number, one in enumerate(own, 1)
            for centre in range(len(centres))
        ]
        points = Points(np.array(places), self.validation.reshape(-1, 1))
        return curves_of(points, method, [(FEDERATED, centre) for centre in centres], [metric])


def best_round(curve: np.ndarray) -> int:
    """The round with the best validation score, counting from 1. Of equals, the last."""
    return len(curve) - int(np.nan_to_num(curve[::-1], nan=-1).argmax())
