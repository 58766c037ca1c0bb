"""The part of a verification that executes a run's code. It is never told the scores that the run claims."""

import dataclasses
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedbench.benchmarks.federation import of_file
from fedbench.core import Strategy
from fedbench.data.tables import Tables
from fedbench.engine import arms
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.local import LocalEngine
from fedbench.engine.methods import Method, load_class, resolve
from fedbench.engine.options import Options
from fedbench.engine.scores import Scores
from fedbench.engine.tasks import Task
from fedbench.leaderboard.exchange import ExchangeChecks
from fedbench.leaderboard.leaks import LeakChecks
from fedbench.metrics.averages import mean_of_defined
from fedbench.models.choice import ModelChoice
from fedbench.running.manifest import Manifest
from fedbench.running.perform import perform
from fedbench.running.run import SOURCE
from fedbench.running.stated import protocol_of
from fedbench.user_code.sources import Source
from fedbench.utils.batching import one_thread, with_threads

CURVE_REPEATS = 3
_NUDGE, _NUDGE_IN_FLOAT32 = 1e-13, 1e-6

Curve = tuple[tuple[int, float | None], ...]


@dataclass(frozen=True)
class Identity:
    """What a manifest must state of its benchmark."""

    protocol: dict[str, Any] | None
    hashes: dict[str, str]
    patients: dict[str, int]

    @staticmethod
    def of(benchmark: Benchmark) -> "Identity":
        hashes = benchmark.fingerprint(Options(range(benchmark.repeats), benchmark.seed))
        return Identity(protocol_of(benchmark), dict(hashes), dict(benchmark.patients()))


@dataclass(frozen=True, kw_only=True)
class Rerun:
    defined: Benchmark | tuple[Source, ModelChoice | None]
    """The benchmark with the run's model, or the file of a user's own federation and the model to give it."""
    code: str | bytes | None
    """An installed method's name, or a method's file. None runs only the references."""
    settings: dict[str, Any]
    references: bool
    free_riders: int
    threads: int
    """A network's weights depend on their number."""
    jobs: int

    @cached_property
    def _benchmark(self) -> Benchmark:
        if isinstance(self.defined, Benchmark):
            return self.defined
        source, model = self.defined
        return of_file(source).with_model(model) if model else of_file(source)

    @cached_property
    def _method(self) -> Method | None:
        return None if self.code is None else self._loaded(self.code)

    def identity(self) -> Identity:
        return Identity.of(self._benchmark)

    def repeats(self, numbers: Sequence[int], nudges: int = 0) -> tuple[Scores, Manifest]:
        """Run these repeats. Each of `nudges` moves the last digits of the learning rate."""
        benchmark = self._benchmark
        if nudges:
            step = _NUDGE if isinstance(benchmark.data, Tables) else _NUDGE_IN_FLOAT32
            budget = dataclasses.replace(benchmark.budget, rate=benchmark.budget.rate * (1 + nudges * step))
            benchmark = benchmark.with_budget(budget)
        options = Options(numbers, benchmark.seed, self.jobs, resume=False, free_riders=self.free_riders)
        with with_threads(self.threads):
            again = perform(benchmark, self._method, options, references=self.references)
        return again.scores, again.manifest

    def require_honesty(self, times_chosen: Sequence[int]) -> None:
        """Check one of the candidates that tuning chose: that it is federated and, on tables, that it has no leak."""
        benchmark, method = self._benchmark, self._method
        if method is None or not isinstance(benchmark, Benchmark | Benchmark):
            return
        candidates = self._candidates(method)
        (used,) = random.SystemRandom().choices(range(len(candidates)), times_chosen or None)
        with one_thread():
            if isinstance(benchmark.data, Tables):
                exchange = ExchangeChecks.on_tables(benchmark.experiment(benchmark.seed, method))
            else:
                exchange = ExchangeChecks.on_datasets(benchmark)
            exchange.require_fixed_replies(candidates[used])
            if isinstance(source := self.code, bytes):
                exchange.require_separate_silos(lambda: self._candidates(self._loaded(source))[used])
        if isinstance(benchmark.data, Tables):
            LeakChecks(benchmark, method, candidates[used]).require_honesty()

    def curve(self, times_chosen: Sequence[int]) -> Curve:
        """The curve for the entry's page, at the settings that tuning chose most often."""
        benchmark, method = self._benchmark, self._method
        if method is None or not isinstance(benchmark.data, Tables):
            return ()
        usual = self._candidates(method)[int(np.argmax(times_chosen or [1]))]
        engine = LocalEngine(benchmark.experiment(benchmark.seed, method), benchmark.metrics[:1])
        task = Task((usual,), (arms.federated(benchmark.silos),), curves=True)
        if (points := task.evaluate(engine, np.arange(CURVE_REPEATS)).points) is None:
            return ()
        sizes = np.array([size if benchmark.by_patients else 1 for size in benchmark.patients().values()])
        curve = []
        for round in np.unique(points.places[:, 1]):
            places, values = (part[points.places[:, 1] == round] for part in points)
            mean = float(mean_of_defined(values[:, 0], weights=sizes[places[:, 2]]))
            curve.append((int(places[:, 3:].sum(1).max()), float(f"{mean:.5g}") if math.isfinite(mean) else None))
        return tuple(curve)

    def _loaded(self, code: str | bytes) -> Method:
        found = load_class(code, SOURCE) if isinstance(code, bytes) else code
        return resolve(found, self.settings, self._benchmark.budget)[0]

    def _candidates(self, method: Method) -> tuple[Strategy, ...]:
        return method.candidates(self._benchmark.budget.trials)
