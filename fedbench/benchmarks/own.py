"""The protocol for tables that come from outside: a user's own federation, or another package's dataset."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedbench import limits, outcomes
from fedbench.benchmarks import studies
from fedbench.columns import Column
from fedbench.core import Learner
from fedbench.datasets.own import loading
from fedbench.datasets.own.definition import PROTOCOL, Definition
from fedbench.datasets.tabular import TabularDataset
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import Method
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.engine.tables.features import Encode, Features
from fedbench.engine.tables.indicators import Indicators
from fedbench.engine.tables.models import mlp_learner, terms_of
from fedbench.engine.tables.splits import RepeatedSplits, UnstratifiedSplits
from fedbench.errors import FedbenchError
from fedbench.learners.standardized import linear_learner
from fedbench.metrics.intervals import ResampledT
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary
from fedbench.strategies.fedavg import FedAvg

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
    penalty: float

    def __call__(self, columns: tuple[Column, ...], encode: Encode) -> Learner:
        return linear_learner(len(columns), self.outcome, self.penalty, self.features.flags)


@dataclass(frozen=True)
class _Network:
    outcome: Outcome

    def __call__(self, columns: tuple[Column, ...], encode: Encode) -> Learner:
        return mlp_learner(columns, self.outcome)


def suited_chunk(dataset: TabularDataset) -> int:
    width = sum(len(column.levels) + 2 for column in dataset.all_columns)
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
    protocol: int = 2
    """The benchmark's version. Version 2 stratifies its splits, and its linear model needs every column everywhere."""
    reading: dict[str, Any] | None = None
    """`Definition.reading`, where the tables have a definition."""


def _described(outcome: Outcome | None) -> dict[str, Any] | None:
    return None if outcome is None or outcome == Binary() else outcomes.described(outcome)


@dataclass(frozen=True, kw_only=True)
class OwnBenchmark(TabularBenchmark):
    recipe: Recipe

    @property
    def penalty_scale(self) -> float:
        """As on the suite, the references then try from a hundredth of the methods' penalty to ten times it."""
        return _penalty(self.recipe, self.outcome) / 10 if self.version == PROTOCOL else 1.0

    def features_for(self, method: Method | None, raw: tuple[Column, ...]) -> Features | None:
        return TabularBenchmark.features_for(self._restricted_to(raw), method, raw)

    def learner_for(self, raw: tuple[Column, ...], method: Method | None = None) -> Learner:
        return TabularBenchmark.learner_for(self._restricted_to(raw), raw, method)

    def _restricted_to(self, raw: tuple[Column, ...]) -> "OwnBenchmark":
        """This benchmark without the columns that no silo has, as in a study of some of its sites."""
        if not isinstance(self.learner, _Linear) or self.features != self.learner.features:
            return self
        names = {column.name for column in raw}
        features = Indicators(tuple(column for column in self.learner.features.columns if column.name in names))
        return dataclasses.replace(
            self, features=features, learner=dataclasses.replace(self.learner, features=features)
        )

    @property
    def names_references(self) -> bool:
        """Whether each category's first level was chosen as its reference, and is not just first in the alphabet."""
        return self.version == PROTOCOL and self.recipe.reading is not None


def _penalty(recipe: Recipe, outcome: Outcome) -> float:
    return len(Indicators(recipe.columns).names) * outcome.curvature if recipe.protocol == PROTOCOL else 1.0


def reading_of(benchmark: Benchmark) -> dict[str, Any] | None:
    """How a hospital's own table is read for this benchmark, if it was defined on a user's tables."""
    return benchmark.recipe.reading if isinstance(benchmark, OwnBenchmark) else None


def outcome_name(benchmark: Benchmark) -> str | None:
    """The user's header of the outcome that frames call `label`."""
    return (reading_of(benchmark) or {}).get("label")


def of_definition(definition: Definition) -> OwnBenchmark:
    """Reads no data until it is run."""
    outcome = _described(definition.outcome)
    parts = (definition.model, definition.columns, definition.synthetic, definition.chunk)
    recipe = Recipe(*parts, outcome, definition.protocol, definition.reading)
    return of_recipe(definition.name, recipe, partial(_load, definition))


def of_dataset(name: str, dataset: TabularDataset) -> OwnBenchmark:
    limits.check_sites(len(dataset))
    common = set(dataset.common_columns)
    columns = (one if one in common else dataclasses.replace(one, may_be_unknown=True) for one in dataset.all_columns)
    parts = (
        "logistic",
        tuple({one.name: one for one in columns}.values()),
        dataset.card.synthetic,
        suited_chunk(dataset),
    )
    return of_recipe(name, Recipe(*parts, _described(dataset.outcome), PROTOCOL), lambda: dataset, dataset.outcome)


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
    for column in definition.columns if definition.model == "logistic" else ():
        lacking = [site for site in dataset if column not in present[site]]
        if len(lacking) == len(dataset):
            raise FedbenchError(f"No site has {column.name!r} in a row with an outcome. Leave the column out.")
        if lacking and not (column.may_be_unknown and definition.protocol == PROTOCOL):
            raise FedbenchError(
                f"Site {lacking[0]!r} has no {column.name!r}, which every site had when {definition.name} was defined. "
                "Restore the column, or define the benchmark again."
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
    metrics = _BINARY_METRICS if binary else tuple(outcome.metrics)
    linear = OwnBenchmark(
        recipe=recipe,
        name=name,
        version=PROTOCOL,
        title=f"{name} (synthetic)" if recipe.synthetic else name,
        outcome=outcome,
        load=load,
        splits=UnstratifiedSplits(studies.TEST_SHARE),
        features=features,
        learner=_Linear(features, outcome, _penalty(recipe, outcome)),
        base_rate=True,
        **terms_of("linear", outcome)._asdict(),
        metrics=tuple(dict.fromkeys((outcome.criterion, *metrics))),
        uncertainty=ResampledT(studies.TEST_SHARE),
        by_patients=True,
        repeats=studies.REPEATS,
        synthetic=recipe.synthetic,
        chunk=recipe.chunk,
        resumable=type(outcome).__module__.startswith("fedbench."),
    )
    found = linear if recipe.protocol == PROTOCOL else _of_version_2(linear, metrics)
    if recipe.model != "mlp":
        return found
    network = {"features": None, "learner": _Network(outcome), "reference_trials": 6}
    return dataclasses.replace(found, **network, **terms_of("mlp", outcome)._asdict())  # type: ignore[arg-type]


def _of_version_2(benchmark: OwnBenchmark, metrics: tuple[str, ...]) -> OwnBenchmark:
    """The protocol that earlier definitions keep, so that their runs can still be compared."""
    return dataclasses.replace(
        benchmark,
        version=2,
        comparable_since=1,
        splits=RepeatedSplits(0.2),
        uncertainty=ResampledT(0.2),
        metrics=metrics,
        by_patients=False,
        repeats=30 if benchmark.recipe.model == "mlp" else 100,
    )
