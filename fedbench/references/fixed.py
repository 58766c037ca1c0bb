"""The references that no federation trains: the base rate, and published calculators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedbench.datasets.tabular import TabularDataset
from fedbench.engine import arms, spill
from fedbench.engine.arms import Target
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.experiment import Draw, Experiment
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.scores import Series
from fedbench.outcomes.base import score

Values = Mapping[Series, np.ndarray]
Outputs = Callable[[Draw, Target], np.ndarray | None]
"""The (repeats, rows, ...) outputs for a target's test rows, or None if it can have none."""

BASE_RATE = Series("base-rate", "untrained")


@dataclass(frozen=True)
class BaseRate:
    """A reference that gives every patient the outcome's `base_rate` of their silo's training rows."""

    key = None

    def evaluate(self, benchmark: Benchmark, method: Method | None, options: Options, earlier: Values) -> Values:
        return {BASE_RATE: self.scores(benchmark.experiment(options.seed), options.repeats, benchmark.metrics)}

    def scores(self, experiment: Experiment, repeats: Sequence[int], metrics: Sequence[str]) -> np.ndarray:
        def outputs(draw: Draw, target: Target) -> np.ndarray | None:
            train, test = draw.split(target.hospital)
            if not train.size:
                return None
            rates = experiment.outcome.base_rate(experiment.silos[target.hospital].targets.take(train, axis=0))
            return rates[:, None].repeat(test.shape[1], axis=1)

        return score_outputs(outputs, experiment, repeats, metrics)


@dataclass(frozen=True)
class Calculator:
    """Fixed outputs for each patient of a table, as from a published formula."""

    name: str
    outputs: Callable[[TabularDataset, str], np.ndarray]
    key = None

    def evaluate(self, benchmark: Benchmark, method: Method | None, options: Options, earlier: Values) -> Values:
        found = self.scores(benchmark.dataset, benchmark.experiment(options.seed), options.repeats, benchmark.metrics)
        return {Series(self.name, "untrained"): found}

    def scores(
        self, dataset: TabularDataset, experiment: Experiment, repeats: Sequence[int], metrics: Sequence[str]
    ) -> np.ndarray:
        known = {silo: self.outputs(dataset, silo) for silo in experiment.silos}
        return score_outputs(
            lambda draw, one: known[one.hospital].take(draw.scored(one), 0), experiment, repeats, metrics
        )


def score_outputs(
    outputs: Outputs, experiment: Experiment, repeats: Sequence[int], metrics: Sequence[str]
) -> np.ndarray:
    """Return the (repeats, silos, metrics) scores of outputs that were made outside the engine."""
    design, numbers, step = experiment.design, np.asarray(repeats), experiment.chunk or 1
    values, trainings = spill.undefined(len(numbers), len(experiment.silos), len(metrics)), design.trainings(numbers)
    groups = [np.flatnonzero(trainings == one) for one in np.unique(trainings)] if design.resamples else None
    for rows in groups or np.split(np.arange(len(numbers)), range(step, len(numbers), step)):
        draw = Draw(experiment, trainings[rows[:1] if groups else rows])
        for column, target in enumerate(arms.tests_of(tuple(experiment.silos))):
            if draw.scored(target).size and (found := outputs(draw, target)) is not None:
                resamples = draw.resamples(target, numbers[rows].tolist()) if groups else [None]
                values[rows, column] = score(found, draw.truth(target), experiment.outcome, metrics, resamples)
                spill.release(values)
    return values


def calculators_of(benchmark: Benchmark) -> dict[str, Calculator]:
    return {one.name: one for one in benchmark.references if isinstance(one, Calculator)}
