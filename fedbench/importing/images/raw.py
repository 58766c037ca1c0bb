"""A dataset's description, as nnU-Net's `dataset.json` gives it, and the reading of its cases."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedbench.datasets.scans.studies import Study
from fedbench.datasets.scans.volumes import Grid, reorder
from fedbench.importing.images import formats, masks, space
from fedbench.importing.images.doubts import Geometry
from fedbench.importing.images.formats import FLAT_THICKNESS, PICTURES, Scan
from fedbench.outcomes.classes import MAX_CLASSES
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import read_json

DESCRIPTION = "dataset.json"
_COLOURS = (["r", "g", "b"], ["red", "green", "blue"])
_SIDE = re.compile(
    r"[lr][thv]?|(left|right|link|recht|gauche|droit|izquierd|derech|esquerd|direit|sinist|dext|destr).*|.{2,}(left|right)"
)


@dataclass(frozen=True, eq=False)
class Case:
    """A case's files, turned to the dataset's orientation."""

    image: np.ndarray
    """(channels, z, y, x) float32, with one slice if it is flat."""
    labels: np.ndarray | None
    geometry: Geometry
    grid: Grid
    stored: Scan
    """The case's first file."""

    def as_stored(self, values: np.ndarray) -> np.ndarray:
        """Return values on the voxels of `image`, with their axes as in the case's files."""
        return reorder(values, self.grid, self.stored.grid)


@dataclass(frozen=True)
class Description:
    """What all sites must agree on."""

    channel_names: dict[str, str]
    labels: dict[str, Any]
    file_ending: str
    overwrite_image_reader_writer: str | None = None
    orientation: str | None = None
    """To which every case is turned. None leaves that to the reader which the dataset names."""
    plain: bool | None = None
    """Whether each picture is a case, with no channel in its name."""

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted(self.labels, key=self.labels.__getitem__))

    @property
    def meaning(self) -> tuple[object, ...]:
        return [self.channel_names[key].lower() for key in sorted(self.channel_names, key=int)], self.labels

    @property
    def names_a_side(self) -> bool:
        """Whether a label is such as `left kidney`, `Lung_R` or `LeftEye`, which a mirror would turn into another."""
        words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", " ".join(self.labels)))
        return any(_SIDE.fullmatch(word.lower()) for word in words)

    @property
    def turned_to(self) -> str | None:
        """The orientation of every case as it is read, or None if each stays as it is stored."""
        reorients = (self.overwrite_image_reader_writer or "").endswith("WithReorient")
        return self.orientation or (space.FOR_VOLUMES if reorients else None)

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def stock_reader(self, flat: bool) -> str:
        """Return the name of nnU-Net's reader that gives the same arrays, for a saved model's plans."""
        if self.orientation is None and self.overwrite_image_reader_writer not in (None, "None"):
            return str(self.overwrite_image_reader_writer)
        if self.file_ending.lower() in PICTURES:
            return "NaturalImage2DIO" if flat else "Tiff3DIO"
        name = "NibabelIO" if self._by_nibabel else "SimpleITKIO"
        return f"{name}WithReorient" if self.turned_to == space.FOR_VOLUMES else name

    def read_case(self, scans: Sequence[Path], mask: Path | None = None) -> Case:
        """Read a case, and refuse it if its files lie differently in space."""
        paths = [*scans, *([mask] if mask else [])]
        stored = [formats.read_scan(path, by_nibabel=self._by_nibabel) for path in paths]
        first, *others = files = list(map(self._as_read, stored))
        for path, other in zip(paths[1:], others, strict=True):
            if found := space.differences(first.grid, other.grid):
                raise FedbenchError(
                    f"{path} has another {' and '.join(found)} than {scans[0].name}, so they would not line up. "
                    "Save both on one grid."
                )
        image = self._channels(files[: len(scans)], scans[0])
        if not image.any():
            raise FedbenchError(f"{scans[0]} is blank.")
        grid = space.turned(first.grid, self.orientation)
        labels = reorder(masks.labels_in(files[-1], mask, len(self.labels)), first.grid, grid) if mask else None
        return Case(reorder(image, first.grid, grid), labels, self._geometry(grid, scans[0]), grid, stored[0])

    def read_labels(self, path: Path) -> tuple[np.ndarray, Grid]:
        """Return each voxel's label on the mask's own grid, where predictions are scored."""
        scan = self._as_read(formats.read_scan(path, by_nibabel=self._by_nibabel))
        return masks.labels_in(scan, path, len(self.labels)), scan.grid

    @property
    def _by_nibabel(self) -> bool:
        named = self.overwrite_image_reader_writer or ""
        return named.startswith("Nibabel") or (self.file_ending.lower() == ".nii" and not named.startswith("SimpleITK"))

    def _geometry(self, grid: Grid, path: Path) -> Geometry:
        spacing, flat = tuple(map(float, grid.spacing[::-1])), 1 in grid.shape
        if self.orientation:
            # NIfTI holds single precision, and a single slice's thickness means nothing. Neither may change a plan.
            spacing = tuple(np.array(spacing, np.float32).tolist())
            spacing = (FLAT_THICKNESS * max(spacing[1:]), *spacing[1:]) if flat else spacing
        placed = formats.ending_of(path) not in PICTURES
        orientation = (self.turned_to or space.orientation_of(grid)) if placed or flat else None
        return Geometry(grid.shape, spacing, flat, placed, orientation)

    def _as_read(self, scan: Scan) -> Scan:
        """Return the file as the dataset's own reader has it, which may turn each file by itself."""
        if self.orientation or not self.turned_to:
            return scan
        grid = space.turned(scan.grid, self.turned_to)
        return dataclasses.replace(scan, values=reorder(scan.values, scan.grid, grid), grid=grid)

    def _channels(self, files: Sequence[Scan], path: Path) -> np.ndarray:
        """Return the image with the dataset's channels. A picture may be saved with more than it needs, or fewer."""
        parts = [one.values if one.palette is None else np.moveaxis(one.palette[one.values[0]], -1, 0) for one in files]
        wanted = len(self.channel_names)
        if sum(map(len, parts)) != wanted and formats.ending_of(path) in PICTURES:
            parts = [part[:1] if (part == part[0]).all() else part for part in map(masks.without_alpha, parts)]
            if len(parts) == len(parts[0]) == 1 and self.meaning[0] in _COLOURS:
                parts *= wanted
        if (found := sum(map(len, parts))) != wanted:
            raise FedbenchError(f"{path} has {found} channels, and {DESCRIPTION} names {wanted}.")
        return np.concatenate(parts, dtype=np.float32, casting="unsafe")


PLAIN = Description({"0": "R", "1": "G", "2": "B"}, {"background": 0, "foreground": 1}, ".png", plain=True)
"""The description of pictures with black and white masks, which come with none."""


def read_description(folder: Path) -> Description:
    if not isinstance(found := read_json(path := folder / DESCRIPTION), dict):
        raise FedbenchError(f"{path} does not describe a dataset.")
    ours = {"orientation": None, "plain": None}
    description = schema.parse({"channel_names": found.get("modality")} | found | ours, Description, path)
    labels, channels = description.labels, description.channel_names
    if "dataset" in found or "ignore" in labels or not all(str(code).isdecimal() for code in labels.values()):
        raise FedbenchError(
            f"{path} has regions, an ignore label or its own list of files. fedbench takes none of these."
        )
    labels = {name: int(code) for name, code in labels.items()}
    if (
        labels.get("background") != 0
        or sorted(labels.values()) != [*range(len(labels))]
        or not 1 < len(labels) <= MAX_CLASSES
    ):
        raise FedbenchError(f'{path} needs "background": 0, and then up to {MAX_CLASSES - 1} labels numbered from 1.')
    if not channels or set(channels) != set(map(str, range(len(channels)))):
        raise FedbenchError(f'{path} needs channel_names that are numbered from "0".')
    if description.file_ending.lower() not in formats.ENDINGS:
        raise FedbenchError(f"{path} needs a file_ending among {', '.join(formats.ENDINGS)}.")
    channels = {key: channels[key] for key in sorted(channels, key=int)}
    return dataclasses.replace(description, channel_names=channels, labels=labels)


@dataclass(frozen=True, kw_only=True)
class RawStudy(Study):
    description: Description

    def read_mask(self) -> tuple[np.ndarray, Grid]:
        """Return each voxel's label, on the mask's own grid."""
        return self.description.read_labels(self.mask)
