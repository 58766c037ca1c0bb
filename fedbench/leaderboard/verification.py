"""Verifying a run by doing its work again, and by checking its method for leaks."""

import dataclasses
import json
import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from fedbench import strategies
from fedbench.engine.arithmetic import threads_in
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import ARITHMETIC, CALCULATOR, SITE_DIFFERENCES
from fedbench.engine.options import Options
from fedbench.engine.scores import FILED, Scores
from fedbench.imaging.evaluation import evaluator_of
from fedbench.leaderboard.agreement import require_agreement
from fedbench.leaderboard.child import InChild, in_child
from fedbench.leaderboard.entries import Verification
from fedbench.leaderboard.protocol import Rejected, require_protocol
from fedbench.leaderboard.rerun import Identity, Rerun
from fedbench.references.filed import fitting_the_filed, without_the_filed
from fedbench.running.manifest import REFERENCES, Manifest
from fedbench.running.run import Run
from fedbench.running.stated import StatedData, as_it_ran, model_of, source_of
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError, check_jobs

SECONDS = 120
"""By default, repeats are rerun for as long as the next ones should end within this time."""
_TRIES, NETWORK_TRIES = 40, 4


def fewest_repeats(benchmark: Benchmark) -> int:
    """Return the number of repeats that are rerun by default, however long they take."""
    return min(benchmark.verified_repeats or benchmark.repeats, benchmark.repeats)


def check_request(repeats: int | None, jobs: int) -> None:
    check_jobs(jobs)
    if repeats is not None and repeats < 0:
        raise FedbenchError(f"repeats must be 0 or more, not {repeats}.")


def verify_run(
    run: Run,
    benchmark: Benchmark,
    *,
    repeats: int | None = None,
    jobs: int = 1,
    stated_repeats: int = 0,
    to_record: bool = False,
    identity: Identity | None = None,
) -> Verification:
    """Check the protocol, data and splits, then rerun `repeats` repeats picked at random. 0 executes nothing.

    By default, at least the `stated_repeats` of an entry's record are rerun. Only a verification that is `to_record`
    draws a curve, and checks fedbench's own methods for leaks as it does all others. `identity` is the benchmark's, if
    the caller has it already.
    """
    check_request(repeats, jobs)
    require_protocol(run, benchmark)
    manifest, stated = run.manifest, isinstance(benchmark.data, StatedData)
    if not stated:
        _require_identity(manifest, identity or Identity.of(benchmark))
    if repeats == 0 and (run.predictions is None or manifest.benchmark_version < benchmark.version):
        return Verification("self-reported")
    if manifest.benchmark_version < benchmark.version:
        raise Rejected(
            f"{manifest.method} ran on version {manifest.benchmark_version} of {benchmark.name}, and only version "
            f"{benchmark.version} can be rerun. Run it again."
        )
    benchmark = as_it_ran(benchmark, run)
    if run.predictions is not None:
        return _rescored(run, benchmark, jobs)
    if manifest.method == REFERENCES:
        # Reading the filed references from the board would compare the entry with itself.
        benchmark = (fitting_the_filed if set(FILED) & set(run.scores.values) else without_the_filed)(benchmark)
    with _rerun_of(run, benchmark, jobs) as rerun:
        if stated:
            _require_identity(manifest, rerun.identity())
        batches = list(_in_batches(rerun, benchmark, repeats, stated_repeats))
        picked, found = _joined(batches)
        times_chosen = np.sum([_times_chosen(batch.manifest) for batch in batches], axis=0, dtype=int).tolist()
        on_tables = benchmark.data.batched
        # An unstable candidate is chosen only now and then, so it takes several tries to see that.
        tries = (_TRIES if times_chosen else 1) if on_tables else NETWORK_TRIES
        nudges = [partial(_nudged, rerun, count) for count in range(1, tries + 1)]
        try:
            exact = require_agreement(run.scores, found, picked, benchmark, nudges, loose=not on_tables)
        except Rejected as error:
            if manifest.device in (None, "cpu"):
                raise
            raise Rejected(
                f"{error} It ran on {manifest.device}, and is verified on the CPU, where a network draws and rounds "
                "otherwise. Run it without --device."
            ) from error
        for batch in batches:
            _compare_claims(manifest, batch.manifest)
        ours = manifest.built_in and strategies.is_shipped(manifest.method)
        due = not ours or (on_tables and (to_record or "model" in run.sources))
        checked = manifest.method != REFERENCES and due and rerun.require_honesty(times_chosen)
        curve = rerun.curve(times_chosen) if to_record else ()
    return Verification("rerun" if exact else "approximate", len(picked), checked, curve)


def _require_identity(manifest: Manifest, found: Identity) -> None:
    if manifest.protocol is not None and json.dumps(found.protocol) != json.dumps(manifest.protocol):
        raise Rejected(f"The manifest of {manifest.method} misstates the protocol of {manifest.benchmark}.")
    for key in ("data", "splits"):
        if manifest.hashes.get(key) != found.hashes.get(key):
            raise Rejected(
                f"{manifest.method} was run on other {key} than {manifest.benchmark} has: the hashes differ."
            )
    if manifest.patients != found.patients:
        raise Rejected(f"The manifest of {manifest.method} misstates the silos of {manifest.benchmark}.")


def _rescored(run: Run, benchmark: Benchmark, jobs: int) -> Verification:
    assert run.predictions is not None
    options = Options(range(benchmark.repeats), benchmark.seed, jobs, resume=False)
    rescored = evaluator_of(benchmark).rescore(run.predictions, run.manifest.method, options)
    # An entry leaves the references' scores to the board, even if their predictions came with it.
    stated = [series for series in rescored.values if series in run.scores.values]
    require_agreement(run.scores, rescored.only(stated), options.repeats, benchmark)
    return Verification("rescored", benchmark.repeats)


def _rerun_of(run: Run, benchmark: Benchmark, jobs: int) -> AbstractContextManager[Rerun | InChild]:
    """A rerun in a child if the run brings any code, and else in this process."""
    manifest, source = run.manifest, source_of(run, "benchmark")
    if not manifest.built_in and run.source is None:
        raise Rejected(f"{manifest.method} was run from a Python object. To be verified, it must be run from a file.")
    if (stated := isinstance(benchmark.data, StatedData)) and source is None:
        raise FedbenchError(f"{manifest.benchmark} was a Python object. To be run again, it must be a file.")
    installed = None if manifest.method == REFERENCES else manifest.method
    rerun = Rerun(
        defined=(source, model_of(run)) if stated and source else benchmark,
        code=installed if manifest.built_in else run.source,
        settings=manifest.settings,
        references=manifest.own_features or any(series.is_reference for series in run.scores.values),
        free_riders=manifest.free_riders,
        threads=threads_in(manifest.details.get(ARITHMETIC)),
        jobs=jobs,
    )
    if run.source is None and not run.sources:
        return nullcontext(rerun)
    if benchmark.encoder:
        # The child has no network, so the encoder is fetched here, and its outputs are kept for the child.
        benchmark.data.reopened().open(benchmark.schema_for(), benchmark.outcome)
    return in_child(rerun)


@dataclasses.dataclass(frozen=True)
class _Batch:
    repeats: list[int]
    scores: Scores
    manifest: Manifest


def _in_batches(rerun: Rerun | InChild, benchmark: Benchmark, repeats: int | None, stated: int) -> Iterator[_Batch]:
    """Rerun as many repeats as were asked for, or else growing batches while there is time.

    The time is measured here. What a manifest says of its own would let the submitter choose how much is checked.
    """
    # Unseeded, so that a submitter cannot know which repeats will be looked at.
    if repeats is not None:
        picked = sorted(random.SystemRandom().sample(range(benchmark.repeats), min(repeats, benchmark.repeats)))
        yield _Batch(picked, *rerun.repeats(picked))
        return
    # Repeats that score one trained model are rerun together.
    trainings = benchmark.design.trainings(np.arange(benchmark.repeats))
    waiting = [np.flatnonzero(trainings == one).tolist() for one in np.unique(trainings)]
    random.SystemRandom().shuffle(waiting)
    count = math.ceil(max(fewest_repeats(benchmark), stated) * len(waiting) / benchmark.repeats)
    end = time.monotonic() + SECONDS
    while waiting and count > 0:
        picked, waiting = sorted(repeat for group in waiting[:count] for repeat in group), waiting[count:]
        started = time.monotonic()
        yield _Batch(picked, *rerun.repeats(picked))
        now = time.monotonic()
        affordable = int(count * (end - now) / max(now - started, 1e-3))
        # Repeats are cheaper together, so a larger batch may show that all of them fit.
        count = affordable if affordable >= len(waiting) else min(affordable, 4 * count)


def _joined(batches: Sequence[_Batch]) -> tuple[list[int], Scores]:
    """All batches' repeats and their scores, in order."""
    first, picked = batches[0].scores, [repeat for batch in batches for repeat in batch.repeats]
    if len({(batch.scores.silos, batch.scores.metrics, frozenset(batch.scores.values)) for batch in batches}) > 1:
        raise Rejected("The rerun gave other kinds of scores in some repeats than in others.")
    values = {
        series: np.concatenate([batch.scores.values[series] for batch in batches])[np.argsort(picked)]
        for series in first.values
    }
    return sorted(picked), dataclasses.replace(first, values=values)


def _nudged(rerun: Rerun | InChild, nudges: int, repeats: Sequence[int]) -> Scores:
    return rerun.repeats(repeats, nudges)[0]


@dataclasses.dataclass(frozen=True)
class _Tally:
    chosen: int


def _times_chosen(manifest: Manifest) -> list[int]:
    tally = schema.parse(manifest.details.get("tuning", []), list[_Tally], f"The tuning of {manifest.method}")
    return [one.chosen for one in tally]


def _compare_claims(claimed: Manifest, found: Manifest) -> None:
    """The board prints these too. A sample of repeats can cost less than the whole run, but never more."""
    costs = ("rounds", "bytes", "trainings", "tuning_bytes")
    for key in ("method", "synthetic", "own_features", "epsilon", "delta", *costs):
        stated, true = getattr(claimed, key), getattr(found, key)
        if stated < true if key in costs else stated != true:
            raise Rejected(f"The manifest gives {key} as {stated}, and the rerun has {true}.")
    # A folder's name says nothing of what it holds, so only revisions are compared.
    if len({(manifest.encoder or "").rpartition("@")[2] for manifest in (claimed, found)}) > 1:
        raise Rejected(f"The manifest declares the encoder {claimed.encoder}, and the rerun has {found.encoder}.")
    if claimed.details.get(CALCULATOR) != found.details.get(CALCULATOR):
        raise Rejected(f"The manifest and the source of {found.method} disagree on whether it is a calculator.")
    stated, true = (manifest.details.get(SITE_DIFFERENCES, {}) for manifest in (claimed, found))
    if not all(abs(share - true.get(key, math.inf)) < 1e-5 for key, share in stated.items()):
        raise Rejected(f"The manifest gives {SITE_DIFFERENCES} as {stated}, and the rerun has {true}.")
