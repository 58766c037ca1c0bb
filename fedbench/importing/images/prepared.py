"""Cases as nnU-Net's own preprocessing makes them under a plan, with a cache, and predictions brought back."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from fedbench.datasets.fetch import cache_folder
from fedbench.datasets.scans.studies import Studies
from fedbench.datasets.scans.volumes import Grid, reorder
from fedbench.importing.images import doubts, fingerprints
from fedbench.importing.images.doubts import Geometry
from fedbench.importing.images.formats import PICTURES, spacing_file
from fedbench.importing.images.raw import Case, Description, RawStudy
from fedbench.importing.images.space import turned
from fedbench.utils import keys
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import atomic_file, writable
from fedbench.utils.progress import progress_bar

_GEOMETRY = ("spacing", "shape_before_cropping", "bbox_used_for_cropping", "shape_after_cropping_and_before_resampling")
_SETTLE = 'Add the training images\' orientation to the model\'s dataset.json, such as "orientation": "LPS".'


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
        parts += filter(None, [self.description.turned_to])
        return keys.digest(json.dumps([parts, self.plans["transpose_forward"]], sort_keys=True))[:16]

    @property
    def usual(self) -> Geometry:
        """The geometry of the median training case."""
        shape, spacing = (
            [self.plans[f"original_median_{name}_after_transp"][axis] for axis in self.plans["transpose_backward"]]
            for name in ("shape", "spacing")
        )
        placed = self.description.file_ending.lower() not in PICTURES
        return Geometry(shape, spacing, 1 in shape, placed, self.description.turned_to if placed else None)

    def check(self, cases: Sequence[Sequence[Path]]) -> None:
        """Refuse new cases that are faulty or unlike the training images, all at once."""
        faults, sound = [], dict[Path, Geometry]()
        for scans in progress_bar("checking", len(cases), "case", iterable=cases):
            try:
                sound[scans[0]] = self.description.read_case(scans).geometry
            except FedbenchError as error:
                faults.append(str(error))
        # A model that states no orientation learnt only one, so cases that differ in it cannot all be right.
        others = doubts.typical(list(sound.values())) if sound and not self.description.turned_to else self.usual
        for path, geometry in sound.items():
            doubt = doubts.doubt_about(geometry, self.usual, "the training images", _SETTLE)
            if doubt := doubt or doubts.doubt_about(geometry, others, "the other cases", _SETTLE):
                faults.append(f"{path} {doubt}")
        doubts.refuse(faults, len(cases))

    def volume(self, case: Case) -> "PlannedVolume":
        from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

        labels = None if case.labels is None else case.labels[None].astype(np.int16)
        given = (case.image, labels, {"spacing": case.geometry.spacing}, *self.managers, self.description.as_json())
        image, labels, properties = DefaultPreprocessor(verbose=False).run_case_npy(*given)
        return PlannedVolume(image.astype(np.float32), labels[0], properties, self)


@dataclass(frozen=True, eq=False)
class PlannedVolume:
    image: np.ndarray
    mask: np.ndarray
    """Each voxel's label, or -1 where the image is empty."""
    properties: Mapping[str, Any]
    preparation: Preparation

    def restore(self, prediction: np.ndarray, onto: Grid | None = None) -> np.ndarray:
        """Return a (z, y, x) or (classes, z, y, x) prediction on the case's own voxels, with 0 in its empty border.

        Its axes run as those of `onto`, which is its mask's grid, or else in the dataset's orientation.
        """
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
        if onto is not None:
            whole = reorder(whole, turned(onto, self.preparation.description.orientation), onto)
        return whole if prediction.ndim == 4 else whole[0]


@dataclass(frozen=True, eq=False, repr=False)
class PlannedVolumes:
    """A case is preprocessed when it is first needed, and read from the cache after that."""

    studies: Studies
    preparation: Preparation
    _paths: dict[str, Path] = field(default_factory=dict, init=False)

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(self.preparation.plans["configurations"][self.preparation.configuration]["spacing"])

    def __getitem__(self, case: str) -> PlannedVolume:
        study = cast(RawStudy, self.studies.by_case[case])
        if case not in self._paths:
            facts = fingerprints.facts_of(study.scans, study.mask, study.description)
            name = keys.digest(facts.sha256, list(facts.geometry.spacing)) if spacing_file(study.mask) else facts.sha256
            self._paths[case] = self._folder / f"{name[:32]}.npz"
        try:
            with self._paths[case].open("rb") as file, np.load(file) as stored:
                return PlannedVolume(
                    stored["image"], stored["mask"], json.loads(stored["geometry"].item()), self.preparation
                )
        except (FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            volume = self.preparation.volume(study.description.read_case(study.scans, study.mask))
        geometry = json.dumps({key: np.asarray(volume.properties[key]).tolist() for key in _GEOMETRY})
        with atomic_file(self._paths[case]) as scratch:
            np.savez(scratch, image=volume.image, mask=volume.mask, geometry=geometry)
        return volume

    @cached_property
    def _folder(self) -> Path:
        root = cache_folder() / f"own-images-v{fingerprints.FORMAT_VERSION}" / "preprocessed"
        return writable(root / self.preparation.key)
