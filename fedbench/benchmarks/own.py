"""The protocol for tables that come from outside: a user's own federation, or another package's dataset."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from fedbench.benchmarks.indicators import Indicators
from fedbench.benchmarks.references import Ridge
from fedbench.benchmarks.splits import RepeatedSplits
from fedbench.benchmarks.tabular import Encode, TabularBenchmark
from fedbench.core import Budget
from fedbench.datasets.own import loading
from fedbench.datasets.own.definition import Definition
from fedbench.datasets.tabular import Column, TabularDataset, column_from
from fedbench.errors import FedbenchError
from fedbench.learners.logistic import Logistic
from fedbench.learners.mlp import Mlp
from fedbench.learners.standardized import StandardizedLogistic
from fedbench.metrics.intervals import ResampledT
from fedbench.strategies.fedavg import FedAvg
from fedbench.strategies.one_shot import OneShot

TEST_SHARE = 0.2
# Values of the model's columns in one batch of repeats, which keeps memory near 1 GB.
_VALUES_PER_CHUNK = 20_000_000


def _logistic(columns: tuple[Column, ...], encode: Encode) -> Logistic:
    return Logistic(len(columns))


@dataclass(frozen=True)
class _Standardized:
    features: Indicators

    def __call__(self, columns: tuple[Column, ...], encode: Encode) -> Logistic:
        return StandardizedLogistic(len(columns), flags=self.features.flags)


@dataclass(frozen=True)
class _Network:
    any_offset: bool

    def __call__(self, columns: tuple[Column, ...], encode: Encode) -> Mlp:
        return Mlp(columns, penalty=5.0, any_offset=self.any_offset)


def suited_model(dataset: TabularDataset) -> str:
    return "mlp" if any(map(dataset.private_columns, dataset)) else "logistic"


def suited_chunk(dataset: TabularDataset) -> int:
    width = max(sum(len(column.levels) + 2 for column in own) for own in dataset.columns.values())
    return min(max(_VALUES_PER_CHUNK // (width * sum(map(len, dataset.values()))), 1), 100)


@dataclass(frozen=True)
class Recipe:
    """All that the protocol takes from the data's description, so that a machine without the data can rebuild it."""

    model: str
    columns: tuple[Column, ...]
    synthetic: bool
    chunk: int

    @staticmethod
    def from_json(found: Mapping[str, Any]) -> "Recipe":
        return Recipe(**{**found, "columns": tuple(map(column_from, found["columns"]))})


@dataclass(frozen=True, kw_only=True)
class OwnBenchmark(TabularBenchmark):
    recipe: Recipe

    def at_version(self, version: int) -> Self:
        """Version 1 fits the columns as they are, so its results depend on their units and offsets."""
        if version != 1:
            return self
        if self.recipe.model == "mlp":
            return dataclasses.replace(self, version=1, learner=_Network(any_offset=False))
        return dataclasses.replace(self, version=1, learner=_logistic, alone=OneShot())


def of_definition(definition: Definition) -> OwnBenchmark:
    """Reads no data until it is run."""
    recipe = Recipe(definition.model, definition.columns, definition.synthetic, definition.chunk)
    return of_recipe(definition.name, recipe, partial(_load, definition))


def of_dataset(name: str, dataset: TabularDataset) -> OwnBenchmark:
    recipe = Recipe(suited_model(dataset), dataset.common_columns, dataset.card.synthetic, suited_chunk(dataset))
    return of_recipe(name, recipe, lambda: dataset)


def _load(definition: Definition) -> TabularDataset:
    return require_columns(definition, loading.load(definition))


def require_columns(definition: Definition, dataset: TabularDataset) -> TabularDataset:
    """Refuses sites that lack what the definition's model needs."""
    lacking = [(site, one.name) for site in dataset for one in definition.columns if one not in dataset.columns[site]]
    if lacking and definition.model == "logistic":
        raise FedbenchError(
            f"Site {lacking[0][0]!r} has no {lacking[0][1]!r}, and the logistic model needs the same columns "
            "everywhere. Leave the column out, or take the model mlp."
        )
    if not dataset.common_columns:
        raise FedbenchError("The sites have no column in common, so there is nothing to federate.")
    return dataset


def of_recipe(name: str, recipe: Recipe, load: Callable[[], TabularDataset]) -> OwnBenchmark:
    logistic = OwnBenchmark(
        recipe=recipe,
        name=name,
        version=2,
        title=f"{name} (synthetic)" if recipe.synthetic else name,
        load=load,
        splits=RepeatedSplits(TEST_SHARE),
        features=Indicators(recipe.columns),
        learner=_Standardized(Indicators(recipe.columns)),
        alone=Ridge(),
        base_rate=True,
        offers=frozenset({"convex", "tabular"}),
        budget=Budget(rounds=20, steps=5, rate=2.0, server_rate=0.1),
        metrics=(
            *("auc", "ap", "brier", "calibration_slope", "calibration_intercept", "prevalence"),
            *(f"net_benefit_{percent}" for percent in (5, 10, 20, 30, 50)),
            "log_loss",
        ),
        uncertainty=ResampledT(TEST_SHARE),
        repeats=100,
        synthetic=recipe.synthetic,
        chunk=recipe.chunk,
    )
    if recipe.model == "logistic":
        return logistic
    return dataclasses.replace(
        logistic,
        features=None,
        learner=_Network(any_offset=True),
        reference_trials=6,
        alone=FedAvg(),
        offers=frozenset({"tabular", "embedding"}),
        budget=Budget(rounds=20, steps=8, rate=0.01, batch_size=512, server_rate=0.03, trials=1),
        repeats=30,
    )
