"""The built-in small network."""

from dataclasses import replace
from functools import partial

from fedbench.core import Budget, Learner
from fedbench.learners.mlp import Mlp
from fedbench.learners.plain_mlp import PlainMlp
from fedbench.learners.rescaled import in_any_unit
from fedbench.models.spec import ModelSpec, Problem
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary


def spec(outcome: Outcome) -> ModelSpec:
    binary = outcome == Binary()
    return ModelSpec(
        kind="mlp",
        learner=_learner,
        offers=frozenset({"tabular", "embedding" if binary else "hidden layer"}),
        budget=Budget(rounds=20, steps=8, rate=0.01, batch_size=512, server_rate=0.03, trials=1),
        # It computes in float64, which mps lacks.
        devices=("cuda",) if binary else (),
    )


def of_a_paper(penalty: float, **budget: int | None) -> ModelSpec:
    """Return the network for a binary outcome, on columns that are known to lie near 0 for their spread."""
    usual = spec(Binary())
    return replace(usual, learner=partial(_with_one_survey, penalty), budget=replace(usual.budget, **budget))  # type: ignore[arg-type]


def _with_one_survey(penalty: float, problem: Problem) -> Learner:
    return Mlp(problem.schema.columns, penalty, device=problem.device)


def _learner(problem: Problem) -> Learner:
    columns, outcome = problem.schema.columns, problem.outcome
    if outcome == Binary():
        return Mlp(columns, penalty=5.0, device=problem.device, any_offset=True)
    return in_any_unit(PlainMlp(columns, penalty=5.0, any_offset=True, outcome=outcome), outcome)
