"""A run: scores with their manifest, in memory and as a folder."""

import dataclasses
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedbench.benchmarks.base import Benchmark, Options, Outcome
from fedbench.benchmarks.methods import Method
from fedbench.benchmarks.scores import Scores
from fedbench.benchmarks.timing import timed_in_process
from fedbench.core import privacy_of
from fedbench.errors import FedbenchError
from fedbench.files import sha256_of
from fedbench.leaderboard.manifest import Manifest, package_versions

MANIFEST, SCORES, SOURCE, PREDICTIONS = "manifest.json", "scores.parquet", "method.py", "predictions"
REFERENCES = "references"
"""The name of a run that holds only the reference arms."""


@dataclass(frozen=True, eq=False)
class Run:
    manifest: Manifest
    scores: Scores
    source: bytes | None = None
    """The method's file, unless it is built in."""
    predictions: Path | None = None
    """A folder that `Benchmark.rescore` can score, for a run that is too costly to repeat."""

    def write(self, folder: Path, *, compact: bool = False) -> None:
        """Write into a folder that `output_folder` gave."""
        self.scores.write(folder / SCORES, compact=compact, synthetic=self.manifest.synthetic)
        if self.source is not None:
            (folder / SOURCE).write_bytes(self.source)
        if self.predictions is not None:
            shutil.copytree(self.predictions, folder / PREDICTIONS)
        hashes = self.manifest.hashes | {"scores": sha256_of(folder / SCORES)}
        dataclasses.replace(self.manifest, hashes=hashes).write(folder / MANIFEST)

    @staticmethod
    def read(folder: Path) -> "Run":
        """Reads without executing anything, and refuses files that do not match their hashes."""
        if not (folder / MANIFEST).is_file():
            raise FedbenchError(f"{folder} is not a run: it has no {MANIFEST}. `fedbench run --out DIR` writes one.")
        manifest = Manifest.read(folder / MANIFEST)
        has_source = not manifest.built_in and manifest.hashes.get("method") is not None
        for key, name in {"scores": SCORES, **({"method": SOURCE} if has_source else {})}.items():
            if not (folder / name).is_file() or sha256_of(folder / name) != manifest.hashes.get(key):
                raise FedbenchError(f"{folder / name} is missing or was changed after the run: its hash differs.")
        source = (folder / SOURCE).read_bytes() if has_source else None
        predictions = folder / PREDICTIONS if (folder / PREDICTIONS).is_dir() else None
        return Run(manifest, Scores.read(folder / SCORES), source, predictions)


def perform(benchmark: Benchmark, method: Method | None, options: Options, *, references: bool = True) -> Run:
    """Run a method, the references, or both. References pool rows, so they run in process whatever the runtime."""
    if method and (reason := benchmark.unsuited(method)):
        raise FedbenchError(reason)
    local = dataclasses.replace(options, runtime="local", quorum=None, patience=None)
    if method is None:
        outcome, options = Outcome(benchmark.run_references(None, local)), local
    elif options.runtime == "local":
        outcome = timed_in_process(benchmark, method, options)
    else:
        from fedbench.benchmarks.remote.simulation import simulate

        (outcome,) = simulate(benchmark, [method], options)
    if method and references:
        values = {**outcome.scores.values, **benchmark.run_references(method, local).values}
        outcome = dataclasses.replace(outcome, scores=dataclasses.replace(outcome.scores, values=values))
    return run_of(benchmark.labelled(), method, options, outcome, benchmark.patients(), benchmark.fingerprint(options))


def run_of(
    benchmark: Benchmark,
    method: Method | None,
    options: Options,
    outcome: Outcome,
    patients: Mapping[str, int],
    hashes: Mapping[str, str],
) -> Run:
    """An outcome with its manifest. This opens no data, which a deployment's server does not have."""
    private = privacy_of(method.strategy) if method else None
    manifest = Manifest(
        benchmark=benchmark.name,
        benchmark_version=benchmark.version,
        synthetic=benchmark.synthetic,
        method=method.name if method else REFERENCES,
        built_in=method.built_in if method else True,
        own_features=bool(method and method.brings_features),
        settings={key: _plain(value) for key, value in method.settings.items()} if method else {},
        epsilon=private.epsilon if private else None,
        delta=private.delta if private else None,
        budget=dataclasses.asdict(benchmark.budget),
        seed=options.seed,
        repeats=len(options.repeats),
        runtime=options.runtime,
        patients=dict(patients),
        hashes={**hashes, "method": method.sha256 if method else None},
        **vars(outcome.cost),
        details=dict(outcome.details),
        packages=package_versions(),
    )
    return Run(manifest, outcome.scores, method.source if method else None)


def _plain(setting: Any) -> Any:
    return setting if setting is None or isinstance(setting, bool | int | float | str) else repr(setting)
