"""Verifying a run by doing its work again."""

import dataclasses
import random
from collections.abc import Mapping, Sequence

import numpy as np

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import Method, load_class, resolve
from fedbench.engine.options import Options
from fedbench.engine.scores import OPTIONAL_SERIES, Scores
from fedbench.errors import FedbenchError
from fedbench.leaderboard.entries import Verification
from fedbench.leaderboard.protocol import Rejected, require_protocol
from fedbench.outcomes.base import Outcome
from fedbench.progress import log
from fedbench.running.manifest import Manifest
from fedbench.running.perform import perform
from fedbench.running.run import REFERENCES, SOURCE, Run

# Entries are stored in single precision, and other processors round differently.
TOLERANCE = 1e-6


def default_repeats(benchmark: Benchmark) -> int:
    return min(benchmark.verified_repeats or benchmark.repeats, benchmark.repeats)


def verify_run(run: Run, benchmark: Benchmark, *, repeats: int | None = None, jobs: int = 1) -> Verification:
    """Check the protocol, data and splits, then rerun `repeats` repeats picked at random. 0 executes nothing."""
    if repeats is not None and repeats < 0:
        raise FedbenchError(f"repeats must be 0 or more, not {repeats}.")
    require_protocol(run, benchmark)
    manifest, options = run.manifest, Options(range(benchmark.repeats), benchmark.seed, jobs, resume=False)
    benchmark = benchmark.at_version(manifest.benchmark_version)
    for key, expected in benchmark.fingerprint(options).items():
        if manifest.hashes.get(key) != expected:
            raise Rejected(f"{manifest.method} was run on other {key} than {benchmark.name} has: the hashes differ.")
    if manifest.patients != benchmark.patients():
        raise Rejected(f"The manifest of {manifest.method} misstates the silos of {benchmark.name}.")
    if run.predictions is not None:
        rescored = benchmark.rescore(run.predictions, manifest.method, options)
        # An entry leaves the references' scores to the board, even if their predictions came with it.
        stated = [series for series in rescored.values if series in run.scores.values]
        _compare(run.scores, rescored.only(stated), options.repeats, benchmark.outcome, {})
        return Verification("rescored", benchmark.repeats)
    count = default_repeats(benchmark) if repeats is None else min(repeats, benchmark.repeats)
    if count == 0:
        return Verification("self-reported")
    # Unseeded, so that a submitter cannot know which repeats will be looked at.
    picked = sorted(random.SystemRandom().sample(options.repeats, count))
    with_references = manifest.own_features or any(series.is_reference for series in run.scores.values)
    options = dataclasses.replace(options, repeats=picked, free_riders=manifest.free_riders, revision=manifest.revision)
    again = perform(benchmark, _method_of(run, benchmark), options, references=with_references)
    _compare(run.scores, again.scores, picked, benchmark.outcome, _slack(manifest, again.manifest))
    _compare_claims(manifest, again.manifest)
    return Verification("rerun", count)


def _slack(claimed: Manifest, found: Manifest) -> dict[str, float]:
    """By metric, where a score cannot be expected to agree to `TOLERANCE`."""
    # In release 0.1.0, the processor's rounding decided how the ensemble ranked equal patients.
    if claimed.revision == 1 and claimed.built_in and claimed.method == "ensemble":
        return {"auc": 0.003, "ap": 0.003}
    return {}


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


def _compare(
    claimed: Scores, found: Scores, repeats: Sequence[int], outcome: Outcome, slack: Mapping[str, float]
) -> None:
    found = found.only([series for series in found.values if series in claimed.values or series not in OPTIONAL_SERIES])
    if odd := set(claimed.values) ^ set(found.values):
        raise Rejected(f"These scores are missing, or should not be there: {', '.join(map(' '.join, sorted(odd)))}.")
    claimed = claimed.arranged(found.silos, claimed.metrics)
    for series in found.values:
        for metric in claimed.metrics:
            stated, true = claimed.of(series, metric)[list(repeats)], found.of(series, metric)
            room = slack.get(metric, 0 if outcome.metric(metric).scale == "units" else TOLERANCE)
            wrong = ~np.isclose(stated, true, rtol=TOLERANCE, atol=room, equal_nan=True)
            if wrong.any():
                row, silo = np.argwhere(wrong)[0]
                raise Rejected(
                    f"A score differs when computed again: {metric} of {' '.join(series)} at {found.silos[silo]} in "
                    f"repeat {repeats[row]} is given as {stated[row, silo]:.7g}, and is {true[row, silo]:.7g}."
                )


def _compare_claims(claimed: Manifest, found: Manifest) -> None:
    """The board prints these too. A sample of repeats can cost less than the whole run, but never more."""
    costs = ("rounds", "bytes", "trainings", "tuning_bytes")
    for key in ("method", "synthetic", "own_features", "epsilon", "delta", *costs):
        stated, true = getattr(claimed, key), getattr(found, key)
        if stated < true if key in costs else stated != true:
            raise Rejected(f"The manifest gives {key} as {stated}, and the rerun has {true}.")
