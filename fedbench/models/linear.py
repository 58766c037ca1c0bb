"""The outcome's linear model, on standardized columns."""

from dataclasses import replace

from fedbench.columns import Column
from fedbench.core import Budget, Learner
from fedbench.data.indicators import Indicators, unknown_anywhere
from fedbench.learners.linear import Linear
from fedbench.learners.standardized import linear_learner
from fedbench.models.spec import ModelSpec, Problem
from fedbench.outcomes.base import Outcome
from fedbench.strategies.ridge import Ridge


def spec(outcome: Outcome) -> ModelSpec:
    return ModelSpec(
        kind="linear",
        learner=_learner,
        offers=Linear.offers,
        budget=Budget(rounds=20, steps=5, rate=0.5 / outcome.curvature, server_rate=0.1),
        alone=Ridge(),
        encoder=_indicators,
    )


def of_the_suite(outcome: Outcome) -> ModelSpec:
    """Return the linear model whose penalty grows with its columns, which state where they may be unknown."""
    return replace(spec(outcome), learner=_restrained, encoder=Indicators)


def penalty_for(columns: int, outcome: Outcome) -> float:
    """Return the penalty that gives the outputs one prior spread at any width: 2 in a logit, and else about 1."""
    return columns * outcome.curvature


def _indicators(raw: tuple[Column, ...]) -> Indicators:
    return Indicators(unknown_anywhere(raw))


def _learner(problem: Problem) -> Learner:
    return linear_learner(len(problem.schema.columns), problem.outcome, flags=problem.schema.flags)


def _restrained(problem: Problem) -> Learner:
    columns = len(problem.schema.columns)
    return linear_learner(columns, problem.outcome, penalty_for(columns, problem.outcome), problem.schema.flags)
