"""Scoring a stored run's predictions again, after its benchmark's metrics have changed."""

import dataclasses

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.options import Options
from fedbench.imaging.evaluation import evaluator_of
from fedbench.running.run import Run


def up_to_date(run: Run, benchmark: Benchmark) -> Run:
    """Return a run of an earlier version with the scores that its predictions get today. Its folder stays as it is.

    Any other run is returned unchanged, as is one whose data or splits are no longer the benchmark's.
    """
    manifest = run.manifest
    if run.predictions is None or manifest.benchmark_version >= benchmark.version:
        return run
    evaluator, options = evaluator_of(benchmark), Options(range(manifest.repeats), manifest.seed)
    if any(manifest.hashes.get(key) != expected for key, expected in evaluator.fingerprint(options).items()):
        return run
    scores = evaluator.rescore(run.predictions, manifest.method, options)
    return dataclasses.replace(
        run,
        manifest=dataclasses.replace(manifest, benchmark_version=benchmark.version),
        scores=scores.only([series for series in scores.values if series in run.scores.values]),
    )
