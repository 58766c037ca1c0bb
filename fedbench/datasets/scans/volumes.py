"""Volumes in physical space, through SimpleITK. Arrays are (z, y, x)."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedbench.datasets.scans.integrity import check_voxels
from fedbench.utils.errors import FedbenchError, require
from fedbench.utils.files import atomic_file

# Headers round their numbers. The directions of two PI-CAI masks on one grid differ by up to 0.001.
TOLERANCE_VOXELS = 0.1
TOLERANCE_RADIANS = 0.002
# PI-CAI's largest scans have about a quarter of this.
MAX_VOXELS = 2**27
AXIAL = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
"""The direction of an axial DICOM series: towards the patient's left, back and head."""


def itk() -> Any:
    return require("SimpleITK", "imaging")


@dataclass(frozen=True)
class Grid:
    """The positions of an array's voxels. Only `shape` is (z, y, x); the rest is ITK's: (x, y, z), in mm."""

    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)
    direction: tuple[float, ...] = AXIAL

    @classmethod
    def of(cls, image: Any) -> "Grid":
        return cls(image.GetSize()[::-1], image.GetSpacing(), image.GetOrigin(), image.GetDirection())

    def check(self, array: np.ndarray) -> None:
        if array.shape != self.shape:
            raise FedbenchError(f"The array has shape {array.shape}, and its grid {self.shape}.")

    def image(self, array: np.ndarray) -> Any:
        """`array` as a SimpleITK image on this grid."""
        self.check(array)
        image = itk().GetImageFromArray(array.astype(np.uint8) if array.dtype == bool else array)
        image.SetSpacing(self.spacing)
        image.SetOrigin(self.origin)
        image.SetDirection(self.direction)
        return image

    def positions(self, indices: np.ndarray) -> np.ndarray:
        """The points in mm of (..., 3) indices in (x, y, z) order."""
        return (indices * self.spacing) @ np.reshape(self.direction, (3, 3)).T + self.origin

    def upright(self, towards: Sequence[float] = AXIAL) -> "Grid":
        """Return this grid with its axes swapped and flipped to run as near as they can to the direction `towards`."""
        order, signs = _axes_towards(self, towards)
        if order == [0, 1, 2] and min(signs) > 0:
            return self
        size, corner = np.array(self.shape[::-1]), np.zeros(3)
        corner[order] = (signs < 0) * (size[order] - 1)
        direction = np.reshape(self.direction, (3, 3))[:, order] * signs
        fields = size[order][::-1], np.take(self.spacing, order), self.positions(corner), direction.ravel()
        return Grid(*(tuple(values.tolist()) for values in fields))

    def differences(self, other: "Grid") -> list[str]:
        """Return the names of what differs between the grids, among shape, spacing, origin and direction."""
        size, limit = np.array(self.shape[::-1]), TOLERANCE_VOXELS * min(self.spacing)
        differs = {
            "shape": self.shape != other.shape,
            "spacing": (np.abs(np.subtract(self.spacing, other.spacing)) * size).max() > limit,
            "origin": np.abs(np.subtract(self.origin, other.origin)).max() > limit,
            "direction": np.abs(np.subtract(self.direction, other.direction)).max() > TOLERANCE_RADIANS,
        }
        return [name for name, found in differs.items() if found]


def _axes_towards(grid: Grid, direction: Sequence[float]) -> tuple[list[int], np.ndarray]:
    """Return the grid's nearest axis to each column of `direction`, and 1 or -1 for the way in which it runs."""
    cosines = np.reshape(direction, (3, 3)).T @ np.reshape(grid.direction, (3, 3))
    order = list(max(itertools.permutations(range(3)), key=lambda order: abs(cosines[range(3), order]).sum()))
    return order, np.where(cosines[range(3), order] < 0, -1, 1)


def reorder(array: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """`array` with its last three axes swapped and flipped to run as those of `target` do. Nothing is interpolated."""
    order, signs = _axes_towards(source, target.direction)
    swapped = np.moveaxis(array, [-1 - axis for axis in order], (-1, -2, -3))
    return np.ascontiguousarray(np.flip(swapped, tuple(-1 - np.flatnonzero(signs < 0))))


def resample(array: np.ndarray, source: Grid, target: Grid, *, nearest: bool = False) -> np.ndarray:
    """`array` moved to `target` by physical position, with 0 wherever `source` does not reach.

    Linear interpolation gives float32. `nearest` keeps the values and their type, as masks and detection maps need.
    """
    sitk = itk()
    source.check(array)
    # A point on the border of two voxels goes to the higher index, so the way in which an axis runs would matter.
    start, end = source.upright(), target.upright()
    image = start.image(reorder(array if nearest else array.astype(np.float32, copy=False), source, start))
    method = sitk.sitkNearestNeighbor if nearest else sitk.sitkLinear
    moved = sitk.Resample(image, end.shape[::-1], sitk.Transform(), method, end.origin, end.spacing, end.direction)
    return reorder(sitk.GetArrayFromImage(moved), end, target)


def read_volume(path: Path) -> tuple[np.ndarray, Grid]:
    """The voxels of a `.mha`, `.mhd`, `.nii`, `.nii.gz` or `.nrrd` file, and their grid."""
    reader = itk().ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        if reader.GetDimension() != 3 or reader.GetNumberOfComponents() != 1:
            raise FedbenchError(f"{path} is not a 3-D volume with one value in each voxel.")
        if math.prod(reader.GetSize()) > MAX_VOXELS:
            raise FedbenchError(f"{path} has more than {MAX_VOXELS:,} voxels, the limit.")
        check_voxels(path, reader)
        image = reader.Execute()
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[-1].rpartition("ERROR: ")[2]
        raise FedbenchError(f"{path} is damaged, or is not an image. SimpleITK says: {reason}") from error
    return itk().GetArrayFromImage(image), Grid.of(image)


def write_volume(path: Path, array: np.ndarray, grid: Grid, *, synthetic: bool = False) -> None:
    image = grid.image(array)
    if synthetic:
        image.SetMetaData("ITK_FileNotes" if ".nii" in path.suffixes else "Comment", "synthetic")
    with atomic_file(path) as scratch:
        itk().WriteImage(image, str(scratch), useCompression=True, compressionLevel=1)
