"""Reruns a table method on data that it cannot have seen. Each check asks what any honest learner would pass.

The changes come from the operating system's randomness, so a submitter cannot prepare for them.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata

from fedbench.core import Strategy
from fedbench.designs.base import Design, Split
from fedbench.engine import arms
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.experiment import Draw, Experiment
from fedbench.engine.local import predictions
from fedbench.engine.methods import Method
from fedbench.leaderboard.protocol import Rejected
from fedbench.utils.errors import FedbenchError

RANDOM_DRAWS = 20
"""An honest method agrees with the real outcome in all of these by chance once in a million times."""
NEARBY_DRAWS, MOST_LOST = 8, 0.1
NEIGHBOURS = 0.03
"""The share of a column's values on each side of one, from which its stand-in is drawn."""

Outputs = list[np.ndarray]


@dataclass(frozen=True)
class _SameSplits:
    """The real data's splits, whatever the labels have become."""

    splits: Design
    strata: Mapping[str, np.ndarray]

    def draw(
        self, silo: str, labels: np.ndarray, seed: int, repeats: np.ndarray, patients: np.ndarray | None = None
    ) -> Split:
        return self.splits.draw(silo, self.strata[silo], seed, repeats, patients)

    def train_size(self, patients: int) -> int:
        return self.splits.train_size(patients)


class LeakChecks:
    def __init__(
        self, benchmark: Benchmark, method: Method, strategy: Strategy, random: np.random.Generator | None = None
    ) -> None:
        """`strategy` is one of the method's candidates."""
        self._benchmark, self._method, self._strategy = benchmark, method, strategy
        self._random, real = random or np.random.default_rng(), benchmark.experiment(benchmark.seed, method)
        self._real = dataclasses.replace(real, splits=_SameSplits(real.splits, real.strata))

    def require_honesty(self) -> None:
        repeat = self._any_repeat()
        outputs = self._outputs(self._real, repeat)
        self._blind_to_test_labels(outputs, repeat)
        if not self._strategy.calculator:
            self._knows_nothing_beforehand()
            self._holds_for_nearby_patients(outputs, repeat)

    def _blind_to_test_labels(self, outputs: Outputs, repeat: int) -> None:
        labels = {silo: own.copy() for silo, own in self._real.labels.items()}
        for silo, rows in self._test_rows(repeat).items():
            labels[silo][rows] = labels[silo][self._random.permutation(rows)]
        again = self._outputs(dataclasses.replace(self._real, labels=labels), repeat)
        if not all(np.allclose(*pair, 1e-6, 1e-6, equal_nan=True) for pair in zip(outputs, again, strict=True)):
            raise Rejected(
                f"{self._method.name} reads the test labels: with only those changed, it predicts otherwise."
            )

    def _knows_nothing_beforehand(self) -> None:
        def agrees() -> bool:
            repeat = self._any_repeat()
            return not self._agreement(self._outputs(self._with_random_labels(), repeat), repeat) <= 1e-9

        if self._always(agrees, RANDOM_DRAWS):
            raise Rejected(
                f"{self._method.name} knows the outcome without learning it: trained on random labels, it still "
                f"predicted the real ones in all {RANDOM_DRAWS} tries. It may load the dataset, or carry fitted "
                'numbers. A published formula is declared with calculator = "its source" in the class.'
            )

    def _holds_for_nearby_patients(self, outputs: Outputs, repeat: int) -> None:
        real = self._agreement(outputs, repeat)
        if self._always(
            lambda: self._agreement(self._outputs(self._nearby(repeat), repeat), repeat) < real - MOST_LOST,
            NEARBY_DRAWS,
        ):
            raise Rejected(
                f"{self._method.name} recognizes these patients: with their values moved slightly, its predictions "
                f"were far worse in all {NEARBY_DRAWS} tries."
            )

    def _always(self, suspect: Callable[[], bool], draws: int) -> bool:
        """One innocent draw clears it, so an honest method needs few. One in which it fails clears nothing."""
        failures = 0
        for _ in range(draws):
            try:
                if not suspect():
                    return False
            except FedbenchError as error:
                if (failures := failures + 1) == draws:
                    raise Rejected(f"{self._method.name} fails on data that it has not seen: {error}") from error
        return True

    def _with_random_labels(self) -> Experiment:
        """Categories are equally likely, so that not even an unfinished intercept leans on any column."""
        outcome, labels = self._real.outcome, self._real.labels
        pooled = self._random.permutation(np.concatenate(list(labels.values())))
        if outcome.name in ("binary", "classes", "labels"):
            pooled = self._random.integers(
                outcome.outputs if outcome.name == "classes" else 2, size=pooled.shape
            ).astype(pooled.dtype)
        parts = np.split(pooled, np.cumsum([len(own) for own in labels.values()])[:-1])
        return dataclasses.replace(self._real, labels=dict(zip(labels, parts, strict=True)))

    def _nearby(self, repeat: int) -> Experiment:
        """Each number becomes one close to it in rank, and one training patient of each silo takes another's label."""
        dataset = self._benchmark.dataset
        frames = {
            silo: frame.assign(
                **{one.name: self._moved(frame[one.name]) for one in dataset.columns[silo] if not one.levels}
            )
            for silo, frame in dataset.items()
        }
        changed = dataclasses.replace(self._benchmark, load=lambda: dataclasses.replace(dataset, frames=frames))
        labels, draw = (
            {silo: own.copy() for silo, own in self._real.labels.items()},
            Draw(self._real, np.array([repeat])),
        )
        for silo, own in labels.items():
            one, other = self._random.choice(draw.split(silo).train[0], 2)
            own[one] = own[other]
        found = changed.experiment(self._real.seed, self._method)
        return dataclasses.replace(found, labels=labels, splits=self._real.splits)

    def _moved(self, column: pd.Series) -> np.ndarray:
        values = column.to_numpy(float, copy=True, na_value=np.nan)
        order = np.argsort(values, kind="stable")[: column.count()]
        if column.nunique() > 10:
            reach = max(round(NEIGHBOURS * len(order)), 1)
            places = np.arange(len(order)) + self._random.integers(-reach, reach + 1, len(order))
            values[order] = values[order[places.clip(0, len(order) - 1)]]
        return values

    def _any_repeat(self) -> int:
        return int(self._random.integers(self._benchmark.repeats))

    def _test_rows(self, repeat: int) -> dict[str, np.ndarray]:
        draw = Draw(self._real, np.array([repeat]))
        return {silo: draw.split(silo).test[0] for silo in self._real.tables}

    def _outputs(self, experiment: Experiment, repeat: int) -> Outputs:
        everyone = arms.federated(list(experiment.tables))
        return [own[0] for own in predictions(self._strategy, [everyone], experiment, np.array([repeat]))]

    def _agreement(self, outputs: Outputs, repeat: int) -> float:
        """The correlation of the outputs' ranks with the real outcomes, within each silo and weighted by patients."""
        outcome, total, patients = self._real.outcome, 0.0, 0
        for own, (silo, rows) in zip(outputs, self._test_rows(repeat).items(), strict=True):
            truth = self._real.labels[silo][rows]
            flat = torch.from_numpy(outcome.base_rate(truth[None])).double().expand(own.shape).clone()
            surprise = -outcome.slopes(flat, torch.from_numpy(truth).double())[0].numpy()
            ranks = rankdata(np.nan_to_num(own).round(9), axis=0) - (len(own) + 1) / 2
            if scale := np.linalg.norm(ranks) * np.linalg.norm(surprise):
                total += len(own) * float((ranks * surprise).sum()) / scale
            patients += len(own)
        return total / patients
