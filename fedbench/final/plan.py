"""What a final fit is: the default regression, or the same benchmark and method as in a run, on all rows."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedbench.columns import Column, as_numbers
from fedbench.core import Learner, privacy_of
from fedbench.data.features import Features
from fedbench.data.indicators import Indicators
from fedbench.data.tables import TableSchema
from fedbench.designs.all_rows import AllRows
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.experiment import Experiment
from fedbench.engine.methods import Method
from fedbench.final.entries import Entries
from fedbench.final.formulas.model_formula import ModelFormula
from fedbench.final.formulas.parsing import read_formula
from fedbench.final.formulas.published import published_formula
from fedbench.final.likelihood import WITH_ROW_LOSS
from fedbench.learners.linear import Linear
from fedbench.learners.rescaled import Rescaled
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.counts import Counts
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.scalars import number

EXACT_METHODS = ("glore", "shared-slopes")
"""These are fitted by maximum likelihood, as a statistician expects, unless a penalty is asked for."""
DEFAULT_METHOD = "shared-slopes"
"""The default fit has this method's model, and a study names it so."""
IMPUTE, DROP, INDICATOR = INCOMPLETE = ("impute", "drop", "indicator")
LEFT_OUT = 50
"""The most sites that are left out in turn, unless more are asked for."""
# It moves no estimate that the data determines, and keeps the others finite.
_FAINT = 1e-6


def has_intercept(outcome: Outcome) -> bool:
    """Return whether the level of a single output matters, as it does not to Cox's partial likelihood."""
    return bool(outcome.shape) or not outcome.shift_free


def against_the_first(outcome: Outcome) -> bool:
    """Return whether only the differences of a patient's outputs matter, as they do for classes."""
    return bool(outcome.shape) and outcome.shift_free


@dataclass(frozen=True)
class FinalTerms:
    """A user's choices for a final fit, as a deployment's study stores them."""

    penalty: float | None = None
    incomplete: str | None = None
    """What becomes of rows with gaps. It is set for the default model, and None for a method that the user named."""
    formula: str | None = None
    published: Mapping[str, float] | None = None
    """A given model's estimates, by term."""
    at: float | None = None

    def plan(self, benchmark: Benchmark, method: Method, columns: Sequence[Column] | None = None) -> "FinalPlan":
        """Return the plan, unless its formula is faulty. That may name `columns`, which are by default all."""
        columns, outcome = benchmark.tables.columns if columns is None else columns, benchmark.outcome
        formula = None if self.formula is None else read_formula(self.formula, columns)
        if self.published is not None:
            formula = published_formula(self.published, columns, formula, has_intercept(outcome))
        return FinalPlan(benchmark, method, self.penalty, self.incomplete, formula, self.at)


@dataclass(frozen=True)
class FinalPlan:
    benchmark: Benchmark
    method: Method
    penalty: float | None = None
    """The penalty of a linear model. None is the method's default."""
    incomplete: str | None = None
    """What the default fit does with rows that have gaps. With None, the method fits the model."""
    formula: ModelFormula | None = None
    """The user's terms for the default fit."""
    at: float | None = None
    """For survival, the time at which the report judges calibration."""

    def __post_init__(self) -> None:
        if reason := self.benchmark.unsuited(self.method):
            raise FedbenchError(reason)
        if privacy_of(self.method.strategy):
            raise FedbenchError("No epsilon covers a final model's standard errors and report. Leave it out.")
        if self.benchmark.tables.rescale:
            raise FedbenchError(f"{self.benchmark.name} scales its columns by a fixed split, so it has no final model.")
        if self.penalty is not None and not (self._linear and 0 <= self.penalty < float("inf")):
            raise FedbenchError("penalty takes a number of 0 or more, and a linear model.")
        if self.incomplete not in (None, *INCOMPLETE):
            raise unknown_name("choice for incomplete", str(self.incomplete), INCOMPLETE)
        if self.at is not None and not (self.outcome.name == "survival" and 0 < number("at", self.at) < float("inf")):
            raise FedbenchError("--at takes a time above 0, and a survival outcome.")
        if self.formula and self.outcome.shape and (self.formula.offsets or self.formula.published):
            raise FedbenchError(
                f"An offset and a published model are for one output, and {self.benchmark.name} has "
                f"{self.outcome.outputs}. Define a benchmark for one class or label."
            )

    def with_learned(self, numbers: Sequence[float]) -> "FinalPlan":
        """Return the plan whose formula has these knots and centres."""
        if not (self.formula and self.formula.to_learn):
            return self
        return dataclasses.replace(self, formula=self.formula.with_learned(numbers))

    @property
    def is_default(self) -> bool:
        return self.incomplete is not None

    @property
    def name(self) -> str:
        return "regression" if self.is_default else self.method.name

    @property
    def outcome(self) -> Outcome:
        return self.benchmark.outcome

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """The columns that some site has, or those that the formula reads."""
        return self.formula.columns if self.formula else self.benchmark.tables.columns

    @cached_property
    def schema(self) -> TableSchema:
        return self.benchmark.schema_for(self.method)

    @property
    def features(self) -> Features | None:
        return self.schema.features

    @cached_property
    def terms(self) -> list[str]:
        """The names of the columns of the method's model."""
        return [column.name for column in self.schema.columns]

    @property
    def has_formula(self) -> bool:
        """Whether the user, the benchmark or the method computes terms from the columns, such as splines."""
        return bool(self.formula) or (self.features is not None and not isinstance(self.features, Indicators))

    @property
    def needed(self) -> tuple[Column, ...]:
        """The columns in which a gap costs its row."""
        if self.incomplete == DROP:
            return self.columns
        if not self.formula:
            return self.columns if self.is_default and self.has_formula else ()
        return self.formula.needed

    @property
    def imputes_compatibly(self) -> bool:
        """Whether gaps are drawn by the model's own likelihood, as a normal model with the outcome would bias it."""
        wanted = bool(self.formula) or (isinstance(self.outcome, Counts) and not self.has_formula)
        return wanted and self.incomplete == IMPUTE and isinstance(self.outcome, WITH_ROW_LOSS)

    @cached_property
    def variables(self) -> tuple[Column, ...]:
        """What the default fit regresses on."""
        if self.formula:
            return self.formula.variables
        return self.schema.columns if self.has_formula else self.columns

    def numbers(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the (rows, variables) of `as_numbers`. A benchmark's own terms all lack a row with a gap."""
        if self.formula:
            return self.formula.numbers(frame)
        numbers = as_numbers(frame, self.columns)
        if not self.has_formula:
            return numbers
        whole, derived = ~np.isnan(numbers).any(1), np.full((len(frame), len(self.variables)), np.nan)
        if whole.any():
            derived[whole] = self.schema.encode(frame[whole])
        return derived

    @property
    def described(self) -> tuple[Column, ...]:
        """The columns that a report describes."""
        return (*self.columns, *self.benchmark.outcome.columns)

    @cached_property
    def counted(self) -> Entries:
        """What the sites count: the described columns, and then any other variables of the default fit."""
        return Entries((*self.described, *(self.variables if self.is_default and self.has_formula else ())))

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
        """Return the benchmark's data for the method, with every row a training row."""
        return dataclasses.replace(self.benchmark.experiment(seed, self.method), learner=self.learner, design=AllRows())

    @cached_property
    def _usual(self) -> Learner:
        return self.benchmark.learner_for(self.method)

    @property
    def _linear(self) -> Linear | None:
        inner = self._usual.inner if isinstance(self._usual, Rescaled) else self._usual
        return inner if isinstance(inner, Linear) else None
