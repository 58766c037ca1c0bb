"""Verifying a run by doing its work again, and by checking its method for leaks."""

import dataclasses
import json
import math
import random
from collections.abc import Sequence
from functools import partial

import numpy as np

from fedbench import schema
from fedbench.batching import with_threads
from fedbench.core import Strategy
from fedbench.engine import arms
from fedbench.engine.benchmark import ARITHMETIC, CALCULATOR, SITE_DIFFERENCES, Benchmark
from fedbench.engine.methods import Method, load_class, resolve
from fedbench.engine.options import Options
from fedbench.engine.samples.arithmetic import threads_in
from fedbench.engine.scores import Scores
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.engine.tables.design import Task
from fedbench.engine.tables.holding import TableEngine
from fedbench.errors import FedbenchError
from fedbench.leaderboard.agreement import require_agreement, slack_for
from fedbench.leaderboard.entries import Verification
from fedbench.leaderboard.leaks import LeakChecks
from fedbench.leaderboard.protocol import Rejected, require_protocol
from fedbench.metrics.averages import mean_of_defined
from fedbench.progress import log
from fedbench.running.manifest import REFERENCES, Manifest
from fedbench.running.perform import perform
from fedbench.running.run import SOURCE, Run
from fedbench.running.stated import StatedBenchmark, as_it_ran, benchmark_of, protocol_of

_NUDGE, _TRIES = 1e-13, 40
CURVE_REPEATS = 3


def default_repeats(benchmark: Benchmark) -> int:
    return min(benchmark.verified_repeats or benchmark.repeats, benchmark.repeats)


def verify_run(run: Run, benchmark: Benchmark, *, repeats: int | None = None, jobs: int = 1) -> Verification:
    """Check the protocol, data and splits, then rerun `repeats` repeats picked at random. 0 executes nothing."""
    if repeats is not None and repeats < 0:
        raise FedbenchError(f"repeats must be 0 or more, not {repeats}.")
    require_protocol(run, benchmark)
    manifest, options = run.manifest, Options(range(benchmark.repeats), benchmark.seed, jobs, resume=False)
    if isinstance(benchmark, StatedBenchmark):
        if repeats == 0:
            return Verification("self-reported")
        benchmark = benchmark_of(run, execute=True)
        if json.dumps(protocol_of(benchmark)) != json.dumps(manifest.protocol):
            raise Rejected(f"The manifest of {manifest.method} misstates the protocol of {benchmark.name}.")
    benchmark = as_it_ran(benchmark, run)
    for key, expected in benchmark.fingerprint(options).items():
        if manifest.hashes.get(key) != expected:
            raise Rejected(f"{manifest.method} was run on other {key} than {benchmark.name} has: the hashes differ.")
    if manifest.patients != benchmark.patients():
        raise Rejected(f"The manifest of {manifest.method} misstates the silos of {benchmark.name}.")
    if run.predictions is not None:
        rescored = benchmark.rescore(run.predictions, manifest.method, options)
        # An entry leaves the references' scores to the board, even if their predictions came with it.
        stated = [series for series in rescored.values if series in run.scores.values]
        require_agreement(run.scores, rescored.only(stated), options.repeats, benchmark, {})
        return Verification("rescored", benchmark.repeats)
    count = default_repeats(benchmark) if repeats is None else min(repeats, benchmark.repeats)
    if count == 0:
        return Verification("self-reported")
    # Unseeded, so that a submitter cannot know which repeats will be looked at.
    picked = sorted(random.SystemRandom().sample(options.repeats, count))
    if "model" in run.sources:
        log.warning("Executing the submitted model.py, with your permissions. This is no sandbox.")
    with_references = manifest.own_features or any(series.is_reference for series in run.scores.values)
    options = dataclasses.replace(options, repeats=picked, free_riders=manifest.free_riders)
    method = _method_of(run, benchmark)
    # A network's weights depend on the number of threads.
    with with_threads(threads_in(manifest.details.get(ARITHMETIC))):
        again = perform(benchmark, method, options, references=with_references)

    def nudged(count: int, some: Sequence[int]) -> Scores:
        budget = dataclasses.replace(benchmark.budget, rate=benchmark.budget.rate * (1 + count * _NUDGE))
        changed = dataclasses.replace(benchmark, budget=budget)
        return perform(changed, method, dataclasses.replace(options, repeats=some), references=with_references).scores

    # An unstable candidate is chosen only now and then, so it takes several tries to see that.
    tries = _TRIES if "tuning" in again.manifest.details else int(ARITHMETIC not in again.manifest.details)
    nudges = [partial(nudged, count) for count in range(1, tries + 1)]
    slack = slack_for(manifest, again.manifest, benchmark.metrics)
    require_agreement(run.scores, again.scores, picked, benchmark, slack, nudges)
    _compare_claims(manifest, again.manifest)
    if method is None or not isinstance(benchmark, TabularBenchmark):
        return Verification("rerun", count)
    candidates = method.candidates(benchmark.budget.trials)
    used = random.SystemRandom().choices(candidates, _times_chosen(again.manifest, len(candidates)))[0]
    LeakChecks(benchmark, method, used).require_honesty()
    usual = candidates[int(np.argmax(_times_chosen(manifest, len(candidates))))]
    return Verification("rerun", count, True, _curve(benchmark, method, usual))


def _times_chosen(manifest: Manifest, candidates: int) -> list[int]:
    tally = schema.parse(manifest.details.get("tuning", []), list[_Tally], f"The tuning of {manifest.method}")
    return [one.chosen for one in tally] if len(tally) == candidates else [1] * candidates


@dataclasses.dataclass(frozen=True)
class _Tally:
    chosen: int


def _curve(benchmark: TabularBenchmark, method: Method, strategy: Strategy) -> tuple[tuple[int, float | None], ...]:
    """For the entry's page. The verifier draws it, so it takes no trust."""
    engine = TableEngine(benchmark.experiment(benchmark.seed, method), benchmark.metrics[:1])
    task = Task((strategy,), (arms.federated(benchmark.silos),), curves=True)
    if (points := task.evaluate(engine, np.arange(CURVE_REPEATS)).points) is None:
        return ()
    sizes = np.array(list(benchmark.patients().values())) if benchmark.by_patients else np.ones(len(benchmark.silos))
    curve = []
    for round in np.unique(points.places[:, 1]):
        places, values = (part[points.places[:, 1] == round] for part in points)
        mean = float(mean_of_defined(values[:, 0], weights=sizes[places[:, 2]]))
        curve.append((int(places[:, 3:].sum(1).max()), float(f"{mean:.5g}") if math.isfinite(mean) else None))
    return tuple(curve)


def _method_of(run: Run, benchmark: Benchmark) -> Method | None:
    manifest = run.manifest
    if manifest.built_in:
        if manifest.method == REFERENCES:
            return None
        return resolve(manifest.method, manifest.settings, benchmark.budget)[0]
    if run.source is None:
        raise Rejected(f"{manifest.method} was run from a Python object. To be verified, it must be run from a file.")
    log.warning(
        "Executing the submitted %s of %s, with your permissions. This is no sandbox; --repeats 0 executes nothing.",
        SOURCE,
        manifest.method,
    )
    return resolve(load_class(run.source, SOURCE), manifest.settings, benchmark.budget)[0]


def _compare_claims(claimed: Manifest, found: Manifest) -> None:
    """The board prints these too. A sample of repeats can cost less than the whole run, but never more."""
    costs = ("rounds", "bytes", "trainings", "tuning_bytes")
    for key in ("method", "synthetic", "own_features", "epsilon", "delta", *costs):
        stated, true = getattr(claimed, key), getattr(found, key)
        if stated < true if key in costs else stated != true:
            raise Rejected(f"The manifest gives {key} as {stated}, and the rerun has {true}.")
    if claimed.details.get(CALCULATOR) != found.details.get(CALCULATOR):
        raise Rejected(f"The manifest and the source of {found.method} disagree on whether it is a calculator.")
    stated, true = (manifest.details.get(SITE_DIFFERENCES, {}) for manifest in (claimed, found))
    if not all(abs(share - true.get(key, math.inf)) < 1e-5 for key, share in stated.items()):
        raise Rejected(f"The manifest gives {SITE_DIFFERENCES} as {stated}, and the rerun has {true}.")
