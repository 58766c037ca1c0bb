"""A run: scores with their manifest, in memory and as a folder."""

import dataclasses
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fedbench.engine.curves import write_curves
from fedbench.engine.scores import Scores
from fedbench.running.manifest import Manifest
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import sha256_of

MANIFEST, SCORES, SOURCE, PREDICTIONS = "manifest.json", "scores.parquet", "method.py", "predictions"
OPTIONAL_FILES = (SOURCE, PREDICTIONS)
"""The files that a run may have, and that must not outlast it."""


@dataclass(frozen=True, eq=False)
class Run:
    manifest: Manifest
    scores: Scores
    source: bytes | None = None
    """The method's file, unless it is built in."""
    predictions: Path | None = None
    """A folder that `Benchmark.rescore` can score, for a run that is too costly to repeat."""
    curves: pd.DataFrame | None = None
    sources: dict[str, bytes] = field(default_factory=dict)
    """The user's files of the `model` and the `benchmark`."""

    def write(self, folder: Path, *, compact: bool = False) -> None:
        """Write into a folder that `output_folder` gave."""
        self.scores.write(folder / SCORES, compact=compact, synthetic=self.manifest.synthetic)
        if self.source is not None:
            (folder / SOURCE).write_bytes(self.source)
        for key, text in self.sources.items():
            (folder / f"{key}.py").write_bytes(text)
        if self.predictions is not None:
            shutil.copytree(self.predictions, folder / PREDICTIONS)
        if self.curves is not None:
            write_curves(folder, self.curves, self.manifest.synthetic)
        hashes = self.manifest.hashes | {"scores": sha256_of(folder / SCORES)}
        dataclasses.replace(self.manifest, hashes=hashes).write(folder / MANIFEST)

    @staticmethod
    def read(folder: Path) -> "Run":
        """Return the run in a folder. Nothing is executed, and files that do not match their hashes are refused."""
        if not (folder / MANIFEST).is_file():
            raise FedbenchError(f"{folder} is not a run: it has no {MANIFEST}. `fedbench run --out DIR` writes one.")
        manifest = Manifest.read(folder / MANIFEST)
        has_source = not manifest.built_in and manifest.hashes.get("method") is not None
        others = {key: f"{key}.py" for key in ("model", "benchmark") if manifest.hashes.get(key)}
        for key, name in {"scores": SCORES, **({"method": SOURCE} if has_source else {}), **others}.items():
            if not (folder / name).is_file() or sha256_of(folder / name) != manifest.hashes.get(key):
                raise FedbenchError(f"{folder / name} is missing or was changed after the run: its hash differs.")
        source = (folder / SOURCE).read_bytes() if has_source else None
        predictions = folder / PREDICTIONS if (folder / PREDICTIONS).is_dir() else None
        sources = {key: (folder / name).read_bytes() for key, name in others.items()}
        return Run(manifest, Scores.read(folder / SCORES), source, predictions, sources=sources)
