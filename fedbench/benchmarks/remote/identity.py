"""A benchmark in JSON, from which another machine builds the same one without its data."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

from fedbench import benchmarks
from fedbench.benchmarks import own
from fedbench.benchmarks.base import Benchmark
from fedbench.benchmarks.tabular import TabularBenchmark
from fedbench.errors import FedbenchError

# These are sent beside the description, or do not bear on a method's scores.
_FREE = {"budget", "load", "title", "repeats", "seed", "chunk", "untrained"}


def described(benchmark: Benchmark) -> dict[str, Any]:
    """A built-in benchmark is known by its name. A user's own is known by its recipe."""
    recipe = dataclasses.asdict(benchmark.recipe) if isinstance(benchmark, own.OwnBenchmark) else None
    return {"name": benchmark.name, "synthetic": benchmark.synthetic, "recipe": recipe}


def rebuilt(description: Mapping[str, Any]) -> Benchmark:
    name, recipe = description["name"], description["recipe"]
    found = own.of_recipe(name, own.Recipe.from_json(recipe), _no_data) if recipe else benchmarks.get(name)
    return found.marked_synthetic() if description["synthetic"] else found


def require_rebuildable(benchmark: Benchmark) -> None:
    twin = rebuilt(described(benchmark)).at_version(benchmark.version)
    if isinstance(twin, TabularBenchmark):
        twin = twin.with_metrics(benchmark.metrics)
    fields = [field.name for field in dataclasses.fields(benchmark) if field.name not in _FREE]
    if type(twin) is not type(benchmark) or any(getattr(twin, key) != getattr(benchmark, key) for key in fields):
        raise FedbenchError(
            f"Other processes could not rebuild {benchmark.name}. They can take a benchmark that `fedbench list` "
            "shows, with other data or another budget, but not with other parts changed in Python."
        )


def _no_data() -> NoReturn:
    raise FedbenchError("A study's description holds no data.")
