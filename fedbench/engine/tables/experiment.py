"""All that a worker needs to run repeats of a table benchmark, and the rows that each repeat draws from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedbench.core import Budget, Learner
from fedbench.engine.arms import Member, Target
from fedbench.engine.tables import patient_splits
from fedbench.engine.tables.splits import Split, Splits, split_numbers, subdivide
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary

VALIDATION_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Experiment:
    tables: Mapping[str, np.ndarray]
    """Each hospital's (patients, columns) float64 values. All have the same columns, with NaN for unknown."""
    labels: Mapping[str, np.ndarray]
    """Each hospital's (patients, ...) targets."""
    learner: Learner
    splits: Splits
    budget: Budget
    seed: int
    patient_ids: Mapping[str, np.ndarray] | None = None
    """Each hospital's (rows,) codes, if a patient can have several rows."""
    outcome: Outcome = field(default_factory=Binary)

    @cached_property
    def strata(self) -> Mapping[str, np.ndarray]:
        return {hospital: self.outcome.strata(targets) for hospital, targets in self.labels.items()}

    def table_of(self, hospitals: Sequence[str]) -> np.ndarray:
        if len(hospitals) == 1:
            return self.tables[hospitals[0]]
        return np.concatenate([self.tables[name] for name in hospitals])


@dataclass
class Draw:
    """The rows of some repeats, as (repeats, rows) positions and labels."""

    experiment: Experiment
    repeats: np.ndarray
    validation: bool = False
    """Leave the test rows out altogether, and hold out some training rows in their place."""
    _splits: dict[str, Split] = field(default_factory=dict, init=False)

    def split(self, hospital: str) -> Split:
        if hospital not in self._splits:
            experiment = self.experiment
            patients = experiment.patient_ids[hospital] if experiment.patient_ids else None
            split = experiment.splits.draw(
                hospital, experiment.strata[hospital], experiment.seed, self.repeats, patients
            )
            self._splits[hospital] = self._hold_out(hospital, split.train, patients) if self.validation else split
        return self._splits[hospital]

    def training(self, member: Member) -> tuple[np.ndarray, np.ndarray]:
        """Positions in the member's hospitals' tables, laid end to end, and the labels there."""
        positions, labels, offset = [], [], 0
        for hospital in member.hospitals:
            rows = self.split(hospital).train
            if member.size is not None:
                rows = self._subdivide(hospital, rows, member.size).train
            positions.append(rows + np.int32(offset) if offset else rows)
            labels.append(self.experiment.labels[hospital].take(rows, axis=0))
            offset += len(self.experiment.labels[hospital])
        if len(positions) == 1:
            return positions[0], labels[0]
        return np.concatenate(positions, 1), self.experiment.outcome.pooled(labels)

    def scored(self, target: Target) -> np.ndarray:
        """Positions in the target's table. If all repeats share them, there is one row."""
        if target.all_rows:
            return np.arange(len(self.experiment.labels[target.hospital]), dtype=np.int32)[None]
        return self.split(target.hospital).test

    def truth(self, target: Target) -> np.ndarray:
        labels = self.experiment.labels[target.hospital].take(self.scored(target), axis=0)
        return np.repeat(labels, len(self.repeats), 0) if target.all_rows else labels

    def _hold_out(self, hospital: str, rows: np.ndarray, patients: np.ndarray | None) -> Split:
        held = max(round(VALIDATION_SHARE * rows.shape[1]), 1)
        if patients is None or not patient_splits.has_repeats(patients):
            return self._subdivide(hospital, rows, rows.shape[1] - held)
        return Split(*patient_splits.hold_out(rows, patients, held, split_numbers(self.experiment.seed, self.repeats)))

    def _subdivide(self, hospital: str, rows: np.ndarray, size: int) -> Split:
        numbers = split_numbers(self.experiment.seed, self.repeats)
        return subdivide(rows, self.experiment.strata[hospital], size, numbers)
