"""The rows of a trial. This is the only code that sees the labels of the rows that are scored."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from fedbench.core import Predictor, Rows
from fedbench.data.base import TestRows
from fedbench.engine.arms import Member, Target
from fedbench.engine.experiment import Draw
from fedbench.utils.errors import FedbenchError


@dataclass
class SplitData:
    """Implements `TrialData`."""

    draw: Draw
    repeat: Tensor
    method: str
    metrics: Sequence[str] | None
    """With none, the scores are the outputs themselves. In tuning, the outcome's criterion takes their place."""
    run_repeats: Sequence[int] = ()
    """All of the run's. Where the design resamples, each of those that share this training gets its score."""
    _training: dict[Member, Rows] = field(default_factory=dict, init=False)
    _tested: dict[Target, TestRows] = field(default_factory=dict, init=False)

    def training(self, member: Member) -> Rows:
        if member not in self._training:
            pooled = self.draw.experiment.pooled(member.hospitals)
            self._training[member] = pooled.training_rows(self.draw.training(member), self.repeat)
        return self._training[member]

    def test_rows(self, target: Target) -> TestRows:
        if target not in self._tested:
            experiment, positions = self.draw.experiment, self.draw.scored(target)
            self._tested[target] = experiment.silos[target.hospital].test_rows(
                positions, self.repeat, experiment.outcome
            )
        return self._tested[target]

    def score(self, target: Target, predict: Predictor, final: bool) -> np.ndarray:
        draw, final = self.draw, final and not self.draw.tuning
        design, metrics = draw.experiment.design, [draw.experiment.outcome.criterion] if draw.tuning else self.metrics
        if metrics is None:
            return self._in_each_repeat(self.test_rows(target).outputs(predict))
        repeats = draw.repeats
        if resampled := final and design.resamples:
            repeats = np.asarray(self.run_repeats)[design.trainings(np.asarray(self.run_repeats)) == draw.repeats[0]]
        if not draw.scored(target).size:
            return np.full((len(repeats), len(metrics)), np.nan)
        resamples = draw.resamples(target, repeats.tolist()) if resampled else [None]
        values, finite = self.test_rows(target).scores(predict, metrics, resamples)
        if final and not finite.all():
            raise FedbenchError(
                f"{self.method} predicted NaN or infinity for silo {target.hospital!r} in repeat "
                f"{draw.repeats[finite.argmin()]}. Look for such values in its inputs, a division by zero, or too high "
                "a learning rate."
            )
        return self._in_each_repeat(values)

    def _in_each_repeat(self, values: np.ndarray) -> np.ndarray:
        return values.repeat(len(self.draw.repeats), 0) if len(values) < len(self.draw.repeats) else values
