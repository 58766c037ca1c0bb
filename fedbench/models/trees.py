"""Gradient-boosted trees."""

from fedbench.core import Budget, Learner
from fedbench.learners.trees.model import Trees
from fedbench.models.spec import ModelSpec, Problem
from fedbench.outcomes.base import Outcome
from fedbench.strategies.boosting import Boosting


def spec(outcome: Outcome) -> ModelSpec:
    return ModelSpec(
        kind="trees",
        learner=_learner,
        offers=Trees.offers,
        budget=Budget(rounds=240, steps=1, rate=1.0),
        alone=Boosting(),
    )


def _learner(problem: Problem) -> Learner:
    return Trees(problem.schema.columns, problem.outcome)
