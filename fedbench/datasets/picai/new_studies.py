"""Studies without masks, as a user has them: volumes named as PI-CAI's are, or a scanner's DICOM files."""

from collections.abc import Mapping
from pathlib import Path

from fedbench.datasets.picai import dicom
from fedbench.datasets.picai.images import read_volume, write_volume
from fedbench.datasets.picai.preprocessing import preprocess_study
from fedbench.datasets.picai.studies import CHANNELS, SCAN_NAMES, Preprocessing, find_scans
from fedbench.errors import FedbenchError
from fedbench.progress import log

Scans = tuple[Path | dicom.Series, ...]


def find(folder: Path, series: Mapping[str, str] | None = None) -> dict[str, Scans]:
    """DICOM files are read only if there are no volumes, which may be their conversions."""
    found: dict[str, Scans] = {} if series else dict(find_scans(folder))
    if not found and folder.is_dir():
        found = dict(dicom.find_studies(folder, series))
        for case, own in found.items():
            log.info("%s: %s.", case, ", ".join(f"{name} is {one}" for name, one in zip(CHANNELS, own, strict=True)))
    if not found:
        raise FedbenchError(f"{folder} holds no DICOM images, and no scans named {SCAN_NAMES}.")
    return found


def write(case: str, scans: Scans, settings: Preprocessing, folder: Path) -> None:
    """Each scan as `.mha`, and the preprocessed study under `imagesTs`, as nnU-Net's own tools take it."""
    volume = preprocess_study(scans, settings)
    for number, (channel, scan) in enumerate(zip(CHANNELS, scans, strict=True)):
        write_volume(folder / f"{case}_{channel}.mha", *(read_volume(scan) if isinstance(scan, Path) else scan.read()))
        write_volume(folder / "imagesTs" / f"{case}_{number:04}.nii.gz", volume.image[number], volume.grid)
