"""What each kind of model brings to a table benchmark: its learner, budget, and way of training alone."""

import dataclasses
from typing import NamedTuple

from fedbench.columns import Column
from fedbench.core import Budget, Learner, Strategy
from fedbench.engine.models import NETWORK, ModelChoice
from fedbench.engine.tables.indicators import Indicators
from fedbench.engine.tables.references import Ridge
from fedbench.learners.mlp import Mlp
from fedbench.learners.networks.on_tables import TableNetwork
from fedbench.learners.plain_mlp import PlainMlp
from fedbench.learners.rescaled import Rescaled
from fedbench.learners.standardized import linear_learner
from fedbench.learners.trees.model import Trees
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary
from fedbench.strategies.boosting import Boosting
from fedbench.strategies.fedavg import FedAvg


class Terms(NamedTuple):
    """Fields of a `TabularBenchmark`."""

    offers: frozenset[str]
    budget: Budget
    alone: Strategy


def terms_of(kind: str, outcome: Outcome) -> Terms:
    if kind == "linear":
        budget = Budget(rounds=20, steps=5, rate=0.5 / outcome.curvature, server_rate=0.1)
        return Terms(frozenset({"tabular", "convex"}), budget, Ridge())
    if kind == "mlp":
        offers = frozenset({"tabular", "embedding"} if outcome == Binary() else {"tabular", "hidden layer"})
        return Terms(
            offers, Budget(rounds=20, steps=8, rate=0.01, batch_size=512, server_rate=0.03, trials=1), FedAvg()
        )
    if kind == "trees":
        return Terms(frozenset({"tabular", "trees"}), Budget(rounds=240, steps=1, rate=1.0), Boosting())
    budget = Budget(rounds=20, steps=8, rate=0.01, batch_size=64, server_rate=0.1)
    return Terms(frozenset({"tabular", NETWORK}), budget, FedAvg())


def mlp_learner(columns: tuple[Column, ...], outcome: Outcome) -> Learner:
    if outcome == Binary():
        return Mlp(columns, penalty=5.0, any_offset=True)
    return _in_any_unit(PlainMlp(columns, penalty=5.0, any_offset=True, outcome=outcome), outcome)


def unknown_anywhere(columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """For silos that may lack a column."""
    return tuple(dataclasses.replace(column, may_be_unknown=True) for column in columns)


def learner_of(
    model: ModelChoice, columns: tuple[Column, ...], features: object, outcome: Outcome, device: str | None
) -> Learner:
    """`features` made the `columns`."""
    if model.kind == "linear":
        return linear_learner(len(columns), outcome, flags=features.flags if isinstance(features, Indicators) else ())
    if model.kind == "mlp":
        return mlp_learner(columns, outcome)
    if model.kind == "trees":
        return Trees(columns, outcome)
    parts = {"any_offset": True, "device": device, "outcome": outcome, "architecture": model.architecture}
    return _in_any_unit(TableNetwork(columns=columns, penalty=0.0, **parts), outcome)  # type: ignore[arg-type]


def _in_any_unit(learner: Learner, outcome: Outcome) -> Learner:
    return Rescaled(learner) if outcome.in_units else learner
