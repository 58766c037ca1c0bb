"""The protocol for tables that come from outside: a user's own federation, or another package's dataset."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fedbench import outcomes
from fedbench.benchmarks import studies
from fedbench.columns import Column
from fedbench.data.base import RowIndex
from fedbench.data.indicators import Indicators
from fedbench.data.tables import Tables
from fedbench.datasets.tabular import TabularDataset
from fedbench.designs.by_time import ByTime
from fedbench.designs.fixed_test import DRAWS
from fedbench.designs.repeated import RepeatedSplits
from fedbench.engine.benchmark import Benchmark
from fedbench.importing.tables import loading
from fedbench.importing.tables.dates import cut_of
from fedbench.importing.tables.definition import PROTOCOL, Definition
from fedbench.models import linear, mlp
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary
from fedbench.references.fixed import BaseRate
from fedbench.references.trained import LinearModels, SameModel
from fedbench.utils import limits
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log

# Values of the model's columns in one batch of repeats, which keeps memory near 1 GB.
_VALUES_PER_CHUNK = 20_000_000
_BINARY_METRICS = (
    *("auc", "ap", "brier", "calibration_slope", "calibration_intercept", "prevalence"),
    *(f"net_benefit_{percent}" for percent in (5, 10, 20, 30, 50)),
    "log_loss",
)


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


def recipe_of(benchmark: Benchmark) -> Recipe | None:
    return benchmark.definition if isinstance(benchmark.definition, Recipe) else None


def names_references(benchmark: Benchmark) -> bool:
    """Whether each category's first level was chosen as its reference, and is not just first in the alphabet."""
    return benchmark.version == PROTOCOL and reading_of(benchmark) is not None


def reading_of(benchmark: Benchmark) -> dict[str, Any] | None:
    """Return how a hospital's own table is read for this benchmark, if it was defined on a user's tables."""
    return recipe.reading if (recipe := recipe_of(benchmark)) else None


def outcome_name(benchmark: Benchmark) -> str | None:
    """The user's header of the outcome that frames call `label`."""
    return (reading_of(benchmark) or {}).get("label")


def of_definition(definition: Definition) -> Benchmark:
    """Return the benchmark of a definition. It reads no data until it is run."""
    outcome = _described(definition.outcome)
    parts = (definition.model, definition.columns, definition.synthetic, definition.chunk)
    recipe = Recipe(*parts, outcome, definition.protocol, definition.reading)
    return of_recipe(definition.name, recipe, partial(_load, definition))


def of_dataset(name: str, dataset: TabularDataset) -> Benchmark:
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


def _load(definition: Definition) -> TabularDataset:
    return checked(definition, loading.load(definition))


def checked(definition: Definition, dataset: TabularDataset) -> TabularDataset:
    """Return the dataset, unless its sites lack what the definition's model or split needs."""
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
    if definition.split_at and dataset.times:
        design, lines, sides = ByTime(cut=cut_of(definition.split_at)[0]), [f"Split at {definition.split_at}:"], []
        for silo, times in dataset.times.items():
            index = RowIndex(times, dataset.patient_ids[silo] if dataset.patient_ids else None, times)
            train, test = (side.size for side in design.split(silo, index, 0, np.arange(1)))
            lines.append(
                f"  {silo!r}: {train:,} rows train, {test:,} test, and {len(times) - train - test:,} do neither"
            )
            sides.append((train > 0, test > 0))
        if (np.sum(sides, 0) < (2, 1)).any():
            raise FedbenchError("\n".join([*lines, "Two sites must train, and one must test. Take another value."]))
        log.info("%s", "\n".join(lines))
    return dataset


def of_recipe(
    name: str, recipe: Recipe, load: Callable[[], TabularDataset], outcome: Outcome | None = None
) -> Benchmark:
    """Return the benchmark of a recipe. `outcome` is needed only for one that fedbench does not have."""
    outcome = outcome or (outcomes.rebuilt(recipe.outcome) if recipe.outcome else Binary())
    features, binary = Indicators(recipe.columns), outcome == Binary()
    limits.check_model_columns(len(features.names), outcome.outputs)
    metrics = _BINARY_METRICS if binary else tuple(outcome.metrics)
    newest, is_mlp = recipe.protocol == PROTOCOL, recipe.model == "mlp"
    found = Benchmark(
        name=name,
        version=PROTOCOL,
        title=f"{name} (synthetic)" if recipe.synthetic else name,
        outcome=outcome,
        metrics=tuple(dict.fromkeys((outcome.criterion, *metrics))),
        data=Tables(load, None if is_mlp else features),
        design=RepeatedSplits(studies.TEST_SHARE),
        model=(mlp.spec if is_mlp else linear.of_the_suite if newest else linear.spec)(outcome),
        references=(SameModel(newest), LinearModels(newest, 6 if is_mlp else None), BaseRate()),
        repeats=studies.REPEATS,
        synthetic=recipe.synthetic,
        chunk=recipe.chunk,
        by_patients=True,
        definition=recipe,
        resumable=type(outcome).__module__.startswith("fedbench."),
    )
    if split_at := (recipe.reading or {}).get("split_at"):
        design = ByTime(cut=cut_of(split_at)[0])
        return dataclasses.replace(found, design=design, repeats=design.seeds + DRAWS)
    if newest:
        return found
    # A definition keeps the protocol that it names, so that its runs stay comparable.
    earlier = {"design": RepeatedSplits(0.2, stratify=True), "metrics": metrics, "repeats": 30 if is_mlp else 100}
    return dataclasses.replace(found, version=2, comparable_since=1, by_patients=False, **earlier)  # type: ignore[arg-type]
