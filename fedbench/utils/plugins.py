"""Names that come from outside the package: other packages' entry points, and the user's own definitions."""

import os
import sys
from functools import cache, lru_cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log

STUDIES = {
    "stroke": "Death or dependence after a stroke, in 24 countries",
    "stroke-outcome": "The same patients, with four outcomes",
    "stroke-hospitals": "The same trial, in its 49 largest hospitals",
    "malaria": "Death from severe malaria, in 15 countries with their own columns",
    "warfarin": "The dose of warfarin, at 22 sites with their own columns",
    "brain-injury": "Death after a brain injury, in 15 studies",
    "gusto": "Death after a heart attack, in 16 regions that are alike",
    "tcga-brca": "Breast cancer survival in 6 regions, with FLamby's columns and split",
    "tcga-pancancer": "Survival with many kinds of cancer, at 19 institutions",
    "metabric": "Breast cancer survival, in 5 cohorts with their own columns",
    "immunotherapy": "Response to immunotherapy, in 7 cohorts with their own columns",
    "lymph-nodes": "Spread to five levels of the neck, in 6 hospitals with their own columns",
    "microbiome": "Colorectal cancer from 484 species, in 5 studies",
    "brain-age": "Age from the thickness of the cortex, at 16 sites",
}
"""The published multi-centre tables. Each is a dataset and a benchmark."""


def registered(group: str) -> dict[str, EntryPoint]:
    """The entry points of `fedbench.<group>`. None of them is imported."""
    places = (Path(place).absolute() for place in sys.path)
    return dict(_scan(group, tuple((place, place.stat().st_mtime_ns) for place in places if os.access(place, os.F_OK))))


@lru_cache(maxsize=8)
def _scan(group: str, places: tuple[tuple[Path, int], ...]) -> dict[str, EntryPoint]:
    """Return a group's entry points. `places` keys the cache: installing a package changes its folder's time there."""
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


def overrides(name: str) -> bool:
    """Whether the user's own definition, or another package's dataset, takes the place of this built-in name."""
    if path := own_definitions().get(name):
        announce(name, f"your own, defined in {path}")
    elif point := registered("datasets").get(name):
        announce(name, point.value)
    else:
        return False
    return True


@cache
def announce(name: str, replacement: str) -> None:
    """Say, once, that a built-in name now means something else."""
    log.warning("%s is %s, and not the one that comes with fedbench.", name, replacement)


def own_definitions() -> dict[str, Path]:
    """The files that `fedbench new-benchmark` wrote, by name."""
    return {path.stem: path for path in sorted(definitions_folder().glob("[!.]*.toml"))}
