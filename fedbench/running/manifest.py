"""`manifest.json`: what was run, on what, and the hashes that tie a folder together."""

import dataclasses
import importlib.metadata
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from fedbench.core import Budget
from fedbench.engine.evaluation import SHORTFALL, SITE_DIFFERENCES
from fedbench.engine.trials import Cost
from fedbench.models.choice import BUILT_IN
from fedbench.utils import keys, schema
from fedbench.utils.files import write_json
from fedbench.utils.limits import MAX_SITES
from fedbench.version import __version__

FORMAT_VERSION = 1
REFERENCES = "references"
"""The name of a run that holds only the reference arms."""


@dataclass(frozen=True)
class StatedModel:
    kind: str
    name: str
    encoder: str | None = None
    """In the place of the benchmark's own."""

    @property
    def is_built_in(self) -> bool:
        """Whether its kind says all about it."""
        return self.kind == self.name and self.kind in BUILT_IN and self.encoder is None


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
    settings: dict[str, Any]
    """The settings that the user fixed. The others are tuned, or the method's defaults."""
    epsilon: float | int | None
    delta: float | int | None
    budget: dict[str, Any]
    seed: int
    repeats: int
    runtime: str
    free_riders: int = MAX_SITES
    """The most silos that were left out in turn."""
    model: StatedModel | None = None
    """None is the benchmark's own."""
    encoder: str | None = None
    """The pretrained encoder's `NAME@REVISION`, declared since no check can find test patients in its pretraining."""
    device: str | None = None
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    """Where the user had the files of the `model` and the `benchmark`, as they gave it."""
    protocol: dict[str, Any] | None = None
    """The protocol of a user's own federation of datasets."""
    patients: dict[str, Annotated[int, msgspec.Meta(ge=0)]]
    hashes: dict[str, str | None]
    """sha256 of `data`, `splits`, `scores` (the Parquet file), and the files of `method`, `model` and `benchmark`."""
    rounds: int
    bytes: int
    trainings: int
    tuning_bytes: int
    details: dict[str, Any]
    packages: dict[str, str]

    @property
    def label(self) -> str:
        """The method's name with the settings that were fixed, such as `fedavg-epsilon-3`."""
        values = (f"{value:g}" if isinstance(value, float) else value for value in self.settings.values())
        words = " ".join([self.method, *(f"{key} {value}" for key, value in zip(self.settings, values, strict=True))])
        return "-".join(re.findall(r"[a-z0-9]+(?:\.[0-9]+)?", words.lower()))

    @property
    def is_open(self) -> bool:
        """Whether its columns or its model are not the benchmark's own."""
        return self.own_features or self.model is not None

    @property
    def references_entry(self) -> str | None:
        """The name of the entry in which a board keeps this run's references.

        None if they need the user's files, and so stay with the run.
        """
        if self.own_features or (self.model and not self.model.is_built_in):
            return None
        # No method's entry can have an underscore in its name.
        return f"{REFERENCES}_{self.model.kind}" if self.model else REFERENCES

    @property
    def cost(self) -> Cost:
        return Cost(self.rounds, self.bytes, self.trainings, self.tuning_bytes)

    @property
    def lost_silos(self) -> list[str]:
        """The silos that a quorum let the run go on without. Such a run is not the benchmark's protocol."""
        return list(self.details.get(SHORTFALL) or ())

    def write(self, path: Path) -> None:
        write_json(path, dataclasses.asdict(self))

    @classmethod
    def read(cls, path: Path) -> Self:
        manifest = schema.read(path, cls, "a run's manifest", FORMAT_VERSION)
        schema.parse(manifest.details.get(SHORTFALL, {}), dict[str, int], f"{SHORTFALL} in {path}")
        schema.parse(manifest.details.get(SITE_DIFFERENCES, {}), dict[str, float], f"{SITE_DIFFERENCES} in {path}")
        return manifest


def budget_differences(stored: Mapping[str, Any], budget: Budget) -> dict[str, tuple[Any, Any]]:
    """Each field in which they differ, with the stored value and the budget's. An absent field has its default."""
    found = keys.defaults(budget) | dict(stored)
    return {key: (found.get(key), value) for key, value in vars(budget).items() if found.get(key) != value}


def package_versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in ("numpy", "pandas", "torch", "numba")}
    return {"fedbench": __version__, "python": platform.python_version(), **libraries}
