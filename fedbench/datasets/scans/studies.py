"""Studies by centre, each with its scans, its mask and its fold."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from fedbench.datasets.base import Card
from fedbench.datasets.scans.volumes import MAX_VOXELS, Grid, read_volume
from fedbench.utils.errors import FedbenchError, unknown_name

if TYPE_CHECKING:
    import pandas as pd

FOLDS = 5
TEST_FOLD = -1
"""The fold of a study that is neither trained on nor validated."""


@dataclass(frozen=True)
class Preprocessing:
    """The grid that studies are brought to, in (z, y, x) order. The default is that of Moradi et al. (2025)."""

    shape: tuple[int, int, int] = (20, 256, 256)
    spacing: tuple[float, float, float] = (3.0, 0.5, 0.5)
    """In mm."""

    def __post_init__(self) -> None:
        if {len(self.shape), len(self.spacing)} != {3} or not all(
            0 < n < math.inf for n in (*self.shape, *self.spacing)
        ):
            raise FedbenchError("Shape and spacing each take three positive numbers, in the order z, y, x.")
        if math.prod(self.shape) > MAX_VOXELS:
            raise FedbenchError(f"The shape {self.shape} has more than {MAX_VOXELS:,} voxels, the limit.")
        # Equal settings must be spelled alike, since the cache is named after them.
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))
        object.__setattr__(self, "spacing", tuple(map(float, self.spacing)))


@dataclass(frozen=True)
class Study:
    """One examination of one patient."""

    case: str
    patient: str
    silo: str
    positive: bool
    fold: int
    """The fold in which it is a validation case."""
    mask: Path
    scans: tuple[Path, ...] = ()
    """A file for each channel. Empty until the images have been downloaded."""

    def read_mask(self) -> tuple[np.ndarray, Grid]:
        """The lesions as 0 and 1, on the mask's own grid. A mask that contradicts the marksheet is refused."""
        grades, grid = read_volume(self.mask)
        # A mask that was stored with a scale factor comes back as floats, and its background only near 0.
        mask = ((grades.round(2) if grades.dtype.kind == "f" else grades) > 0).view(np.uint8)
        if mask.any() != self.positive:
            fault = "positive, but its mask is empty" if self.positive else "negative, but its mask has a lesion"
            raise FedbenchError(f"The marksheet calls {self.case} {fault}: {self.mask}")
        return mask, grid


@dataclass(frozen=True, eq=False, repr=False)
class Studies(Mapping[str, tuple[Study, ...]]):
    """Maps each centre's name to its studies, in the order of their names."""

    card: Card
    studies: tuple[Study, ...]
    origin: str
    """Identifies the files: their checksums and the choice of masks, or the phantoms' recipe."""
    preprocessing: Preprocessing = Preprocessing()
    """What `preprocess` uses unless told otherwise."""

    def __getitem__(self, silo: str) -> tuple[Study, ...]:
        return self.select(silo)

    def __contains__(self, silo: object) -> bool:
        return silo in list(self)

    def __iter__(self) -> Iterator[str]:
        present = {study.silo for study in self.studies}
        return (silo for silo in self.card.silos if silo in present)

    def __len__(self) -> int:
        return len({study.silo for study in self.studies})

    def __repr__(self) -> str:
        return f"{self.card.title}\n{self.summary()}"

    @cached_property
    def by_case(self) -> dict[str, Study]:
        return {study.case: study for study in self.studies}

    def select(self, *silos: str, fold: int | None = None, part: Literal["train", "val"] = "val") -> tuple[Study, ...]:
        """The studies of `silos`, or of all. With `fold`, only that fold's training or validation part."""
        if unknown := [silo for silo in silos if silo not in self]:
            raise unknown_name(f"silo of {self.card.name}", unknown[0], self)
        if part not in ("train", "val"):
            raise unknown_name("part", part, ("train", "val"))
        check_folds([] if fold is None else [fold])
        chosen = (study for study in self.studies if not silos or study.silo in silos)
        wanted = {fold} if part == "val" else set(range(FOLDS)) - {fold}
        return tuple(study for study in chosen if fold is None or study.fold in wanted)

    def only(self, studies: Iterable[Study]) -> Studies:
        """Return this dataset, cut down to `studies`."""
        return replace(self, studies=tuple(sorted(studies, key=lambda study: study.case)))

    def summary(self) -> pd.DataFrame:
        import pandas as pd

        counts = {
            silo: {
                "cases": len(studies),
                "patients": len({study.patient for study in studies}),
                "positive": sum(study.positive for study in studies),
                "with images": sum(bool(study.scans) for study in studies),
            }
            for silo, studies in self.items()
        }
        return pd.DataFrame.from_dict(counts, orient="index").rename_axis("silo")

    def digest(self) -> str:
        rows = [(study.case, study.silo, study.positive, study.fold) for study in self.studies]
        return hashlib.sha256(repr((self.origin, rows)).encode()).hexdigest()


def check_folds(folds: Iterable[int]) -> None:
    if wrong := [fold for fold in folds if fold not in range(FOLDS)]:
        raise FedbenchError(f"There is no fold {wrong[0]}. Folds count from 0 to {FOLDS - 1}.")
