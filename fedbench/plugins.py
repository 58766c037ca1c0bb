"""Names that come from outside the package: other packages' entry points, and the user's own definitions."""

import os
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from fedbench.errors import FedbenchError

STUDIES = (
    *("stroke", "stroke-outcome", "stroke-hospitals", "malaria", "warfarin", "brain-injury", "gusto", "tcga-brca"),
    *("tcga-pancancer", "metabric", "immunotherapy", "lymph-nodes", "microbiome", "brain-age"),
)
"""The published multi-centre tables. Each is a dataset and a benchmark."""
_ADDED_LATER = ("blood-cells", "picai-phantom-hard", "suite", *STUDIES)


def registered(group: str) -> dict[str, EntryPoint]:
    """The entry points of `fedbench.<group>`. None of them is imported."""
    return {point.name: point for point in entry_points(group=f"fedbench.{group}")}


def provider(point: EntryPoint) -> str:
    return f"From the package {point.dist.name if point.dist else point.module}"


def packages_of(group: str, name: str) -> set[str]:
    """The top-level modules that were installed together with an entry point, if there is one of this name."""
    point = registered(group).get(name)
    files = point and point.dist and point.dist.files
    return {file.parts[0].partition(".")[0] for file in files or ()}


def load_plugin(point: EntryPoint) -> Any:
    try:
        return point.load()
    except Exception as error:
        raise FedbenchError(f"{point.name} could not be loaded from {point.value}: {error!r}.") from error


def definitions_folder() -> Path:
    return Path(os.environ.get("FEDBENCH_BENCHMARKS") or "benchmarks").expanduser()


def keeps_its_name(dataset: str) -> bool:
    """Whether a user's dataset has a name that fedbench took only after release 0.1.0."""
    return dataset in _ADDED_LATER and (dataset in own_definitions() or dataset in registered("datasets"))


def own_definitions() -> dict[str, Path]:
    """The files that `fedbench new-benchmark` wrote, by name."""
    return {path.stem: path for path in sorted(definitions_folder().glob("[!.]*.toml"))}
