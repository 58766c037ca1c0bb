"""A benchmark in JSON, from which another machine builds the same one without its data."""

import dataclasses
from typing import Any, NoReturn

from fedbench import benchmarks, schema
from fedbench.benchmarks import own
from fedbench.engine.benchmark import Benchmark
from fedbench.errors import FedbenchError

# These are sent beside the description, or do not bear on a method's scores.
_FREE = {"budget", "load", "title", "repeats", "seed", "chunk", "untrained"}


@dataclasses.dataclass(frozen=True)
class Description:
    name: str
    synthetic: bool
    recipe: own.Recipe | None


def described(benchmark: Benchmark) -> dict[str, Any]:
    """A built-in benchmark is known by its name. A user's own is known by its recipe."""
    recipe = dataclasses.asdict(benchmark.recipe) if isinstance(benchmark, own.OwnBenchmark) else None
    # Stored studies are tied to a description without this field.
    if recipe and recipe["outcome"] is None:
        del recipe["outcome"]
    return {"name": benchmark.name, "synthetic": benchmark.synthetic, "recipe": recipe}


def rebuilt(description: Description) -> Benchmark:
    name, recipe = description.name, description.recipe
    found = own.of_recipe(name, recipe, _no_data) if recipe else benchmarks.get(name)
    return found.marked_synthetic() if description.synthetic else found


def require_rebuildable(benchmark: Benchmark) -> None:
    description = schema.parse(described(benchmark), Description, benchmark.name)
    twin = rebuilt(description).at_version(benchmark.version).with_metrics(benchmark.metrics)
    fields = [field.name for field in dataclasses.fields(benchmark) if field.name not in _FREE]
    if type(twin) is not type(benchmark) or any(getattr(twin, key) != getattr(benchmark, key) for key in fields):
        raise FedbenchError(
            f"Other processes could not rebuild {benchmark.name}. They can take a benchmark that `fedbench list` "
            "shows, with other data or another budget, but not with other parts changed in Python."
        )


def _no_data() -> NoReturn:
    raise FedbenchError("A study's description holds no data.")
