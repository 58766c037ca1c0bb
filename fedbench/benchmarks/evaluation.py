"""Runs a strategy in some arms, for a batch of repeats. Test labels enter only after it has predicted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbench.batching import one_thread
from fedbench.benchmarks.arms import Arm, Member, Target
from fedbench.benchmarks.base import Cost
from fedbench.benchmarks.experiment import Draw, Experiment
from fedbench.benchmarks.methods import blamed_on_method
from fedbench.core import Predictor, Strategy
from fedbench.errors import FedbenchError, raise_if_interrupted
from fedbench.learners.rows import TableRows
from fedbench.metrics.catalog import metric
from fedbench.randomness import Random
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site, global_predictor


class Predictions(NamedTuple):
    logits: list[np.ndarray]
    """(repeats, patients) for each target of each arm, in order."""
    cost: Cost
    """Of the first arm."""
    looped_because: str | None


@dataclass(frozen=True)
class Evaluation:
    values: np.ndarray
    """(repeats, targets of all arms, metrics)."""
    cost: Cost
    looped_because: str | None = None
    choices: np.ndarray | None = None
    """Which candidate each repeat took."""


def evaluate(strategy: Strategy, arms: Sequence[Arm], draw: Draw, metrics: Sequence[str]) -> Evaluation:
    predictions = predict(strategy, arms, draw)
    targets = [target for arm in arms for target in arm.targets]
    for target, logits in zip(targets, predictions.logits, strict=True):
        require_finite(strategy, target, logits, draw)
    return Evaluation(score(predictions.logits, targets, draw, metrics), predictions.cost, predictions.looped_because)


def require_finite(strategy: Strategy, target: Target, logits: np.ndarray, draw: Draw) -> None:
    if not np.isfinite(logits).all():
        repeat = draw.repeats[np.isfinite(logits).all(1).argmin()]
        raise FedbenchError(
            f"{strategy.name} predicted NaN or infinity for silo {target.hospital!r} in repeat {repeat}. "
            "Look for a division by zero or too high a learning rate."
        )


def score(logits: Sequence[np.ndarray], targets: Sequence[Target], draw: Draw, metrics: Sequence[str]) -> np.ndarray:
    """(repeats, targets, metrics)."""
    truth = {target: draw.truth(target) for target in set(targets)}
    values = np.empty((len(draw.repeats), len(targets), len(metrics)))
    for column, compute in enumerate(metric(name).compute for name in metrics):
        for cell, target in enumerate(targets):
            values[:, cell, column] = compute(logits[cell], truth[target])
    return values


def predict(strategy: Strategy, arms: Sequence[Arm], draw: Draw) -> Predictions:
    """All repeats at once under vmap or, if the strategy branches on data, one by one with the same result."""
    repeat = _Repeat(draw.experiment, strategy, arms)
    training = [tuple(map(torch.from_numpy, draw.training(member))) for member in repeat.members]
    scored = [torch.from_numpy(draw.scored(target)) for target in repeat.targets]
    numbers = torch.from_numpy(np.array(draw.repeats, dtype=np.int64))
    looped_because = None
    with one_thread():
        if len(numbers) > 1:
            shared = [positions[0] if len(positions) == 1 else positions for positions in scored]
            axes = [None if len(positions) == 1 else 0 for positions in scored]
            try:
                logits = torch.func.vmap(repeat, in_dims=(0, 0, axes))(numbers, training, shared)
                return Predictions([_array(part) for part in logits], repeat.cost, None)
            except Exception as error:
                raise_if_interrupted(error)
                # A real fault comes up again in the loop, where its message is plainer.
                looped_because = f"{type(error).__name__}: {str(error).partition('. ')[0]}"
        with blamed_on_method():
            each = [
                repeat(number, [(rows[r], y[r]) for rows, y in training], [rows[r % len(rows)] for rows in scored])
                for r, number in enumerate(numbers)
            ]
    return Predictions([_array(torch.stack(parts)) for parts in zip(*each, strict=True)], repeat.cost, looped_because)


def _array(logits: Tensor) -> np.ndarray:
    return logits.detach().to("cpu", torch.float64).contiguous().numpy()


class _Repeat:
    """One repeat of all arms, as a function of tensors."""

    def __init__(self, experiment: Experiment, strategy: Strategy, arms: Sequence[Arm]) -> None:
        self.experiment, self.strategy, self.arms = experiment, strategy, arms
        self.members = list(dict.fromkeys(member for arm in arms for member in arm.members))
        self.targets = list(dict.fromkeys(target for arm in arms for target in arm.targets))
        self.cost = Cost()
        groups = {member.hospitals for member in self.members} | {(target.hospital,) for target in self.targets}
        self._tables = {group: torch.from_numpy(experiment.table_of(group)) for group in groups}

    def __call__(self, number: Tensor, training: Sequence[Sequence[Tensor]], scored: Sequence[Tensor]) -> list[Tensor]:
        random = Random(number, (self.experiment.seed,))
        rows = {
            member: TableRows(self._tables[member.hospitals], *positions_and_labels)
            for member, positions_and_labels in zip(self.members, training, strict=True)
        }
        unlabelled = {
            target: TableRows(self._tables[(target.hospital,)], positions)
            for target, positions in zip(self.targets, scored, strict=True)
        }
        logits = []
        for arm in self.arms:
            predictors, cost = self._federate(arm, rows, random)
            logits += [checked(predictors[target.hospital], unlabelled[target]) for target in arm.targets]
            if arm is self.arms[0]:
                self.cost = self.cost.or_more(cost)
        return logits

    def _federate(
        self, arm: Arm, rows: Mapping[Member, TableRows], random: Random
    ) -> tuple[dict[str, Predictor], Cost]:
        """A predictor for each target: a member's own, or the global one for a hospital that took no part."""
        shared = (self.strategy, self.experiment.learner, self.experiment.budget)
        sites = {member: Site(member.name, rows[member], *shared, random) for member in arm.members}
        server = Server(*shared, LocalLink(sites.values()), random)
        weights = server.run()
        model = server.setup.model(self.experiment.learner, self.strategy)
        hospitals = {target.hospital for target in arm.targets}
        predictors = dict.fromkeys(hospitals, global_predictor(self.strategy, model, weights))
        for member, site in sites.items():
            if hospitals.intersection(member.hospitals):
                predictors |= dict.fromkeys(member.hospitals, site.predictor(server.setup, weights))
        trainings = max(site.memory.trainings for site in sites.values())
        return predictors, Cost(server.rounds_used, server.bytes_sent, trainings)


def checked(predictor: Predictor, rows: TableRows) -> Tensor:
    logits = predictor(rows)
    if not isinstance(logits, Tensor) or logits.shape != (len(rows),):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        raise FedbenchError(f"Predictions must be one logit per patient, of shape ({len(rows)},), not {found}.")
    return logits
