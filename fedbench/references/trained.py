"""The references that train: each silo alone, and all rows pooled. They get as much tuning as a method does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedbench.core import Strategy
from fedbench.data.indicators import Indicators
from fedbench.engine import arms, spill
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import Evaluator
from fedbench.engine.executor import execute
from fedbench.engine.experiment import Experiment
from fedbench.engine.local import LocalEngine
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.scores import CENTRALIZED, CENTRALIZED_MIXED, LOCAL, LOCAL_TUNED, Series
from fedbench.engine.tasks import Task
from fedbench.learners.standardized import linear_learner
from fedbench.models.linear import penalty_for
from fedbench.strategies.ridge import Mixed, Ridge
from fedbench.utils import keys

Values = Mapping[Series, np.ndarray]
_TRIALS = 6


@dataclass(frozen=True)
class SameModel:
    """The benchmark's model, trained at each silo alone (`local`) and on all rows pooled (`centralized`)."""

    by_width: bool = False
    """Whether a linear model's penalties run from a hundredth of the suite's to ten times it."""

    @property
    def key(self) -> str:
        return keys.spell(self)

    def evaluate(self, benchmark: Benchmark, method: Method | None, options: Options, earlier: Values) -> Values:
        experiment, alone = benchmark.experiment(options.seed, method), benchmark.model.alone
        strategy = Ridge(scale=_scale(benchmark)) if self.by_width and alone == Ridge() else alone
        budget = benchmark.model.pooled_budget(benchmark.budget, len(experiment.trainers))
        run = Trainer(benchmark, method, options, benchmark.budget.trials)
        return {
            LOCAL: run.alone(strategy, experiment),
            CENTRALIZED: run.together(
                strategy, replace(experiment, budget=budget), arms.centralized(experiment.trainers)
            ),
        }


@dataclass(frozen=True)
class LinearModels:
    """Whatever the model is: a ridge fit at each silo (`local-tuned`), and a pooled mixed one (`centralized-mixed`)."""

    by_width: bool = False
    trials: int | None = None
    """How many candidates they try. None gives them as many as a method gets on the benchmark's own model."""

    @property
    def key(self) -> str:
        return keys.spell(self)

    def evaluate(self, benchmark: Benchmark, method: Method | None, options: Options, earlier: Values) -> Values:
        experiment, scale = (
            linear_experiment(benchmark, method, options.seed),
            _scale(benchmark) if self.by_width else 1.0,
        )
        trials = self.trials or (_TRIALS if benchmark.chosen_model else benchmark.budget.trials)
        run = Trainer(benchmark, method, options, trials)
        is_local = benchmark.model.alone == Ridge() and not benchmark.chosen_model and LOCAL in earlier
        return {
            LOCAL_TUNED: earlier[LOCAL] if is_local else run.alone(Ridge(scale=scale), experiment),
            CENTRALIZED_MIXED: run.together(Mixed(scale=scale), experiment, arms.federated(experiment.trainers)),
        }


def linear_experiment(benchmark: Benchmark, method: Method | None, seed: int) -> Experiment:
    """Return the tables as numbers: in the method's or the benchmark's own columns, or else in all columns."""
    data = replace(benchmark.tables, load=lambda: benchmark.dataset, rescale=None)
    schema = data.schema(lambda _: Indicators.of_all(data.dataset), method.strategy.features if method else None)
    outcome = benchmark.outcome
    learner = linear_learner(len(schema.columns), outcome, 0.0, schema.flags)
    return Experiment(
        data.open(schema, outcome), learner, benchmark.design, benchmark.budget, seed, outcome, benchmark.chunk
    )


def _scale(benchmark: Benchmark) -> float:
    features = benchmark.tables.features
    indicators = features if isinstance(features, Indicators) else Indicators(benchmark.tables.columns)
    return penalty_for(len(indicators.names), benchmark.outcome) / 10


@dataclass(frozen=True)
class Trainer:
    """Tunes and scores a strategy as a reference. Its scores are (repeats, silos, metrics)."""

    benchmark: Benchmark
    method: Method | None
    options: Options
    trials: int

    def alone(self, strategy: Strategy, experiment: Experiment) -> np.ndarray:
        values = self._run(strategy, experiment, [arms.local(silo) for silo in experiment.trainers])
        return spill.spread(values, experiment.trainers, tuple(experiment.silos))

    def together(self, strategy: Strategy, experiment: Experiment, arm: arms.Arm) -> np.ndarray:
        return self._run(strategy, experiment, [replace(arm, targets=arms.tests_of(tuple(experiment.silos)))])

    def _run(self, strategy: Strategy, experiment: Experiment, memberships: Sequence[arms.Arm]) -> np.ndarray:
        candidates, identity = Method(strategy).candidates(self.trials), Evaluator(self.benchmark).identity(self.method)
        tasks = [Task(candidates, (arm,)) for arm in memberships]
        return execute(
            LocalEngine(experiment, self.benchmark.metrics), tasks, self.options, experiment.chunk, identity
        ).values
