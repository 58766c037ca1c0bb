"""`manifest.json`: what was run, on what, and the hashes that tie a folder together."""

import dataclasses
import importlib.metadata
import platform
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedbench import keys
from fedbench.benchmarks.base import SHORTFALL
from fedbench.core import Budget
from fedbench.errors import FedbenchError
from fedbench.files import read_json, write_json
from fedbench.version import __version__

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A new field needs a default, which is its value in the manifests that lack it."""

    format_version: int = FORMAT_VERSION
    benchmark: str
    benchmark_version: int
    synthetic: bool
    method: str
    built_in: bool
    own_features: bool
    settings: dict
    """Those that the user fixed. The others are tuned, or the method's defaults."""
    epsilon: float | int | None
    delta: float | int | None
    budget: dict
    seed: int
    repeats: int
    runtime: str
    patients: dict
    hashes: dict
    """sha256 of `data`, `splits`, `method` (its source file) and `scores` (the Parquet file)."""
    rounds: int
    bytes: int
    trainings: int
    tuning_bytes: int
    details: dict
    packages: dict

    @property
    def label(self) -> str:
        """The method's name with the settings that were fixed, such as `fedavg-epsilon-3`."""
        values = (f"{value:g}" if isinstance(value, float) else value for value in self.settings.values())
        words = " ".join([self.method, *(f"{key} {value}" for key, value in zip(self.settings, values, strict=True))])
        return "-".join(re.findall(r"[a-z0-9]+(?:\.[0-9]+)?", words.lower()))

    @property
    def lost_silos(self) -> list[str]:
        """Those that a quorum let the run go on without. Such a run is not the benchmark's protocol."""
        return list(self.details.get(SHORTFALL) or ())

    def write(self, path: Path) -> None:
        write_json(path, dataclasses.asdict(self))

    @classmethod
    def read(cls, path: Path) -> Self:
        found = read_json(path)
        if not isinstance(found, dict) or found.get("format_version") != FORMAT_VERSION:
            raise FedbenchError(
                f"{path} is not a run's manifest of format {FORMAT_VERSION}. If a later fedbench wrote it, upgrade."
            )
        kinds: dict[str, Any] = typing.get_type_hints(cls)
        found = keys.defaults(cls) | found
        if faulty := [key for key, kind in kinds.items() if key not in found or not isinstance(found[key], kind)]:
            raise FedbenchError(f"{path} lacks, or has the wrong kind of value for: {', '.join(faulty)}.")
        return cls(**{key: found[key] for key in kinds})


def budget_differences(stored: Mapping[str, Any], budget: Budget) -> dict[str, tuple[Any, Any]]:
    """Each field in which they differ, with the stored value and the budget's. An absent field has its default."""
    found = keys.defaults(budget) | dict(stored)
    return {key: (found.get(key), value) for key, value in vars(budget).items() if found.get(key) != value}


def package_versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in ("numpy", "pandas", "torch", "numba")}
    return {"fedbench": __version__, "python": platform.python_version(), **libraries}
