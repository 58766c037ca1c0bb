"""Connected regions of a sparse volume.

Lesions fill about a thousandth of a scan. So a volume is read once, into the sorted flat indices of the voxels that
matter, and everything after that works on those alone.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedbench.utils.errors import FedbenchError
from fedbench.utils.jit import kernel


@dataclass(frozen=True, eq=False)
class Regions:
    """The 26-connected regions of some voxels, numbered from 0 in the scan order of their first voxel."""

    voxels: np.ndarray
    """Flat indices, ascending."""
    numbers: np.ndarray
    """The region of each voxel."""
    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.sizes)

    def voxels_of(self, region: int) -> np.ndarray:
        return self.voxels[self.numbers == region]

    def peaks(self, values: np.ndarray) -> np.ndarray:
        """Each region's largest value, given one positive value for each voxel."""
        peaks = np.zeros(len(self), values.dtype)
        np.maximum.at(peaks, self.numbers, values)
        return peaks


def connect(voxels: np.ndarray, shape: tuple[int, ...]) -> Regions:
    return Regions(voxels, *_number_regions(voxels, shape[1], shape[2]))


def as_volume(array: ArrayLike, what: str) -> np.ndarray:
    volume = np.asarray(array)
    if volume.ndim != 3 or volume.size == 0:
        raise FedbenchError(f"The {what} has shape {volume.shape}, but must be a 3-D volume (z, y, x).")
    if volume.dtype.kind not in "buif":
        raise FedbenchError(f"The {what} holds {volume.dtype} values, but must hold real numbers.")
    return np.ascontiguousarray(volume)


def nonzero(volume: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices and the values of the voxels that are not zero, NaN among them."""
    # NumPy searches a boolean array many times faster than one of numbers.
    voxels = np.flatnonzero(volume != 0)
    return voxels, volume.ravel()[voxels]


@kernel
def _root(parents: np.ndarray, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@kernel
def _run_bounds(voxels: np.ndarray, columns: int) -> np.ndarray:
    """The positions in `voxels` at which an unbroken run along x starts, and then the end of the last."""
    bounds = np.empty(len(voxels) + 1, np.int64)
    count = row_end = 0
    for position in range(len(voxels)):
        if voxels[position] >= row_end or voxels[position] != voxels[position - 1] + 1:
            bounds[count] = position
            count += 1
            row_end = (voxels[position] // columns + 1) * columns
    bounds[count] = len(voxels)
    return bounds[: count + 1]


@kernel
def _number_regions(voxels: np.ndarray, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Union-find over runs. Each run is joined to those that it touches in the four neighbouring earlier rows."""
    bounds = _run_bounds(voxels, columns)
    firsts, lasts = voxels[bounds[:-1]], voxels[bounds[1:] - 1]
    parents = np.arange(len(firsts))
    for step_z, step_y in ((0, -1), (-1, -1), (-1, 0), (-1, 1)):
        cursor = 0
        for run in range(len(firsts)):
            row, x = divmod(firsts[run], columns)
            if row // rows + step_z < 0 or not 0 <= row % rows + step_y < rows:
                continue
            row_start = (row + step_z * rows + step_y) * columns
            low = row_start + max(x - 1, 0)
            high = row_start + min(x + lasts[run] - firsts[run] + 1, columns - 1)
            while lasts[cursor] < low:
                cursor += 1
            other = cursor
            while firsts[other] <= high:
                one, two = _root(parents, run), _root(parents, other)
                # The earliest run stays the root, which gives the numbering in scan order.
                parents[max(one, two)] = min(one, two)
                other += 1

    numbers = np.empty(len(voxels), np.int32)
    sizes = np.zeros(len(firsts), np.int64)
    count = 0
    for run in range(len(firsts)):
        root = _root(parents, run)
        number = count if root == run else numbers[bounds[root]]
        count += root == run
        numbers[bounds[run] : bounds[run + 1]] = number
        sizes[number] += bounds[run + 1] - bounds[run]
    return numbers, sizes[:count]
