"""What a final fit is: the same benchmark and method as in a run, on all rows."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

from fedbench.columns import Column
from fedbench.core import Learner, privacy_of
from fedbench.engine.methods import Method
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.engine.tables.experiment import Experiment
from fedbench.engine.tables.features import Features, model_columns
from fedbench.engine.tables.splits import AllRows
from fedbench.errors import FedbenchError
from fedbench.learners.linear import Linear
from fedbench.learners.rescaled import Rescaled

EXACT_METHODS = ("glore", "shared-slopes")
"""These are fitted by maximum likelihood, as a statistician expects, unless a penalty is asked for."""
LEFT_OUT = 50
"""The most sites that are left out in turn, unless more are asked for."""
# It moves no estimate that the data determines, and keeps the others finite.
_FAINT = 1e-6
_OUTCOMES = ("binary", "classes", "labels", "number", "survival")


@dataclass(frozen=True)
class FinalPlan:
    benchmark: TabularBenchmark
    method: Method
    columns: tuple[Column, ...]
    """Those that some site has."""
    penalty: float | None = None
    """Of a linear model. None is the method's default."""

    def __post_init__(self) -> None:
        if reason := self.benchmark.unsuited(self.method):
            raise FedbenchError(reason)
        if (outcome := self.benchmark.outcome.name) not in _OUTCOMES:
            raise FedbenchError(f"A final model's report knows the outcomes {', '.join(_OUTCOMES)}, and not {outcome}.")
        if privacy_of(self.method.strategy):
            raise FedbenchError("No epsilon covers a final model's standard errors and report. Leave it out.")
        if type(self.benchmark).experiment is not TabularBenchmark.experiment:
            raise FedbenchError(f"{self.benchmark.name} scales its columns by a fixed split, so it has no final model.")
        if self.penalty is not None and not (self._linear and 0 <= self.penalty < float("inf")):
            raise FedbenchError("penalty takes a number of 0 or more, and a linear model.")

    @cached_property
    def features(self) -> Features | None:
        return self.benchmark.features_for(self.method, self.columns)

    @cached_property
    def terms(self) -> list[str]:
        """The names of the model's columns."""
        return [column.name for column in model_columns(self.features, self.columns)]

    @property
    def used_penalty(self) -> float | None:
        if not self._linear or self.penalty is not None:
            return self.penalty
        return 0.0 if self.method.name in EXACT_METHODS else self._linear.penalty

    @cached_property
    def learner(self) -> Learner:
        if not self._linear:
            return self._usual
        linear = dataclasses.replace(self._linear, penalty=self.used_penalty or _FAINT)
        return Rescaled(linear) if isinstance(self._usual, Rescaled) else linear

    def experiment(self, seed: int) -> Experiment:
        """This loads the benchmark's data."""
        return dataclasses.replace(self.benchmark.experiment(seed, self.method), learner=self.learner, splits=AllRows())

    @cached_property
    def _usual(self) -> Learner:
        return self.benchmark.learner_for(self.columns, self.method)

    @property
    def _linear(self) -> Linear | None:
        inner = self._usual.inner if isinstance(self._usual, Rescaled) else self._usual
        return inner if isinstance(inner, Linear) else None
