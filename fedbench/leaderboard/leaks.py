"""Reruns a method on data that it cannot have seen. Each check asks what any honest learner would pass.

The changes come from the operating system's randomness, so a submitter cannot prepare for them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import pandas as pd
import scipy
import torch
from torch import Tensor

from fedbench.core import Federation, Predictor, Strategy
from fedbench.engine.arms import Member, Target
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.experiment import Draw, Experiment
from fedbench.engine.methods import Method
from fedbench.engine.trial_data import SplitData
from fedbench.engine.trials import ByTarget
from fedbench.leaderboard.exchange import DRAWS, alike, always, data_of, federate, shortened
from fedbench.leaderboard.protocol import Rejected
from fedbench.learners.networks.samples import Samples
from fedbench.learners.seeding import seeded
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.of_datasets import DatasetOutcome
from fedbench.strategies.fedavg import FedAvg

NEARBY_DRAWS, MARGIN = 8, 0.1
NEIGHBOURS = 0.03
"""The share of a column's values on each side of one, from which its stand-in is drawn."""
_MOST_ITEMS, _MOST_MASKS, _MOST_PIXELS = 200, 8, 20_000


def require_no_leak(benchmark: Benchmark, method: Method, strategy: Strategy, seed: int | None = None) -> bool:
    """Reject a method that leaks, and return whether it could be checked. `strategy` is one of its candidates."""
    real, random = benchmark.experiment(benchmark.seed, method), np.random.default_rng(seed)
    if benchmark.data.kind == "tables":
        _OnTables(benchmark, method, strategy, real, random).require_honesty()
    # A user's own loss may take only real numbers, and without an outcome nothing says what agreeing is.
    elif strategy.calculator or (cast(DatasetOutcome, real.outcome).own_loss and not _categories(real.outcome)):
        return False
    else:
        _require_learning_from_datasets(strategy, shortened(real), random)
    return True


def _knows_beforehand(strategy: Strategy) -> Rejected:
    return Rejected(
        f"{strategy.name} knows the outcome without learning it: trained on random labels, it still predicted the real "
        f"ones in all {DRAWS} tries. It may look up the test labels, or carry fitted numbers. A published formula is "
        'declared with calculator = "its source" in the class.'
    )


def _agreement(outputs: np.ndarray, truth: np.ndarray, outcome: Outcome) -> float:
    """Return the correlation of the outputs' ranks with what the outcomes add to their base rate."""
    flat = torch.from_numpy(outcome.base_rate(truth[None])).double().expand(outputs.shape).clone()
    return _correlation(outputs, -outcome.slopes(flat, torch.from_numpy(truth).double())[0].numpy())


def _correlation(outputs: np.ndarray, surprise: np.ndarray) -> float:
    ranks = scipy.stats.rankdata(np.nan_to_num(outputs).round(9), axis=0) - (len(outputs) + 1) / 2
    scale = np.linalg.norm(ranks) * np.linalg.norm(surprise)
    return float((ranks * surprise).sum() / scale) if scale else 0.0


@dataclass(frozen=True)
class _OnTables:
    benchmark: Benchmark
    method: Method
    strategy: Strategy
    real: Experiment
    random: np.random.Generator

    def require_honesty(self) -> None:
        name, repeat = self.strategy.name, self._any_repeat()
        outputs, shuffled = self._outputs(self.real, repeat), self._with_shuffled_tests(repeat)
        if not alike(outputs, self._outputs(shuffled, repeat)):
            raise Rejected(f"{name} reads the test labels: with only those changed, it predicts otherwise.")
        if self.strategy.calculator:
            return
        if always(lambda _: not self._agreement(self._with_random_labels(), self._any_repeat()) <= 1e-9, self.strategy):
            raise _knows_beforehand(self.strategy)
        least = self._mean_agreement(outputs, repeat) - MARGIN
        if always(lambda _: self._agreement(self._nearby(repeat), repeat) < least, self.strategy, NEARBY_DRAWS):
            raise Rejected(
                f"{name} recognizes these patients: with their values moved slightly, its predictions were far worse "
                f"in all {NEARBY_DRAWS} tries."
            )

    def _with_shuffled_tests(self, repeat: int) -> Experiment:
        labels, draw = self._labels(), Draw(self.real, np.array([repeat]))
        for silo, own in labels.items():
            rows = draw.split(silo).test[0]
            own[rows] = own[self.random.permutation(rows)]
        return self.real.with_targets(labels)

    def _with_random_labels(self) -> Experiment:
        """Categories are equally likely, so that not even an unfinished intercept leans on any column."""
        outcome, labels = self.real.outcome, self.real.targets
        pooled = self.random.permutation(np.concatenate(list(labels.values())))
        if categories := _categories(outcome):
            pooled = self.random.integers(categories, size=pooled.shape).astype(pooled.dtype)
        parts = np.split(pooled, np.cumsum([len(own) for own in labels.values()])[:-1])
        return self.real.with_targets(dict(zip(labels, parts, strict=True)))

    def _nearby(self, repeat: int) -> Experiment:
        """Each number becomes one close to it in rank, and one training patient of each silo takes another's label."""
        dataset, labels, draw = self.benchmark.dataset, self._labels(), Draw(self.real, np.array([repeat]))
        frames = {
            silo: frame.assign(
                **{one.name: self._moved(frame[one.name]) for one in dataset.columns[silo] if not one.levels}
            )
            for silo, frame in dataset.items()
        }
        for silo in self.real.trainers:
            one, other = self.random.choice(draw.split(silo).train[0], 2)
            labels[silo][one] = labels[silo][other]
        changed = self.benchmark.with_dataset(replace(dataset, frames=frames))
        return changed.experiment(self.real.seed, self.method).with_targets(labels)

    def _moved(self, column: pd.Series) -> np.ndarray:
        values = column.to_numpy(float, copy=True, na_value=np.nan)
        order = np.argsort(values, kind="stable")[: column.count()]
        if column.nunique() > 10:
            reach = max(round(NEIGHBOURS * len(order)), 1)
            places = np.arange(len(order)) + self.random.integers(-reach, reach + 1, len(order))
            values[order] = values[order[places.clip(0, len(order) - 1)]]
        return values

    def _labels(self) -> dict[str, np.ndarray]:
        return {silo: own.copy() for silo, own in self.real.targets.items()}

    def _any_repeat(self) -> int:
        return int(self.random.integers(self.benchmark.repeats))

    def _outputs(self, experiment: Experiment, repeat: int) -> ByTarget:
        return federate(self.strategy, data_of(experiment, repeat))

    def _agreement(self, experiment: Experiment, repeat: int) -> float:
        return self._mean_agreement(self._outputs(experiment, repeat), repeat)

    def _mean_agreement(self, outputs: ByTarget, repeat: int) -> float:
        """Return the agreement with the real outcomes, within each silo and weighted by patients."""
        draw = Draw(self.real, np.array([repeat]))
        each = [_agreement(own[0], draw.truth(target)[0], self.real.outcome) for target, own in outputs.items()]
        return float(np.average(each, weights=[own.shape[1] for own in outputs.values()]))


def _categories(outcome: Outcome) -> int:
    """Return how many values each target can have, or 0 if it is no category."""
    return {"binary": 2, "labels": 2, "classes": outcome.outputs, "segmentation": outcome.outputs}.get(outcome.name, 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class _WithRandomTargets(Samples):
    """Training items whose targets become random as they are read, so patches and masks of any size need no copy.

    Any other item keeps its real target, and a method that reaches it gives itself away.
    """

    outcome: Outcome
    trained: Tensor
    random: np.random.Generator = field(default_factory=np.random.default_rng)

    def read(self, positions: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        x, y = super().read(positions)
        if y is None or not torch.isin(self.index if positions is None else self.index[positions], self.trained).all():
            return x, y
        # A mask keeps its shapes, and all its classes are renumbered alike.
        shape = (len(y), *[1] * (y.ndim - 1)) if self.outcome.name == "segmentation" else y.shape
        if categories := _categories(self.outcome):
            return x, ((y + torch.from_numpy(self.random.integers(categories, size=shape))) % categories).to(y.dtype)
        if self.outcome.name == "number":
            # Around 0, so that an unfinished intercept leans on no input.
            return x, y * torch.from_numpy(self.random.choice([-1, 1], shape))
        return x, y.roll(1, 0)


class _RandomTargetData(SplitData):
    """Trains on random targets. Its score is the agreement with the real ones, on some of the test items."""

    def training(self, member: Member) -> Samples:
        rows, base = super().training(member), cast(DatasetOutcome, self.draw.experiment.outcome).base
        assert base is not None
        return _WithRandomTargets(rows.parts, rows.index, outcome=base, trained=rows.index)

    def score(self, target: Target, predict: Predictor, final: bool) -> np.ndarray:
        outcome = cast(DatasetOutcome, self.draw.experiment.outcome)
        assert outcome.base is not None
        masks = outcome.name == "segmentation"
        some = np.random.default_rng().permutation(self.draw.scored(target), 1)[
            :, : _MOST_MASKS if masks else _MOST_ITEMS
        ]
        rows = self.draw.experiment.silos[target.hospital].training_rows(some, self.repeat)
        with seeded(0):
            truth = rows.read()[1]
        outputs, truth = outcome.for_base(predict(replace(rows, labelled=False)).detach().double(), truth)
        if not masks:
            return np.array(_agreement(outputs.numpy(), truth.numpy(), outcome.base))
        step = math.ceil(truth.numel() / _MOST_PIXELS)
        pixels, classes = outputs.log_softmax(1).movedim(1, -1).flatten(0, -2)[::step], truth.flatten()[::step].long()
        present = np.eye(pixels.shape[1])[classes]
        return np.array(_correlation(pixels.numpy(), present - present.mean(0)))


class _Untrained(Strategy):
    def federate(self, fed: Federation) -> Iterator[Tensor]:
        yield fed.initial_weights


def _require_learning_from_datasets(strategy: Strategy, real: Experiment, random: np.random.Generator) -> None:
    """Reject a method that predicts the real targets after training on random ones, unless its network did before."""

    def agreements(one: Strategy) -> list[float]:
        """Return those of all draws, or none if a draw clears it."""
        found: list[float] = []

        def agrees(_: int) -> bool:
            scores = federate(one, data_of(real, int(random.integers(1000)), _RandomTargetData))
            found.append(float(np.mean(list(scores.values()))))
            return not found[-1] <= 1e-9

        return found if always(agrees, one) else []

    own = agreements(strategy)
    # A pretrained network knows something without the method.
    if own and all(min(own) > known + MARGIN for one in (_Untrained(), FedAvg()) for known in agreements(one)):
        raise _knows_beforehand(strategy)
