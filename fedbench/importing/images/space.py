"""The way in which an image's axes point, and whether two files lie alike.

An orientation has a letter for each of the axes x, y and z: the side of the patient towards which its index grows.
"""

import numpy as np

from fedbench.datasets.scans.volumes import Grid
from fedbench.utils.errors import FedbenchError

FOR_VOLUMES, AS_SHOWN = "RAS", "LPS"
"""The orientation of nnU-Net's reorienting readers, and that of a picture's rows and columns."""
_FORWARD, _BACKWARD = "LPS", "RAI"
# Headers round their numbers, and the tools that write masks round them again.
_SPACING_SHARE, _ORIGIN_VOXELS, _ORIGIN_MM, _DIRECTION = 1e-3, 0.1, 0.01, 0.01


def _line(letter: str) -> int:
    return (_FORWARD + _BACKWARD).index(letter) % 3


def check_orientation(orientation: str) -> None:
    if not set(orientation) <= set(_FORWARD + _BACKWARD) or sorted(map(_line, orientation)) != [0, 1, 2]:
        raise FedbenchError(f'An orientation has one of R and L, A and P, S and I, as "RAS" has. Not {orientation!r}.')


def orientation_of(grid: Grid) -> str:
    """Return the orientation that is nearest to the grid's, which may be oblique."""
    cosines = np.reshape(grid.direction, (3, 3)).T @ np.reshape(grid.upright().direction, (3, 3))
    lines = np.abs(cosines).argmax(1)
    return "".join((_FORWARD if axis[line] > 0 else _BACKWARD)[line] for axis, line in zip(cosines, lines, strict=True))


def direction_of(orientation: str) -> tuple[float, ...]:
    axes = [np.eye(3)[_line(letter)] * (1 if letter in _FORWARD else -1) for letter in orientation]
    return tuple(np.transpose(axes).ravel().tolist())


def differences(one: Grid, other: Grid) -> list[str]:
    """Return those of size, spacing, origin and direction in which two files of a case differ."""
    slack = max(_ORIGIN_MM, _ORIGIN_VOXELS * min(one.spacing))
    same = {
        "size": one.shape == other.shape,
        "spacing": np.allclose(one.spacing, other.spacing, rtol=_SPACING_SHARE, atol=0),
        "origin": np.allclose(one.origin, other.origin, atol=slack),
        "direction": np.allclose(one.direction, other.direction, atol=_DIRECTION),
    }
    return [name for name, found in same.items() if not found]


def turned(grid: Grid, orientation: str | None) -> Grid:
    """Return the same voxels, counted in `orientation` if there is one. A single slice's short axis becomes z."""
    if orientation is None:
        return grid
    sizes = dict(zip(orientation, grid.upright(direction_of(orientation)).shape[::-1], strict=True))
    return grid.upright(direction_of("".join(sorted(orientation, key=lambda letter: sizes[letter] == 1))))
