"""Cases as nnU-Net's own preprocessing makes them under a plan, with a cache, and predictions brought back."""

import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from fedbench import keys
from fedbench.datasets.fetch import cache_folder
from fedbench.datasets.own_images import fingerprints
from fedbench.datasets.own_images.raw import Description, RawStudy
from fedbench.datasets.picai import Studies
from fedbench.files import atomic_file

_GEOMETRY = ("spacing", "shape_before_cropping", "bbox_used_for_cropping", "shape_after_cropping_and_before_resampling")


@dataclass(frozen=True, eq=False)
class Preparation:
    plans: Mapping[str, Any]
    configuration: str
    description: Description

    @cached_property
    def managers(self) -> tuple[Any, Any]:
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        manager = PlansManager(dict(self.plans))
        return manager, manager.get_configuration(self.configuration)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "managers"}

    @property
    def key(self) -> str:
        """Plans that differ only in their networks share their volumes."""
        own = self.plans["configurations"][self.configuration]
        parts = [own[key] for key in ("spacing", "normalization_schemes", "use_mask_for_norm")]
        if "CTNormalization" in own["normalization_schemes"]:
            parts.append(self.plans["foreground_intensity_properties_per_channel"])
        return keys.digest(json.dumps([parts, self.plans["transpose_forward"]], sort_keys=True))[:16]

    def volume(self, scans: Sequence[Path], mask: Path | None = None) -> "PlannedVolume":
        from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

        image, properties = self.description.read_images(scans)
        labels = None if mask is None else self.description.read_labels(mask)[0][None].astype(np.int16)
        given = (image, labels, properties, *self.managers, self.description.as_json())
        image, labels, properties = DefaultPreprocessor(verbose=False).run_case_npy(*given)
        return PlannedVolume(image.astype(np.float32), labels[0], properties, self)


@dataclass(frozen=True, eq=False)
class PlannedVolume:
    image: np.ndarray
    mask: np.ndarray
    """Each voxel's label, or -1 where the image is empty."""
    properties: Mapping[str, Any]
    preparation: Preparation

    def restore(self, prediction: np.ndarray, onto: object = None) -> np.ndarray:
        """A (z, y, x) or (classes, z, y, x) prediction on the case's own grid, with 0 in its empty border."""
        (plans, configuration), known = self.preparation.managers, self.properties
        spacing, maps = (
            [known["spacing"][axis] for axis in plans.transpose_forward],
            prediction.reshape(-1, *self.mask.shape),
        )
        current = [*spacing[: 3 - len(configuration.spacing)], *configuration.spacing]
        whole = np.zeros((len(maps), *known["shape_before_cropping"]), np.float32)
        whole[:, *(slice(*ends) for ends in known["bbox_used_for_cropping"])] = (
            configuration.resampling_fn_probabilities(
                maps, known["shape_after_cropping_and_before_resampling"], current, spacing
            )
        )
        whole = whole.transpose(0, *(axis + 1 for axis in plans.transpose_backward))
        return whole if prediction.ndim == 4 else whole[0]


@dataclass(frozen=True, eq=False, repr=False)
class PlannedVolumes(Mapping[str, PlannedVolume]):
    """A case is preprocessed when it is first needed, and read from the cache after that."""

    studies: Studies
    preparation: Preparation

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(self.preparation.plans["configurations"][self.preparation.configuration]["spacing"])

    def __getitem__(self, case: str) -> PlannedVolume:
        study = self._by_case[case]
        if case not in self._paths:
            name = fingerprints.facts_of(study.scans, study.mask, study.description).sha256[:32]
            self._paths[case] = self._folder / f"{name}.npz"
        try:
            with self._paths[case].open("rb") as file, np.load(file) as stored:
                return PlannedVolume(
                    stored["image"], stored["mask"], json.loads(stored["geometry"].item()), self.preparation
                )
        except (FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            volume = self.preparation.volume(study.scans, study.mask)
        geometry = json.dumps({key: np.asarray(volume.properties[key]).tolist() for key in _GEOMETRY})
        with atomic_file(self._paths[case]) as scratch:
            np.savez(scratch, image=volume.image, mask=volume.mask, geometry=geometry)
        return volume

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_case)

    def __len__(self) -> int:
        return len(self._by_case)

    @cached_property
    def _by_case(self) -> dict[str, RawStudy]:
        return {study.case: cast(RawStudy, study) for study in self.studies.studies}

    @cached_property
    def _paths(self) -> dict[str, Path]:
        return {}

    @cached_property
    def _folder(self) -> Path:
        return cache_folder() / f"own-images-v{fingerprints.FORMAT_VERSION}" / "preprocessed" / self.preparation.key
