"""MRI studies by centre, read from PI-CAI's file layout."""

from __future__ import annotations

import csv
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from fedbench.datasets.base import Card
from fedbench.datasets.picai.images import MAX_VOXELS, Grid, read_volume
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.files import read_json
from fedbench.utils.progress import log

if TYPE_CHECKING:
    import pandas as pd

CHANNELS = ("t2w", "adc", "hbv")
# In order of preference, for a folder that holds a scan beside its conversion.
SCAN_EXTENSIONS = (".mha", ".nii.gz", ".nii", ".mhd", ".nrrd")
SCAN_NAMES = f"CASE_t2w, CASE_adc and CASE_hbv, ending in {', '.join(SCAN_EXTENSIONS)}"
FOLDS = 5
TEST_FOLD = -1
"""Of a study that no fold trains on or validates."""
MARKSHEET = "clinical_information/marksheet.csv"
EXPERT_MASKS = "csPCa_lesion_delineations/human_expert/resampled"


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
    """The files of `CHANNELS`. Empty until the images have been downloaded."""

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
        """The same dataset, cut down to `studies`."""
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


def find_scans(*folders: Path) -> dict[str, tuple[Path, ...]]:
    """Each case's `<case>_{t2w,adc,hbv}` scans, at any depth. If several folders hold a case, the first one's."""
    found: dict[str, tuple[Path, ...]] = {}
    for folder in reversed(folders):
        whole, incomplete = sort_scans(folder)
        if incomplete:
            raise FedbenchError("\n".join(f"{case}: {fault}" for case, fault in incomplete.items()))
        found |= whole
    return dict(sorted(found.items()))


def sort_scans(folder: Path) -> tuple[dict[str, tuple[Path, ...]], dict[str, str]]:
    """The scans of each case that has all `CHANNELS`, and a message about each case that lacks one."""
    files, incomplete = _scans_by_channel(folder), {}
    whole = {case: tuple(own[name] for name in CHANNELS) for case, own in files.items() if len(own) == len(CHANNELS)}
    for case in sorted(files.keys() - whole.keys()):
        first, absent = min(files[case].values()), next(name for name in CHANNELS if name not in files[case])
        # Masks are often NIfTI files named after the scan that they were drawn on, such as CASE_gland_t2w.
        if first.suffix != ".mha" and any(f"_{other}_" in f"_{case}_" for other in whole):
            log.warning("%s is left out, because there is no %s_%s with it.", first, case, absent)
        else:
            name = f"{case}_{absent}{first.name[len(f'{case}_{absent}') :]}"
            incomplete[case] = f"there is no {name} under {folder}. Add it, or move {first.name} out."
    return whole, incomplete


def _scans_by_channel(folder: Path) -> dict[str, dict[str, Path]]:
    files: dict[str, dict[str, Path]] = {}
    paths = list(visible_files(folder))
    for extension, path in itertools.product(SCAN_EXTENSIONS, paths):
        case, _, channel = path.name[: -len(extension)].rpartition("_")
        if path.name.lower().endswith(extension) and channel.lower() in CHANNELS:
            first = files.setdefault(case, {}).setdefault(channel.lower(), path)
            if first != path and first.name.lower() == path.name.lower():
                raise FedbenchError(f"{case} is there twice: {first} and {path}. Keep one.")
    return files


def visible_files(folder: Path) -> Iterator[Path]:
    """The files at any depth, without hidden ones: unfinished extractions, or the `._` companions of macOS."""
    for path in sorted(folder.glob("[!.]*")):
        yield from visible_files(path) if path.is_dir() else [path]


def read_studies(
    labels: Path, splits: Path, mask_folders: Sequence[str], scans: Mapping[str, tuple[Path, ...]]
) -> tuple[Study, ...]:
    """The marksheet's cases. Each takes its mask from the first of `mask_folders`, under `labels`, that has one."""
    fold_of = {case: fold for fold, split in enumerate(read_json(splits)) for case in split["val"]}
    masks = {path.name: path for folder in reversed(mask_folders) for path in (labels / folder).glob("*.nii.gz")}
    studies = []
    with (labels / MARKSHEET).open(encoding="utf-8", newline="") as marksheet:
        for row in csv.DictReader(marksheet):
            case = f"{row['patient_id']}_{row['study_id']}"
            if (mask := masks.get(f"{case}.nii.gz")) is None:
                raise FedbenchError(f"{case} has no mask under {labels}.")
            positive = row["case_csPCa"] == "YES"
            studies.append(
                Study(case, row["patient_id"], row["center"], positive, fold_of[case], mask, scans.get(case, ()))
            )
    return tuple(sorted(studies, key=lambda study: study.case))
