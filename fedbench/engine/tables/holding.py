"""Tables as a `Holding`, and the engine that runs their repeats in this process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedbench.batching import as_batch, of_all_repeats
from fedbench.core import Predictor, Strategy
from fedbench.engine.arms import Arm, Member, Target
from fedbench.engine.in_process import BatchedEngine
from fedbench.engine.tables.experiment import Draw, Experiment
from fedbench.engine.trials import Conditions, Finished, Trial
from fedbench.errors import FedbenchError
from fedbench.learners.rows import TableRows
from fedbench.outcomes.base import Outcome


@dataclass
class TableHolding:
    """With no `metrics`, the scores are the outputs themselves."""

    draw: Draw
    repeat: Tensor
    method: str
    metrics: Sequence[str] | None
    _training: dict[Member, TableRows] = field(default_factory=dict, init=False)
    _scored: dict[Target, tuple[TableRows, np.ndarray]] = field(default_factory=dict, init=False)

    def training(self, member: Member) -> TableRows:
        if member not in self._training:
            self._training[member] = self._rows(member.hospitals, *self.draw.training(member))
        return self._training[member]

    def score(self, target: Target, predict: Predictor, final: bool) -> np.ndarray:
        draw, outcome = self.draw, self.draw.experiment.outcome
        if target not in self._scored:
            self._scored[target] = self._rows((target.hospital,), draw.scored(target)), draw.truth(target)
        rows, truth = self._scored[target]
        outputs = of_all_repeats(checked(predict, rows, outcome).to("cpu", torch.float64))
        if len(outputs) < len(draw.repeats):
            outputs = outputs.repeat(len(draw.repeats), 0)
        if self.metrics is None:
            return outputs
        if np.isfinite(outputs).all():
            return score(outputs, truth, outcome, self.metrics)
        finite = np.isfinite(outputs).reshape(len(outputs), -1).all(1)
        if final and not draw.validation:
            raise FedbenchError(
                f"{self.method} predicted NaN or infinity for silo {target.hospital!r} in repeat "
                f"{draw.repeats[finite.argmin()]}. Look for a division by zero or too high a learning rate."
            )
        values = np.full((len(outputs), len(self.metrics)), np.nan)
        if finite.any():
            values[finite] = score(outputs[finite], truth[finite], outcome, self.metrics)
        return values

    def _rows(self, hospitals: Sequence[str], *positions_and_targets: np.ndarray) -> TableRows:
        table = torch.from_numpy(self.draw.experiment.table_of(hospitals))
        return TableRows(table, *(as_batch(part, self.repeat) for part in positions_and_targets))


@np.errstate(invalid="ignore", over="ignore")
def score(outputs: np.ndarray, truth: np.ndarray, outcome: Outcome, metrics: Sequence[str]) -> np.ndarray:
    """(repeats, metrics)."""
    return np.stack([outcome.metric(name).compute(outputs, truth) for name in metrics], 1)


def checked(predict: Predictor, rows: TableRows, outcome: Outcome) -> Tensor:
    outputs, shape = predict(rows), (len(rows), *outcome.shape)
    if not isinstance(outputs, Tensor) or outputs.shape != shape:
        found = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs).__name__
        each = "one logit" if outcome.name == "binary" else f"the {outcome.name} outcome's outputs"
        raise FedbenchError(f"Predictions must be {each} per patient, of shape {shape}, not {found}.")
    return outputs


@dataclass(frozen=True)
class TableEngine:
    experiment: Experiment
    metrics: Sequence[str] | None

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.experiment.learner, self.experiment.budget, self.experiment.seed)

    @property
    def outcome(self) -> Outcome:
        return self.experiment.outcome

    def held_out(self, hospital: str) -> int:
        return Draw(self.experiment, np.arange(1), validation=True).split(hospital).test.shape[1]

    def run(self, trials: Sequence[Trial]) -> Iterator[Finished]:
        last: Draw | None = None

        def holding(trial: Trial, repeats: np.ndarray, repeat: Tensor) -> TableHolding:
            nonlocal last
            # Candidates are tried on the same rows.
            if last is None or last.validation != trial.tuning or not np.array_equal(last.repeats, repeats):
                last = Draw(self.experiment, repeats, validation=trial.tuning)
            metrics = [self.outcome.criterion] if trial.tuning else self.metrics
            return TableHolding(last, repeat, trial.strategy.name, metrics)

        return BatchedEngine(self.conditions, holding).run(trials)


def predictions(
    strategy: Strategy, arms: Sequence[Arm], experiment: Experiment, repeats: np.ndarray
) -> list[np.ndarray]:
    """The (repeats, patients, ...) outputs for each target of each arm, in order."""
    trials = [Trial(strategy, arm, repeats) for arm in arms]
    finished = list(TableEngine(experiment, None).run(trials))
    return [
        np.concatenate([one.scores[target] for one in finished if one.trial is trial])
        for trial in trials
        for target in trial.arm.targets
    ]
