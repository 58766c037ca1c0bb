"""All that a worker needs to run a benchmark's repeats, and the rows that each repeat draws from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np

from fedbench.core import Budget, Learner
from fedbench.data.base import SiloData
from fedbench.data.tables import SiloTable
from fedbench.designs.base import Design, Split, split_numbers, subdivide
from fedbench.engine.arms import Member, Target
from fedbench.engine.trials import Conditions
from fedbench.outcomes.base import Outcome


@dataclass(frozen=True, eq=False)
class Experiment:
    """A benchmark's data, opened for one learner."""

    silos: Mapping[str, SiloData]
    learner: Learner
    design: Design
    budget: Budget
    seed: int
    outcome: Outcome
    chunk: int | None = 100
    """How many repeats are batched together. None is for data that cannot be batched."""

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.learner, self.budget, self.seed)

    @property
    def targets(self) -> dict[str, np.ndarray]:
        return {silo: own.targets for silo, own in self.silos.items()}

    def with_targets(self, targets: Mapping[str, np.ndarray]) -> "Experiment":
        """Return an experiment on tables with other targets, and the same splits."""
        tables = cast(Mapping[str, SiloTable], self.silos)
        return replace(self, silos={silo: replace(own, targets=targets[silo]) for silo, own in tables.items()})

    @cached_property
    def trainers(self) -> tuple[str, ...]:
        """The silos that have training rows. Any other only tests."""
        draw = Draw(self, np.arange(1))
        return tuple(silo for silo in self.silos if draw.split(silo).train.size)

    def pooled(self, silos: Sequence[str]) -> SiloData:
        first, *others = map(self.silos.__getitem__, silos)
        return first.pooled_with(others, self.outcome) if others else first


@dataclass
class Draw:
    """The rows of some repeats, as (repeats, rows) positions."""

    experiment: Experiment
    repeats: np.ndarray
    tuning: bool = False
    """Leave the test rows out altogether, and hold out some training rows in their place."""
    resample_seed: int | None = None
    """The seed of the bootstrap draws, if it is not the experiment's. A deployed site keeps its own secret."""
    _splits: dict[str, Split] = field(default_factory=dict, init=False)

    def split(self, silo: str) -> Split:
        if silo not in self._splits:
            design, index = self.experiment.design, self.experiment.silos[silo].index
            split = design.tuning_split if self.tuning else design.split
            self._splits[silo] = split(silo, index, self.experiment.seed, self.repeats)
        return self._splits[silo]

    def training(self, member: Member) -> np.ndarray:
        """Return positions in the member's silos, laid end to end."""
        positions, offset = [], 0
        for silo in member.hospitals:
            rows, index = self.split(silo).train, self.experiment.silos[silo].index
            if member.size is not None:
                rows = subdivide(
                    rows, index.strata, member.size, split_numbers(self.experiment.seed, self.repeats)
                ).train
            positions.append(rows + np.int32(offset) if offset else rows)
            offset += index.size
        return np.concatenate(positions, 1) if len(positions) > 1 else positions[0]

    def scored(self, target: Target) -> np.ndarray:
        """Return positions in the target's silo. If all repeats share them, there is one row."""
        if target.all_rows:
            return np.arange(self.experiment.silos[target.hospital].index.size, dtype=np.int32)[None]
        return self.split(target.hospital).test

    def truth(self, target: Target) -> np.ndarray:
        targets = self.experiment.silos[target.hospital].targets.take(self.scored(target), axis=0)
        return np.repeat(targets, len(self.repeats), 0) if target.all_rows else targets

    def resamples(self, target: Target, repeats: Sequence[int]) -> list[np.ndarray | None]:
        """Return the draws of the target's test rows on which these repeats score the one model that was trained."""
        experiment, rows = self.experiment, self.scored(target)[0]
        patients = experiment.silos[target.hospital].index.patients
        owners = rows if patients is None else patients[rows]
        seed = experiment.seed if self.resample_seed is None else self.resample_seed
        return [experiment.design.resample(target.hospital, owners, seed, int(one)) for one in repeats]
