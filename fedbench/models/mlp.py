"""The built-in small network."""

from dataclasses import replace
from functools import partial

from fedbench.core import Budget, Learner
from fedbench.learners.mlp import Mlp
from fedbench.learners.rescaled import in_any_unit
from fedbench.models.network import wider_batches
from fedbench.models.spec import ModelSpec, Problem
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary


def spec(outcome: Outcome) -> ModelSpec:
    return ModelSpec(
        kind="mlp",
        learner=_learner,
        offers=Mlp.offers,
        budget=Budget(rounds=20, steps=4, rate=0.04, batch_size=128, server_rate=0.03, trials=3),
        pooled_budget=wider_batches,
        # It computes in float64, which mps lacks.
        devices=("cuda",),
    )


def near_zero() -> ModelSpec:
    """Return the network for a binary outcome, on columns that are known to lie near 0 for their spread."""
    return replace(spec(Binary()), learner=partial(_learner, any_offset=False))


def of_the_registries() -> ModelSpec:
    """Return the network of the LF2L paper's comparison, in which a federation sees only the common columns."""
    return ModelSpec(
        kind="mlp",
        learner=partial(_learner, penalty=50.0, any_offset=False, common_columns=True),
        offers=Mlp.offers,
        budget=Budget(rounds=20, steps=10, rate=0.01, batch_size=512, server_rate=0.03, trials=1),
        devices=("cuda",),
    )


def _learner(problem: Problem, penalty: float = 5.0, any_offset: bool = True, common_columns: bool = False) -> Learner:
    schema, outcome, device = problem.schema, problem.outcome, problem.device
    columns = {"any_offset": any_offset, "common_columns": common_columns}
    return in_any_unit(Mlp(schema.columns, penalty, outcome=outcome, device=device, **columns), outcome)
