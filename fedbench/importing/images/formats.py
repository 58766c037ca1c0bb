"""One image file of any format, as its values and their place in space, with a writer of labels in its likeness."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from fedbench.datasets.scans.integrity import check_voxels
from fedbench.datasets.scans.volumes import Grid, itk
from fedbench.importing.images.space import direction_of
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError, require
from fedbench.utils.files import read_json, write_text

LOSSY, TIFF, NIFTI = (".jpg", ".jpeg"), (".tif", ".tiff"), (".nii.gz", ".nii")
PICTURES = (".png", ".bmp", ".gif", *LOSSY, *TIFF)
"""Formats that do not say where in space they lie."""
ENDINGS = (*PICTURES, *NIFTI, ".nrrd", ".mha", ".gipl")
FLAT_THICKNESS = 999
"""In pixels' widths. nnU-Net knows a flat image by it."""
# How a picture's stored rows and columns lie on the screen, by its orientation tag.
_SHOWN = {1: "LPS", 2: "RPS", 3: "RAS", 4: "LAS", 5: "PLS", 6: "PRS", 7: "ARS", 8: "ALS"}
_TAG = ExifTags.Base.Orientation


@dataclass(frozen=True, eq=False)
class Scan:
    values: np.ndarray
    """(channels, z, y, x), with one slice if it is flat."""
    grid: Grid
    write: Callable[[Path, np.ndarray], None]
    """Writes (z, y, x) labels on the file's own grid."""
    palette: np.ndarray | None = None
    """(entries, 3). If there is one, `values` are positions in it."""


def ending_of(path: Path) -> str | None:
    """Return an image file's ending in lower case, or None for any other file."""
    return next((ending for ending in ENDINGS if path.name.lower().endswith(ending)), None)


def stem_of(path: Path) -> str:
    return path.name[: len(path.name) - len(ending_of(path) or "")]


def lossless_ending(path: Path) -> str:
    """Return the ending of a file of labels for this image."""
    return ".png" if (ending := ending_of(path)) in (None, ".gif", *LOSSY) else str(ending)


def spacing_file(path: Path) -> Path | None:
    """Return the `CASE.json` beside a TIFF stack, if there is one."""
    stems = (stem_of(path), re.sub(r"_\d{4}$", "", stem_of(path))) if ending_of(path) in TIFF else ()
    return next((found for stem in stems if (found := path.with_name(f"{stem}.json")).is_file()), None)


def read_scan(path: Path, *, by_nibabel: bool = False) -> Scan:
    ending = ending_of(path)
    read = _tiff if ending in TIFF else _picture if ending in PICTURES else _volume
    try:
        scan = (_nifti if by_nibabel and ending in NIFTI else read)(path)
    except (FedbenchError, MemoryError):
        raise
    except Exception as error:
        # Four libraries read these formats, and each has errors of its own.
        reason = (str(error).strip() or type(error).__name__).splitlines()[-1].rpartition("ERROR: ")[2]
        if "orthonormal" in reason:
            raise FedbenchError(
                f'{path} has axes that are not at right angles. Add "overwrite_image_reader_writer": "NibabelIO" to '
                "each dataset.json."
            ) from error
        raise FedbenchError(f"{path} is damaged, or is no {ending} file: {reason}") from error
    if scan.values.ndim != 4:
        raise FedbenchError(f"{path} has more axes than three of space and one of channels.")
    if not np.isfinite(scan.values).all():
        raise FedbenchError(f"{path} holds NaN or infinite values.")
    return scan


def _picture(path: Path) -> Scan:
    with Image.open(path) as image:
        # A camera's JPEG may hold a preview as a second frame.
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
            raise FedbenchError(f"{path} has several frames. Save a volume as NIfTI.")
        pixels = np.asarray(image.convert("RGB") if image.mode == "CMYK" else image)
        palette = np.reshape(image.getpalette() or [], (-1, 3)) if image.mode == "P" else None
        return _flat(np.moveaxis(np.atleast_3d(pixels), -1, 0), image.getexif().get(_TAG, 1), palette)


def _flat(channels: np.ndarray, tag: int, palette: np.ndarray | None = None) -> Scan:
    def write(path: Path, labels: np.ndarray) -> None:
        exif = Image.Exif()
        exif[_TAG] = tag
        Image.fromarray(labels[0]).save(path, None, **({"exif": exif} if tag != 1 else {}))

    values, direction = channels[:, None], direction_of(_SHOWN.get(tag, _SHOWN[1]))
    return Scan(values, Grid(values.shape[1:], (1.0, 1.0, FLAT_THICKNESS), direction=direction), write, palette)


@dataclass(frozen=True)
class _Spacing:
    spacing: tuple[float, float, float]


def _tiff(path: Path) -> Scan:
    tifffile, beside = require("tifffile", "nnunet"), spacing_file(path)
    with tifffile.TiffFile(path) as file:
        # Pages that were appended one by one are each a series. Smaller ones are previews.
        series = [one for one in file.series if one.shape == file.series[0].shape]
        values, axes = np.stack([one.asarray() for one in series]), "Z" + series[0].axes
        tag = int(file.pages[0].tags.valueof(_TAG, 1))
    axes, values = "".join(name for name, size in zip(axes, values.shape, strict=True) if size > 1), values.squeeze()
    if values.ndim == 2:
        return _flat(values[None], tag)
    colours = next((axes.index(name) for name in "SC" if name in axes), -1 if values.shape[-1] in (3, 4) else None)
    # Writers take three or four slices for colours, so a spacing outweighs what the file says.
    if colours is None or (beside and values.ndim == 3):
        values = values[None]
    elif (values := np.moveaxis(values, colours, 0)).ndim == 3:
        return _flat(values, tag)
    if beside is None:
        raise FedbenchError(f'{path} is a stack with no spacing. Write CASE.json beside it: {{"spacing": [z, y, x]}}.')
    spacing = schema.parse(read_json(beside), _Spacing, beside).spacing
    if not all(0 < step < np.inf for step in spacing):
        raise FedbenchError(f"{beside} needs three spacings above 0.")

    def write(path: Path, labels: np.ndarray) -> None:
        tifffile.imwrite(path, labels, compression="zlib", photometric="minisblack")
        write_text(path.with_suffix(".json"), json.dumps({"spacing": spacing}))

    return Scan(values, Grid(values.shape[1:], spacing[::-1]), write)


def _volume(path: Path) -> Scan:
    reader = itk().ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    check_voxels(path, reader)
    image = reader.Execute()
    values, stored = itk().GetArrayFromImage(image), image.GetDimension()
    values = np.moveaxis(values, -1, 0) if image.GetNumberOfComponentsPerPixel() > 1 else values
    axes = min(stored, 3)
    spacing, origin = image.GetSpacing()[:axes], image.GetOrigin()[:axes]
    direction = np.eye(3)
    direction[:axes, :axes] = np.reshape(image.GetDirection(), (stored, stored))[:axes, :axes]
    shape = (*image.GetSize(), 1)[2::-1]

    def write(path: Path, labels: np.ndarray) -> None:
        written = itk().GetImageFromArray(labels if axes == 3 else labels[0])
        written.SetSpacing(spacing)
        written.SetOrigin(origin)
        written.SetDirection(direction[:axes, :axes].ravel().tolist())
        itk().WriteImage(written, str(path), True)

    place = ((*spacing, FLAT_THICKNESS * max(spacing))[:3], (*origin, 0.0)[:3], tuple(direction.ravel().tolist()))
    return Scan(values.reshape(-1, *shape), Grid(shape, *place), write)


def _nifti(path: Path) -> Scan:
    nibabel = require("nibabel", "nnunet")
    image = nibabel.load(path)
    affine, units, stored = image.affine, image.header.get_xyzt_units(), image.shape[:3]

    def write(path: Path, labels: np.ndarray) -> None:
        written = nibabel.Nifti1Image(labels.T.reshape(stored), affine)
        written.header.set_xyzt_units(*units)
        nibabel.save(written, path)

    # NIfTI counts towards the right and the front, and ITK the other way.
    axes, origin = np.split(np.diag([-1, -1, 1]) @ affine[:3], [3], axis=1)
    direction, spacing = axes / np.linalg.norm(axes, axis=0), tuple(map(float, image.header.get_zooms()[:3]))
    shape = (*stored, 1)[2::-1]
    place = (tuple(part.ravel().tolist()) for part in (origin, direction))
    grid = Grid(shape, (*spacing, FLAT_THICKNESS * max(spacing))[:3], *place)
    return Scan(image.get_fdata().T.reshape(-1, *shape), grid, write)
