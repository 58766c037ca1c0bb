"""Bringing studies to one grid, with a cache, and bringing predictions back."""

import hashlib
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedbench.datasets.fetch import cache_folder, check_free_space
from fedbench.datasets.scans.named_files import CHANNELS
from fedbench.datasets.scans.studies import Preprocessing, Studies, Study
from fedbench.datasets.scans.volumes import Grid, itk, read_volume, reorder, resample
from fedbench.utils.errors import DataUnavailable, FedbenchError, check_jobs
from fedbench.utils.files import atomic_file
from fedbench.utils.progress import log, progress_bar

# Raise it whenever the same files and settings would give another result.
FORMAT = 1
LEAST_KEPT = 0.8

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Volume:
    """A study, ready for a network."""

    image: np.ndarray
    """(3, z, y, x) float32: T2W, ADC and HBV, each with mean 0 and standard deviation 1."""
    mask: np.ndarray
    """(z, y, x) uint8, 1 in lesions. All 0 for a study that came with no mask."""
    grid: Grid
    original_grid: Grid
    """The T2W scan's."""

    def restore(self, prediction: np.ndarray, onto: Grid | None = None, *, nearest: bool = False) -> np.ndarray:
        """A (z, y, x) prediction on the T2W's grid, or `onto` another, with 0 outside the crop.

        Restore a probability map and extract candidates afterwards, or set `nearest` for a detection map.
        """
        return resample(prediction, self.grid, onto or self.original_grid, nearest=nearest)

    def detect(self, probabilities: np.ndarray, extraction: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The detection map of a (z, y, x) probability map, on the T2W's grid.

        Of equally strong candidates, extraction takes the first in the array. So it is done upright.
        """
        upright = self.original_grid.upright()
        return reorder(extraction(self.restore(probabilities, upright)), upright, self.original_grid)


def target_grid(scan: Grid, settings: Preprocessing) -> Grid:
    """The grid of `settings` around the middle of `scan`, with its tilt, and upright whatever its axis order.

    The crop or pad is a whole number of voxels, so an axis that already has the right spacing is not interpolated.
    """
    scan = scan.upright()
    spacing, old_size = settings.spacing[::-1], np.array(scan.shape[::-1])
    step = np.divide(spacing, scan.spacing)
    # 19 slices of 4.5 mm make 28.5 of 3 mm. A header's last digits, which NIfTI drops, must not decide such a tie.
    resampled_size = np.rint(np.round(old_size / step, 3))
    cut = np.trunc((resampled_size - settings.shape[::-1]) / 2)
    first = (old_size - 1) / 2 + (cut - (resampled_size - 1) / 2) * step
    return Grid(settings.shape, spacing, tuple(scan.positions(first).tolist()), scan.direction)


def preprocess_study(
    scans: Sequence[Path], settings: Preprocessing, mask: tuple[np.ndarray, Grid] | None = None
) -> Volume:
    """Align the T2W, ADC and HBV by position, resample, crop or pad, and z-score. Nothing is cached."""
    return crop(scans, [read_volume(scan) for scan in scans], settings, mask)


def crop(
    scans: Sequence[object],
    volumes: Sequence[tuple[np.ndarray, Grid]],
    settings: Preprocessing,
    mask: tuple[np.ndarray, Grid] | None = None,
) -> Volume:
    """The preprocessed study, from the `volumes` that were read from `scans`."""
    original_grid = volumes[0][1]
    grid = target_grid(original_grid, settings)
    image = np.stack([resample(array, source, grid) for array, source in volumes])
    for channel, path in zip(image, scans, strict=True):
        if not np.isfinite(channel).all():
            raise FedbenchError(f"{path} holds NaN or infinite values.")
        if np.ptp(channel) == 0:
            raise FedbenchError(f"{path} is blank around the middle of the T2W scan. Check its origin.")
        channel -= channel.mean(dtype=np.float64)
        channel /= channel.std(dtype=np.float64)
    lesions = np.zeros(grid.shape, np.uint8) if mask is None else resample(*mask, grid, nearest=True)
    return Volume(image, lesions, grid, original_grid)


@dataclass(frozen=True, eq=False, repr=False)
class Prepared(Mapping[str, Volume]):
    """Maps case names to volumes, which are read from the cache at each use. It can be sent to other processes."""

    studies: Studies
    settings: Preprocessing
    folder: Path

    def __getitem__(self, case: str) -> Volume:
        study = self.studies.by_case[case]
        try:
            return _load(self.path_of(study))
        except (FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            return self.store(study)

    def __contains__(self, case: object) -> bool:
        return case in self.studies.by_case

    def __iter__(self) -> Iterator[str]:
        return iter(self.studies.by_case)

    def __len__(self) -> int:
        return len(self.studies.by_case)

    @property
    def spacing(self) -> tuple[float, ...]:
        return self.settings.spacing

    def path_of(self, study: Study) -> Path:
        """Named after the source files, so that an edited scan or another mask never meets an old result."""
        files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in study.scans]
        key = hashlib.sha256(repr(files).encode() + study.mask.read_bytes())
        return self.folder / f"{study.case}-{key.hexdigest()[:12]}.npz"

    def store(self, study: Study) -> Volume:
        volume = preprocess_study(study.scans, self.settings, mask := study.read_mask())
        if study.positive and not volume.mask.any():
            raise FedbenchError(
                f"{study.case} is positive, but no lesion is left on the preprocessed grid. "
                "Check the mask's origin, or choose a larger shape or a finer spacing."
            )
        if study.positive and (kept := least_share_inside(*mask, volume.grid)) < LEAST_KEPT:
            log.warning(
                "The crop keeps only %.0f%% of a lesion of %s. A larger shape keeps more.", 100 * kept, study.case
            )
        grids = json.dumps([astuple(volume.grid), astuple(volume.original_grid)])
        with atomic_file(self.path_of(study)) as scratch:
            np.savez(scratch, image=volume.image, mask=volume.mask, grids=grids)
        return volume

    def torch_dataset(self, studies: Sequence[Study], transform: Callable[[dict], Any] | None = None) -> Any:
        """A torch dataset of `{"image", "label", "case"}` dictionaries. `transform` may be any MONAI transform."""
        from fedbench.datasets.scans.torch_data import VolumeDataset

        return VolumeDataset(self, tuple(study.case for study in studies), transform)


def least_share_inside(mask: np.ndarray, source: Grid, target: Grid) -> float:
    """The least share of any one lesion's voxels that lies inside `target`."""
    from scipy import ndimage

    box = ndimage.find_objects(mask)[0]
    lesions = ndimage.label(mask[box], np.ones((3, 3, 3)))[0]
    indices = (np.argwhere(lesions) + [axis.start for axis in box])[:, ::-1]
    steps = (source.positions(indices) - target.origin) @ np.reshape(target.direction, (3, 3)) / target.spacing
    inside = ((steps > -0.5) & (steps < np.subtract(target.shape[::-1], 0.5))).all(1)
    own = lesions[lesions > 0]
    return float((np.bincount(own, inside)[1:] / np.bincount(own)[1:]).min())


def _load(path: Path) -> Volume:
    with path.open("rb") as file, np.load(file) as stored:
        grid, original_grid = (Grid(*map(tuple, fields)) for fields in json.loads(stored["grids"].item()))
        if grid != grid.upright():
            raise ValueError("The crop follows the axis order of its file.")
        return Volume(stored["image"], stored["mask"], grid, original_grid)


def preprocess(
    studies: Studies, settings: Preprocessing | None = None, *, jobs: int = 1, skip_faulty: bool = False
) -> Prepared:
    """Check and preprocess every study that the cache lacks. An interrupted call goes on where it stopped.

    Faulty studies are named together in one error, or with `skip_faulty` in a warning, and then left out.
    """
    itk()
    settings = settings or studies.preprocessing
    if absent := [study for study in studies.studies if not study.scans]:
        raise DataUnavailable(
            f"{len(absent):,} of {len(studies.studies):,} studies have no images here, {absent[0].case} among them. "
            f"Get them with `fedbench download {studies.card.name}`, or choose the folds that you have."
        )
    name = "-".join([f"v{FORMAT}", *("x".join(map(str, values)) for values in astuple(settings))])
    prepared = Prepared(studies, settings, cache_folder() / studies.card.name / "preprocessed" / name)
    pending = [study for study in studies.studies if not prepared.path_of(study).exists()]
    if pending:
        check_free_space(prepared.folder, len(pending) * math.prod(settings.shape) * (4 * len(CHANNELS) + 1))

    def fault_of(study: Study) -> str:
        try:
            prepared.store(study)
        except FedbenchError as error:
            return str(error)
        return ""

    outcomes = zip(pending, for_each(fault_of, pending, "preprocessing", jobs), strict=True)
    faults = {study.case: fault for study, fault in outcomes if fault}
    if not faults:
        return prepared
    report = "\n  ".join([f"{len(faults):,} of {len(studies.studies):,} studies cannot be used:", *faults.values()])
    if not skip_faulty:
        raise FedbenchError(f"{report}\nMend them, or leave them out with --skip-faulty (in Python, skip_faulty=True).")
    log.warning("%s\nThey are left out.", report)
    return replace(prepared, studies=studies.only(study for study in studies.studies if study.case not in faults))


def for_each(work: Callable[[Any], Result], items: Sequence[Any], description: str, jobs: int) -> list[Result]:
    """`work` on each case, in threads: SimpleITK, NumPy and zlib all release the interpreter's lock."""
    import joblib

    check_jobs(jobs)
    # `map` cancels the waiting cases when one fails, or on Ctrl-C.
    with ThreadPoolExecutor(joblib.cpu_count() if jobs == -1 else jobs) as pool:
        return list(progress_bar(description, len(items), "case", iterable=pool.map(work, items)))
