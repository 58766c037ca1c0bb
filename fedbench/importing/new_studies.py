"""Studies without masks, as a user has them: volumes named as PI-CAI's are, or a scanner's DICOM files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedbench.datasets.scans.named_files import CHANNELS, SCAN_NAMES, sort_scans
from fedbench.datasets.scans.preprocessing import Volume, crop, target_grid
from fedbench.datasets.scans.studies import Preprocessing
from fedbench.datasets.scans.volumes import Grid, read_volume, reorder, resample, write_volume
from fedbench.importing import dicom
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log

Scans = tuple[Path | dicom.DicomSeries, ...]
Scan = tuple[np.ndarray, Grid]

GLAND = Preprocessing((60, 8, 8), (1.0, 5.0, 5.0))
"""The middle of the T2W scan, where the prostate is: 60 mm high, as the default crop is, and 40 mm wide."""
LEAST_COVERED = 0.75
THICKEST_SLICE_MM = 8


@dataclass(frozen=True)
class NewStudies:
    """The studies under a folder. A doubt about one does not stop the others."""

    scans: Mapping[str, Scans]
    doubts: dict[str, list[str]]
    """By case. A study that fails in `prepare` or `write` is added."""

    def prepare(self, case: str, settings: Preprocessing) -> tuple[Volume, list[Scan]] | None:
        """The preprocessed study and the scans that it was made from, or None if it is in doubt."""
        try:
            volumes = [read_volume(scan) if isinstance(scan, Path) else scan.read() for scan in self.scans[case]]
            if not (faults := _faults(self.scans[case], volumes)):
                return crop(self.scans[case], volumes, settings), volumes
        except FedbenchError as error:
            faults = [str(error)]
        self.doubts[case] = faults
        return None

    def write(self, case: str, settings: Preprocessing, folder: Path) -> None:
        """Write each scan as `.mha`, and the preprocessed study under `imagesTs`, as nnU-Net's own tools take it."""
        if prepared := self.prepare(case, settings):
            volume, scans = prepared
            for number, (channel, scan) in enumerate(zip(CHANNELS, scans, strict=True)):
                write_volume(folder / f"{case}_{channel}.mha", *scan)
                write_volume(folder / "imagesTs" / f"{case}_{number:04}.nii.gz", volume.image[number], volume.grid)

    @property
    def done(self) -> list[str]:
        return [case for case in self.scans if case not in self.doubts]

    def check_some_done(self) -> None:
        if not self.done:
            raise FedbenchError(self._listing())

    def check_all_done(self, out: Path, *, skip_faulty: bool = False) -> None:
        """Name the studies that the finished folder `out` lacks: in an error, or with `skip_faulty` in a warning."""
        if not self.doubts:
            return
        count = f"{len(self.done):,} of {len(self.done) + len(self.doubts):,} studies"
        report = f"{out} has {count}. The others cannot be used as they are:\n{self._listing()}"
        if not skip_faulty:
            raise FedbenchError(f"{report}\nThen run again with --overwrite.")
        log.warning("%s", report)

    def _listing(self) -> str:
        return "\n".join(f"{case}: {doubt}" for case, own in sorted(self.doubts.items()) for doubt in own)


def find(folder: Path, series: Mapping[str, str] | None = None) -> NewStudies:
    """The studies under `folder`. Volumes are preferred to the DICOM files of their name or their folder."""
    volumes, incomplete = sort_scans(folder)
    exams = dicom.find_exams(folder)
    if not series:
        exams = {
            case: exam
            for case, exam in exams.items()
            if case not in volumes and not any(scans[0].parent == exam.folder for scans in volumes.values())
        }
    found, doubts = dicom.choose(exams, series or {})
    for case, own in found.items():
        log.info("%s: %s.", case, ", ".join(f"{name} is {one}" for name, one in zip(CHANNELS, own, strict=True)))
    doubts = {case: [fault] for case, fault in incomplete.items() if case not in found} | doubts
    both: dict[str, Scans] = {**volumes, **found}
    scans = {case: both[case] for case in sorted(both.keys() - doubts.keys())}
    if not scans and not doubts:
        raise FedbenchError(f"{folder} holds no DICOM images, and no scans named {SCAN_NAMES}.")
    return NewStudies(scans, doubts)


def _faults(scans: Scans, volumes: Sequence[Scan]) -> list[str]:
    """A message for each scan that does not show the gland. Its missing part would be taken for black tissue."""
    grids = [grid.upright() for _, grid in volumes]
    if max(grids[0].spacing[:2]) > 2 * grids[0].spacing[2]:
        return [f"{scans[0]} is sagittal or coronal, by its header. Give the axial T2."]
    gland = target_grid(grids[0], GLAND)
    shown = []
    for (array, stored), grid in zip(volumes, grids, strict=True):
        filled = reorder(array, stored, grid).any(axis=(1, 2), keepdims=True)
        shown.append(resample(np.broadcast_to(filled, grid.shape), grid, gland, nearest=True) > 0)
    faults = []
    for scan, grid, own, other in zip(scans, grids, shown, [shown[1], shown[0], shown[0]], strict=True):
        if grid.spacing[2] > THICKEST_SLICE_MM:
            faults.append(f"{scan} has slices {grid.spacing[2]:.0f} mm apart, so some are missing. Export it again.")
        elif (own & other).sum() < LEAST_COVERED * other.sum():
            faults.append(
                f"{scan} covers only {(own & other).sum() / other.sum():.0%} of what the study shows around the gland. "
                "Export it again with all its slices, or check its origin."
            )
    return faults
