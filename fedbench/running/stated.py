"""The benchmark of a stored run. A board takes what the manifest states, and only a rerun executes the user's files."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Self

from fedbench import benchmarks, schema
from fedbench.benchmarks.federation import of_file
from fedbench.core import Budget
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.models import NETWORK, ModelChoice
from fedbench.engine.samples.benchmark import SampleBenchmark
from fedbench.engine.sources import Source
from fedbench.errors import FedbenchError
from fedbench.metrics.intervals import over_seeds
from fedbench.metrics.metric import Metric
from fedbench.outcomes.base import Outcome
from fedbench.progress import log
from fedbench.running.run import Run


@dataclass(frozen=True)
class _StatedMetric:
    title: str
    better: Literal["higher", "lower"] | None
    scale: Literal["percent", "plain", "units"]


@dataclass(frozen=True)
class _Protocol:
    title: str
    metrics: dict[str, _StatedMetric]
    budget: Budget
    repeats: int
    seeds: int
    seed: int


def protocol_of(benchmark: Benchmark) -> dict[str, Any] | None:
    """What a board must know of a user's own federation, in JSON. None for a benchmark that its name finds."""
    if not isinstance(benchmark, SampleBenchmark) or benchmark.built_in:
        return None
    metrics = {name: benchmark.outcome.metric(name) for name in benchmark.metrics}
    stated = {name: _StatedMetric(metric.title, metric.better, metric.scale) for name, metric in metrics.items()}
    terms = (benchmark.own_budget or benchmark.budget, benchmark.repeats, benchmark.seeds, benchmark.seed)
    return dataclasses.asdict(_Protocol(benchmark.title, stated, *terms))


def _only_stated(*arguments: Any, **options: Any) -> NoReturn:
    raise FedbenchError("This benchmark is only stated in a manifest. To be run, its file must be executed.")


@dataclass(frozen=True, eq=False)
class _StatedOutcome(Outcome):
    name = "own"
    stated: Mapping[str, _StatedMetric]
    loss = base_rate = _only_stated

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return {name: Metric(_only_stated, one.title, one.better, one.scale) for name, one in self.stated.items()}


class StatedBenchmark(Benchmark):
    patients = fingerprint = run_method = run_references = _only_stated

    def with_model(self, model: ModelChoice) -> Self:
        return self


def benchmark_of(run: Run, *, execute: bool = False) -> Benchmark:
    """Under its own model. `as_it_ran` puts the run's in its place."""
    manifest = run.manifest
    if manifest.protocol is None:
        return benchmarks.get(manifest.benchmark)
    if manifest.benchmark in benchmarks.summaries():
        raise FedbenchError(f"A federation of your own cannot be named {manifest.benchmark}, which is taken.")
    if execute:
        if (source := source_of(run, "benchmark")) is None:
            raise FedbenchError(f"{manifest.benchmark} was a Python object. To be run again, it must be a file.")
        log.warning("Executing the submitted %s, with your permissions. This is no sandbox.", source.path)
        return of_file(source)
    stated = schema.parse(manifest.protocol, _Protocol, f"The protocol in the manifest of {manifest.method}")
    return StatedBenchmark(
        name=manifest.benchmark,
        version=manifest.benchmark_version,
        title=stated.title,
        outcome=_StatedOutcome(stated.metrics),
        budget=stated.budget,
        offers=frozenset({NETWORK}),
        metrics=tuple(stated.metrics),
        uncertainty=over_seeds(stated.seeds),
        repeats=stated.repeats,
        seed=stated.seed,
        synthetic=manifest.synthetic,
        verified_repeats=1,
    )


def source_of(run: Run, key: str) -> Source | None:
    """Its `__file__` is where the user had it, so that it finds data and modules that lie beside it there."""
    return Source(run.sources[key], run.manifest.files.get(key, f"{key}.py")) if key in run.sources else None


def as_it_ran(benchmark: Benchmark, run: Run) -> Benchmark:
    """The benchmark with the run's model. This executes nothing."""
    model = run.manifest.model
    return benchmark.with_model(ModelChoice(model.kind, model.name, source_of(run, "model"))) if model else benchmark
