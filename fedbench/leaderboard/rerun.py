"""The part of a verification that executes a run's code. It is never told the scores that the run claims."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedbench.benchmarks.federation import of_file
from fedbench.core import Strategy
from fedbench.engine import arms
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.local import LocalEngine
from fedbench.engine.methods import Method, load_class, resolve
from fedbench.engine.options import Options
from fedbench.engine.scores import Scores
from fedbench.engine.tasks import Task
from fedbench.imaging.evaluation import evaluator_of
from fedbench.leaderboard.exchange import require_fixed_replies, require_separate_silos
from fedbench.leaderboard.leaks import require_no_leak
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
        hashes = evaluator_of(benchmark).fingerprint(Options(range(benchmark.repeats), benchmark.seed))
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
        step = _NUDGE if self._benchmark.data.batched else _NUDGE_IN_FLOAT32
        benchmark = self._benchmark.with_budget(rate=self._benchmark.budget.rate * (1 + nudges * step))
        options = Options(numbers, benchmark.seed, self.jobs, resume=False, free_riders=self.free_riders)
        with with_threads(self.threads):
            again = perform(benchmark, self._method, options, references=self.references)
        return again.scores, again.manifest

    def require_honesty(self, times_chosen: Sequence[int]) -> bool:
        """Check that a candidate which tuning chose is federated, and return whether it was checked for leaks too."""
        benchmark, method = self._benchmark, self._method
        if method is None or benchmark.data.kind == "scans":
            return False
        candidates, experiment = self._candidates(method), benchmark.experiment(benchmark.seed, method)
        (used,) = random.SystemRandom().choices(range(len(candidates)), times_chosen or None)
        with one_thread():
            require_fixed_replies(candidates[used], experiment)
            if isinstance(source := self.code, bytes):
                require_separate_silos(lambda: self._candidates(self._loaded(source))[used], experiment)
            return require_no_leak(benchmark, method, candidates[used])

    def curve(self, times_chosen: Sequence[int]) -> Curve:
        """Return the curve for the entry's page, at the settings that tuning chose most often."""
        benchmark, method = self._benchmark, self._method
        if method is None or benchmark.data.kind != "tables":
            return ()
        usual = self._candidates(method)[int(np.argmax(times_chosen or [1]))]
        engine = LocalEngine(benchmark.experiment(benchmark.seed, method), benchmark.metrics[:1])
        task = Task((usual,), (arms.federated(engine.experiment.trainers, benchmark.silos),), curves=True)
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
