"""The protocol for tables that come from outside: a user's own federation, or another package's dataset."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedbench import limits, outcomes
from fedbench.columns import Column
from fedbench.core import Learner
from fedbench.datasets.own import loading
from fedbench.datasets.own.definition import Definition
from fedbench.datasets.tabular import TabularDataset
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.engine.tables.features import Encode
from fedbench.engine.tables.indicators import Indicators
from fedbench.engine.tables.models import mlp_learner, terms_of
from fedbench.engine.tables.splits import RepeatedSplits
from fedbench.errors import FedbenchError
from fedbench.learners.standardized import linear_learner
from fedbench.metrics.intervals import ResampledT
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary
from fedbench.strategies.fedavg import FedAvg

TEST_SHARE = 0.2
# Values of the model's columns in one batch of repeats, which keeps memory near 1 GB.
_VALUES_PER_CHUNK = 20_000_000
_BINARY_METRICS = (
    *("auc", "ap", "brier", "calibration_slope", "calibration_intercept", "prevalence"),
    *(f"net_benefit_{percent}" for percent in (5, 10, 20, 30, 50)),
    "log_loss",
)


@dataclass(frozen=True)
class _Linear:
    features: Indicators
    outcome: Outcome

    def __call__(self, columns: tuple[Column, ...], encode: Encode) -> Learner:
        return linear_learner(len(columns), self.outcome, flags=self.features.flags)


@dataclass(frozen=True)
class _Network:
    outcome: Outcome

    def __call__(self, columns: tuple[Column, ...], encode: Encode) -> Learner:
        return mlp_learner(columns, self.outcome)


def suited_model(dataset: TabularDataset) -> str:
    return "mlp" if any(map(dataset.private_columns, dataset)) else "logistic"


def suited_chunk(dataset: TabularDataset) -> int:
    width = max(sum(len(column.levels) + 2 for column in own) for own in dataset.columns.values())
    weights = width * (dataset.outcome.outputs if dataset.outcome else 1)
    # The rows, and a Hessian from each silo.
    values = width * sum(map(len, dataset.values())) + len(dataset) * weights**2
    return min(max(_VALUES_PER_CHUNK // values, 1), 100)


@dataclass(frozen=True)
class Recipe:
    """All that the protocol takes from the data's description, so that a machine without the data can rebuild it."""

    model: str
    columns: tuple[Column, ...]
    synthetic: bool
    chunk: int
    outcome: dict[str, Any] | None = None
    """As `outcomes.described` gives it. None is binary."""


def _described(outcome: Outcome | None) -> dict[str, Any] | None:
    return None if outcome is None or outcome == Binary() else outcomes.described(outcome)


@dataclass(frozen=True, kw_only=True)
class OwnBenchmark(TabularBenchmark):
    recipe: Recipe


def of_definition(definition: Definition) -> OwnBenchmark:
    """Reads no data until it is run."""
    outcome = _described(definition.outcome)
    recipe = Recipe(definition.model, definition.columns, definition.synthetic, definition.chunk, outcome)
    return of_recipe(definition.name, recipe, partial(_load, definition))


def of_dataset(name: str, dataset: TabularDataset) -> OwnBenchmark:
    limits.check_sites(len(dataset))
    parts = (suited_model(dataset), dataset.common_columns, dataset.card.synthetic, suited_chunk(dataset))
    return of_recipe(name, Recipe(*parts, _described(dataset.outcome)), lambda: dataset, dataset.outcome)


def with_learner(dataset: TabularDataset, learner: Callable[[int, Outcome], Learner]) -> OwnBenchmark:
    found = of_dataset(dataset.card.name, dataset)
    features = Indicators(dataset.common_columns)
    own = learner(len(features.names), found.outcome)
    return dataclasses.replace(
        found,
        features=features,
        learner=lambda columns, encode: own,
        alone=FedAvg(),
        offers=frozenset({"tabular", *getattr(own, "offers", ())}),
        resumable=False,
    )


def _load(definition: Definition) -> TabularDataset:
    return require_columns(definition, loading.load(definition))


def require_columns(definition: Definition, dataset: TabularDataset) -> TabularDataset:
    """Refuses sites that lack what the definition's model needs."""
    present = {site: set(columns) for site, columns in dataset.columns.items()}
    lacking = [(site, one.name) for site in dataset for one in definition.columns if one not in present[site]]
    if lacking and definition.model == "logistic":
        raise FedbenchError(
            f"Site {lacking[0][0]!r} has no {lacking[0][1]!r}, and the linear model needs the same columns "
            "everywhere. Leave the column out, or take the model mlp."
        )
    if not dataset.common_columns:
        raise FedbenchError("The sites have no column in common, so there is nothing to federate.")
    return dataset


def of_recipe(
    name: str, recipe: Recipe, load: Callable[[], TabularDataset], outcome: Outcome | None = None
) -> OwnBenchmark:
    """`outcome` is needed only for one that fedbench does not have."""
    outcome = outcome or (outcomes.rebuilt(recipe.outcome) if recipe.outcome else Binary())
    features, binary = Indicators(recipe.columns), outcome == Binary()
    limits.check_model_columns(len(features.names), outcome.outputs)
    linear = OwnBenchmark(
        recipe=recipe,
        name=name,
        version=2,
        title=f"{name} (synthetic)" if recipe.synthetic else name,
        outcome=outcome,
        load=load,
        splits=RepeatedSplits(TEST_SHARE),
        features=features,
        learner=_Linear(features, outcome),
        base_rate=True,
        **terms_of("linear", outcome)._asdict(),
        metrics=_BINARY_METRICS if binary else tuple(outcome.metrics),
        uncertainty=ResampledT(TEST_SHARE),
        repeats=100,
        synthetic=recipe.synthetic,
        chunk=recipe.chunk,
        resumable=type(outcome).__module__.startswith("fedbench."),
    )
    if recipe.model != "mlp":
        return linear
    return dataclasses.replace(
        linear,
        features=None,
        learner=_Network(outcome),
        reference_trials=6,
        **terms_of("mlp", outcome)._asdict(),
        repeats=30,
    )
