"""Scoring a method and the references on a benchmark."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedbench.datasets.fetch import cache_folder
from fedbench.engine import arms, curves, spill
from fedbench.engine.arithmetic import arithmetic_of
from fedbench.engine.benchmark import Benchmark, Reference
from fedbench.engine.executor import execute
from fedbench.engine.local import LocalEngine
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.overruns import OverrunWatch
from fedbench.engine.scores import FEDERATED, FREE_RIDING, Scores, Series
from fedbench.engine.tasks import SplitEngine, Task
from fedbench.engine.trials import Cost
from fedbench.runtimes.store import Progress, Record, Store
from fedbench.utils import keys
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import writable

SHORTFALL = "quorum_shortfall"
"""The key in a run's details that names the silos which `Options.quorum` let it go on without."""
ARITHMETIC = "arithmetic"
"""The key in a run's details that says how its machine rounded, where a score depends on that."""
SITE_DIFFERENCES = "site_differences"
"""The key in the details of a board's references for `DataSource.differences`."""
CALCULATOR = "calculator"
"""The key in a run's details for `Strategy.calculator`."""
REFERENCES_VERSION = 1
"""The version of the references in the cache. Raise it when a change moves one's scores."""
_MOST_KEPT_SCORES = 2_000_000


@dataclass(frozen=True)
class Scored:
    scores: Scores
    cost: Cost = field(default_factory=Cost)
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further facts for the manifest, such as how often tuning chose each candidate."""
    curves: pd.DataFrame | None = None


@dataclass(frozen=True)
class Evaluator:
    """The runner of a benchmark in process. Scans have a subclass, whose trainings are kept as checkpoints."""

    benchmark: Benchmark

    @property
    def details(self) -> dict[str, Any]:
        """Return a manifest's facts about the arithmetic of a local run. What is not batched computes in float32."""
        return {} if self.benchmark.data.batched else {ARITHMETIC: arithmetic_of(self.benchmark.device or "cpu")}

    def fingerprint(self, options: Options) -> Mapping[str, str]:
        """Return the sha256 of the `data`, and of the `splits` in these repeats."""
        data, outcome = self.benchmark.data, self.benchmark.outcome
        indexes = {silo: data.index(silo, outcome) for silo in data.silos}
        splits = self.benchmark.design.digest(indexes, options.seed, np.asarray(options.repeats))
        return {"data": data.digest(), "splits": splits}

    def run_method(self, method: Method, options: Options) -> Scored:
        experiment = self.benchmark.experiment(options.seed, method)
        engine = LocalEngine(experiment, self.benchmark.metrics)
        silos = (tuple(experiment.silos), experiment.trainers)
        return run_method(engine, self.benchmark, *silos, method, options, experiment.chunk, self.identity(method))

    def run_references(self, method: Method | None, options: Options) -> Scores:
        """Score each reference, or find it in the cache. They are the same for every method without its own columns."""
        benchmark, own = self.benchmark, method if method and method.brings_features else None
        values: dict[Series, np.ndarray] = {}
        small = len(options.repeats) * len(benchmark.silos) * len(benchmark.metrics) <= _MOST_KEPT_SCORES
        identity = self.identity(own) if options.resume and small else None
        for reference in benchmark.references:
            if identity is None or reference.key is None:
                values |= reference.evaluate(benchmark, own, options, values)
                continue
            key = keys.digest(identity, reference.key, benchmark.metrics, options.seed, list(options.repeats))
            store = Store(writable(cache_folder() / f"references-v{REFERENCES_VERSION}"))
            record = store.once(f"{benchmark.name}-{key[:24]}", partial(self._record, reference, own, options, values))
            values |= {Series(*one): part.numpy() for one, part in zip(record["series"], record["values"], strict=True)}
        return Scores(benchmark.silos, benchmark.metrics, values, benchmark.undefined_when)

    def write_predictions(self, method: Method | None, options: Options, folder: Path) -> None:
        """Fill `folder` with what `rescore` takes. Only scans are too costly to run again."""

    def rescore(self, predictions: Path, method: str, options: Options) -> Scores:
        raise FedbenchError(f"{self.benchmark.name} takes methods, not predictions.")

    def identity(self, method: Method | None = None) -> object:
        """Return what tells this run's kept work from any other's. None if nothing can, and then none is kept."""
        benchmark = self.benchmark
        code: list[str | None] = [source.code_key for source in benchmark.sources.values()]
        code += [benchmark.chosen_model.key] if benchmark.chosen_model else []
        code += [benchmark.encoder.key] if benchmark.encoder else []
        code += [method.code_key] if method else []
        if not benchmark.resumable or not all(code):
            return None
        protocol = (benchmark.name, benchmark.version, benchmark.design, benchmark.model.kind, benchmark.budget)
        definition = None if "benchmark" in benchmark.sources else benchmark.definition
        return (
            *protocol,
            definition,
            benchmark.data.digest(),
            code,
            method and method.strategy,
            benchmark.device,
            self.details,
        )

    def _record(
        self, reference: Reference, method: Method | None, options: Options, earlier: Mapping[Series, np.ndarray]
    ) -> Record:
        # Its chunks are of no use once it is kept whole.
        with Progress() as progress:
            found = reference.evaluate(self.benchmark, method, dataclasses.replace(options, progress=progress), earlier)
        return {"series": list(map(list, found)), "values": [torch.tensor(part) for part in found.values()]}


def run_method(
    engine: SplitEngine,
    benchmark: Benchmark,
    silos: Sequence[str],
    trainers: Sequence[str],
    method: Method,
    options: Options,
    chunk: int | None,
    identity: object = None,
) -> Scored:
    """Run a method on any engine: with all `trainers` together, and then with some left out in turn."""
    budget, metrics = benchmark.budget, benchmark.metrics
    if not trainers:
        raise FedbenchError(f"No silo of {benchmark.name} has rows to train on.")
    riders = arms.free_riders(trainers, options.free_riders, options.seed)
    memberships = (arms.federated(trainers, silos), *(arms.free_riding(rider, trainers) for rider in riders))
    task = Task(method.candidates(budget.trials), memberships, options.curves)
    if options.curves:
        curves.check_size(len(options.repeats) * budget.rounds * task.targets * len(metrics))
    (result,) = execute(engine, [task], options, chunk, identity, OverrunWatch(method.name, budget)).by_task()
    joined, riding = np.split(result.values, [len(silos)], axis=1)
    values = {Series(method.name, FEDERATED): joined}
    if riders:
        values[Series(method.name, FREE_RIDING)] = spill.spread(riding, riders, silos)
    details = {"tuning": task.tally(result.choices)} if len(task.candidates) > 1 else {}
    targets = [*((FEDERATED, silo) for silo in silos), *((FREE_RIDING, rider) for rider in riders)]
    by_round = curves.curves_of(result.points, method.name, targets, metrics) if result.points else None
    return Scored(Scores(tuple(silos), metrics, values, benchmark.undefined_when), result.cost, details, by_round)
