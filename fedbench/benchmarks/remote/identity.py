"""A benchmark in JSON, from which another machine builds the same one without its data."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

from fedbench import benchmarks
from fedbench.benchmarks import own
from fedbench.benchmarks.base import Benchmark
from fedbench.datasets.tabular import Column
from fedbench.errors import FedbenchError

# These are sent beside the description, or do not bear on a method's scores.
_FREE = {"budget", "load", "title", "repeats", "seed", "chunk", "untrained"}


def described(benchmark: Benchmark) -> dict[str, Any]:
    """A built-in benchmark is known by its name. A user's own is known by its model and columns."""
    if benchmark.name in benchmarks._BENCHMARKS:
        return {"name": benchmark.name}
    features = getattr(benchmark, "features", None)
    columns = features.columns if isinstance(features, own.Indicators) else ()
    model = "logistic" if columns else "mlp"
    return {"name": benchmark.name, "model": model, "columns": [*map(vars, columns)], "synthetic": benchmark.synthetic}


def rebuilt(description: Mapping[str, Any]) -> Benchmark:
    if "model" not in description:
        return benchmarks.get(description["name"])
    columns = tuple(map(column_from, description["columns"]))
    return own._benchmark(description["name"], description["model"], columns, description["synthetic"], 1, _no_data)


def require_rebuildable(benchmark: Benchmark) -> None:
    twin = rebuilt(described(benchmark))
    fields = [field.name for field in dataclasses.fields(benchmark) if field.name not in _FREE]
    if type(twin) is not type(benchmark) or any(getattr(twin, key) != getattr(benchmark, key) for key in fields):
        raise FedbenchError(
            f"Other processes could not rebuild {benchmark.name}. They can take a benchmark that `fedbench list` "
            "shows, with other data or another budget, but not with other parts changed in Python."
        )


def column_from(fields: Mapping[str, Any]) -> Column:
    return Column(**{**fields, "levels": tuple(fields["levels"])})


def _no_data() -> NoReturn:
    raise FedbenchError("A study's description holds no data.")
