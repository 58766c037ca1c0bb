"""A `Benchmark` of scans: its model and its references."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedbench.core import Budget, Learner
from fedbench.datasets.scans.studies import Studies
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.scores import Series
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.learners.imaging import MonaiUNet, NnUNet
from fedbench.models.spec import ModelSpec, Problem
from fedbench.outcomes.segmentation import Segmentation

REPEATS = 1000


@dataclass(frozen=True)
class FoldReferences:
    """Each client's own ensemble, the pooled one, and an untrained threshold."""

    # They are kept as checkpoints and predictions, and not as scores.
    key = None

    def evaluate(
        self, benchmark: Benchmark, method: Method | None, options: Options, earlier: Mapping[Series, np.ndarray]
    ) -> Mapping[Series, np.ndarray]:
        evaluator = ScanEvaluator(benchmark)
        with evaluator.workspace(None, options) as root:
            return evaluator.score(evaluator.predictions(None, options, root), options).values


@dataclass(frozen=True)
class _Given:
    """A learner that needs nothing of the problem. It is a value, so that a site's rebuilt benchmark equals ours."""

    learner: Learner

    def __call__(self, problem: Problem) -> Learner:
        return self.learner


def of_scans(learner: NnUNet | MonaiUNet, budget: Budget, outcome: Segmentation, **others: Any) -> Benchmark:
    """Return a benchmark whose `data` are `Scans` and whose `design` is `Folds`."""
    model = ModelSpec(kind="nnunet", learner=_Given(learner), offers=frozenset({"imaging"}), budget=budget)
    metrics, references = tuple(outcome.metrics), (FoldReferences(),)
    return Benchmark(outcome=outcome, metrics=metrics, model=model, references=references, repeats=REPEATS, **others)


def with_learner(benchmark: Benchmark, learner: NnUNet | MonaiUNet) -> Benchmark:
    return replace(benchmark, model=replace(benchmark.model, learner=_Given(learner)))


def with_studies(benchmark: Benchmark, load: Callable[[], Studies]) -> Benchmark:
    return replace(benchmark, data=replace(ScanEvaluator(benchmark).data, load=load))
