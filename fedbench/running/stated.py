"""The benchmark of a stored run. A board takes what the manifest states, and only a rerun executes the user's files."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from fedbench import benchmarks
from fedbench.benchmarks.identity import with_data
from fedbench.benchmarks.studies import TEST_SHARE
from fedbench.core import Budget
from fedbench.data.base import DataSource
from fedbench.data.torch_datasets import TorchDatasets
from fedbench.designs.fixed_test import FixedTest
from fedbench.designs.repeated import RepeatedSplits
from fedbench.engine.benchmark import Benchmark
from fedbench.metrics.metric import Metric
from fedbench.migrations.budgets import untuned_mlp
from fedbench.models import network
from fedbench.models.choice import BUILT_IN, LEARNER, OWN, ModelChoice
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.of_datasets import LOSS
from fedbench.running.run import Run
from fedbench.user_code.sources import Source
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError, unknown_name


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
    """0 where each repeat has a split of its own."""
    seed: int


def protocol_of(benchmark: Benchmark) -> dict[str, Any] | None:
    """What a board must know of a user's own federation, in JSON. None for a benchmark that its name finds."""
    if not isinstance(benchmark.data, TorchDatasets) or (benchmark.resumable and not benchmark.definition):
        return None
    metrics = {name: benchmark.outcome.metric(name) for name in benchmark.metrics}
    stated = {name: _StatedMetric(metric.title, metric.better, metric.scale) for name, metric in metrics.items()}
    terms = (benchmark.model.budget, benchmark.repeats, getattr(benchmark.design, "seeds", 0), benchmark.seed)
    return dataclasses.asdict(_Protocol(benchmark.title, stated, *terms))


def _only_stated(*arguments: Any, **options: Any) -> NoReturn:
    raise FedbenchError("This benchmark is only stated in a manifest. To be run, its file must be executed.")


@dataclass(frozen=True, eq=False)
class _StatedOutcome(Outcome):
    name = "own"
    criterion = LOSS
    stated: Mapping[str, _StatedMetric]
    loss = base_rate = _only_stated

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return {name: Metric(_only_stated, one.title, one.better, one.scale) for name, one in self.stated.items()}


class StatedData(DataSource):
    """The data of a federation whose file has not been executed."""

    kind = "datasets"
    silos = property(_only_stated)
    sizes = digest = schema = index = open = _only_stated


def benchmark_of(run: Run) -> Benchmark:
    """Return the run's benchmark under its own model. `as_it_ran` puts the run's in its place."""
    manifest = run.manifest
    if manifest.protocol is None:
        return benchmarks.get(manifest.benchmark)
    stated = schema.parse(manifest.protocol, _Protocol, f"The protocol in the manifest of {manifest.method}")
    return Benchmark(
        name=manifest.benchmark,
        version=manifest.benchmark_version,
        title=stated.title,
        outcome=_StatedOutcome(stated.metrics),
        metrics=tuple(stated.metrics),
        data=StatedData(),
        design=FixedTest(stated.seeds) if stated.seeds else RepeatedSplits(TEST_SHARE),
        model=network.on_datasets(_only_stated, stated.budget),
        references=(),
        repeats=stated.repeats,
        seed=stated.seed,
        synthetic=manifest.synthetic,
        verified_repeats=1,
    )


def benchmark_to_show(run: Run) -> Benchmark:
    """The run's benchmark for a report. A deployment's sites say whether their data is real, which no board takes."""
    found = benchmark_of(run)
    return with_data(found, run.manifest.synthetic) if "deployment" in run.manifest.details else found


def source_of(run: Run, key: str) -> Source | None:
    """Return the run's copy of a user's file.

    Its `__file__` is where the user had it, so that it finds data and modules that lie beside it there.
    """
    return Source(run.sources[key], run.manifest.files.get(key, f"{key}.py")) if key in run.sources else None


def model_of(run: Run) -> ModelChoice | None:
    """The model that the run had in the place of its benchmark's own."""
    if (model := run.manifest.model) and model.kind not in (known := [*BUILT_IN, network.NETWORK, LEARNER, OWN]):
        raise unknown_name("kind of model", model.kind, known)
    return ModelChoice(model.kind, model.name, source_of(run, "model"), encoder=model.encoder) if model else None


def as_it_ran(benchmark: Benchmark, run: Run) -> Benchmark:
    """The benchmark with the run's model. This executes nothing."""
    found = benchmark.with_model(model) if (model := model_of(run)) else benchmark
    return found.with_budget(**untuned_mlp(run.manifest.budget, found.model.kind, found.name))
