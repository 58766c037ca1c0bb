"""One of nnU-Net's raw datasets: `dataset.json`, `imagesTr/CASE_0000.EXT` and `labelsTr/CASE.EXT`."""

import contextlib
import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedbench import schema
from fedbench.datasets.picai import Grid, Study
from fedbench.errors import FedbenchError, listed, require
from fedbench.files import read_json
from fedbench.outcomes.classes import MAX_CLASSES

DESCRIPTION = "dataset.json"


@dataclass(frozen=True)
class Description:
    """What all sites must agree on."""

    channel_names: dict[str, str]
    labels: dict[str, Any]
    file_ending: str
    overwrite_image_reader_writer: str | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted(self.labels, key=self.labels.__getitem__))

    @property
    def meaning(self) -> tuple[object, ...]:
        return [self.channel_names[key].lower() for key in sorted(self.channel_names, key=int)], self.labels

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def reader(self) -> Any:
        require("nnunetv2", "nnunet")
        from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json

        try:
            with contextlib.redirect_stdout(io.StringIO()):
                return determine_reader_writer_from_dataset_json(self.as_json(), verbose=False)()
        except RuntimeError as error:
            raise FedbenchError(f"nnU-Net has no reader for files that end in {self.file_ending}.") from error

    def read_images(self, paths: Sequence[Path]) -> tuple[np.ndarray, dict[str, Any]]:
        """(channels, z, y, x), with one slice if it is flat, and what nnU-Net knows of its geometry."""
        image, properties = _read(lambda: self.reader().read_images(list(map(str, paths))), paths)
        if len(image) != len(self.channel_names):
            raise FedbenchError(
                f"{paths[0]} has {len(image)} channels, and {DESCRIPTION} names {len(self.channel_names)}."
            )
        if not np.isfinite(image).all():
            raise FedbenchError(f"{paths[0]} holds NaN or infinite values.")
        return image, properties

    def read_labels(self, path: Path) -> tuple[np.ndarray, dict[str, Any]]:
        labels, properties = _read(lambda: self.reader().read_seg(str(path)), [path])
        whole = np.rint(labels)
        if (
            len(labels) != 1
            or abs(labels - whole).max() > 0.01
            or not 0 <= whole.min() <= whole.max() < len(self.labels)
        ):
            found = listed([f"{value:g}" for value in np.unique(labels)], 8)
            raise FedbenchError(
                f"{path} holds {found}, and {DESCRIPTION} has one label from 0 to {len(self.labels) - 1}."
            )
        return whole[0].astype(np.uint8), properties


def _read(read: Any, paths: Sequence[Path]) -> Any:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return read()
    except FedbenchError:
        raise
    except Exception as error:
        raise FedbenchError(f"{paths[0]} is damaged, or its case's files differ in size or spacing.") from error


def read_description(folder: Path) -> Description:
    if not isinstance(found := read_json(path := folder / DESCRIPTION), dict):
        raise FedbenchError(f"{path} does not describe a dataset.")
    description = schema.parse({"channel_names": found.get("modality")} | found, Description, path)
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
    channels = {key: channels[key] for key in sorted(channels, key=int)}
    return Description(channels, labels, description.file_ending, description.overwrite_image_reader_writer)


def find_images(folder: Path, ending: str) -> dict[str, tuple[Path, ...]]:
    """Each case's `CASE_0000`, `CASE_0001` and so on."""
    cases: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(folder.glob("[!.]*")):
        if path.name.lower().endswith(ending.lower()):
            if not (parts := re.fullmatch(r"(.+)_(\d{4})", path.name[: -len(ending)])):
                raise FedbenchError(f"{path} has no channel in its name. nnU-Net's are named as CASE_0000{ending}.")
            if int(parts[2]) != len(cases[parts[1]]):
                raise FedbenchError(f"{folder} has no {parts[1]}_{len(cases[parts[1]]):04}{ending}.")
            cases[parts[1]].append(path)
    if not cases:
        raise FedbenchError(f"{folder} holds no images named as CASE_0000{ending}.")
    return {case: tuple(paths) for case, paths in cases.items()}


def find_cases(folder: Path, description: Description) -> Mapping[str, tuple[tuple[Path, ...], Path]]:
    """Each one's images and its labels."""
    ending = description.file_ending
    images = find_images(folder / "imagesTr", ending)
    paths = (path for path in (folder / "labelsTr").glob("[!.]*") if path.name.lower().endswith(ending.lower()))
    labels = {path.name[: -len(ending)]: path for path in paths}
    if odd := sorted(images.keys() ^ labels.keys()):
        raise FedbenchError(f"In {folder}, these cases have only images or only labels: {listed(odd)}.")
    return {case: (images[case], labels[case]) for case in images}


@dataclass(frozen=True, kw_only=True)
class RawStudy(Study):
    description: Description

    def read_mask(self) -> tuple[np.ndarray, Grid]:
        """Each voxel's label."""
        labels, properties = self.description.read_labels(self.mask)
        return labels, Grid(labels.shape, tuple(map(float, properties["spacing"][::-1])))
