"""Scans with their masks as a benchmark's data. They are brought to a fixed grid, or to the one that nnU-Net plans."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from fedbench.data.base import DataSource, RowIndex
from fedbench.data.features import Encoder, Features
from fedbench.datasets.scans.preprocessing import Prepared, preprocess
from fedbench.datasets.scans.studies import TEST_FOLD, Preprocessing, Studies
from fedbench.importing.images import fingerprints
from fedbench.importing.images.definition import fingerprint_of
from fedbench.importing.images.prepared import PlannedVolumes, Preparation
from fedbench.importing.images.raw import Description
from fedbench.learners.imaging import MonaiUNet, NnUNet
from fedbench.outcomes.base import Outcome
from fedbench.utils.errors import FedbenchError, require

Volumes = Prepared | PlannedVolumes


@dataclass(frozen=True, eq=False)
class Scans(DataSource):
    """Studies by centre. They have a `grid`, or else a `description`, from which each arm gets a plan of its own."""

    kind = "scans"

    load: Callable[[], Studies]
    testers: tuple[str, ...]
    """The centres that are scored."""
    grid: Preprocessing | None = None
    description: Description | None = None
    configuration: str | None = None
    """nnU-Net's, for a plan. By default it follows the images."""
    _blueprints: dict[tuple[str, ...], str] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def studies(self) -> Studies:
        return self.load()

    @cached_property
    def prepared(self) -> Prepared:
        return preprocess(self.studies, self.grid)

    @property
    def silos(self) -> tuple[str, ...]:
        return self.testers

    def sizes(self) -> Mapping[str, int]:
        return {centre: len({study.patient for study in self.studies[centre]}) for centre in self.testers}

    def digest(self) -> str:
        return self.studies.digest()

    def schema(self, encoder: Encoder | None, features: Features | None) -> Preprocessing | None:
        return self.grid

    def index(self, silo: str, outcome: Outcome) -> RowIndex:
        rows = [(study.positive, study.patient, study.fold) for study in self.studies[silo]]
        positive, patients, folds = map(np.array, zip(*rows, strict=True))
        return RowIndex(positive.astype(np.uint8), patients, tested=folds == TEST_FOLD)

    def open(self, schema: Any, outcome: Outcome) -> NoReturn:
        raise FedbenchError("Scans are read one study at a time, by a segmentation network. Take tables or datasets.")

    def reopened(self) -> Self:
        return replace(self)

    def volumes_for(self, learner: NnUNet | MonaiUNet) -> Volumes:
        """Return the studies as this learner takes them."""
        if self.description is None:
            return self.prepared
        assert isinstance(learner, NnUNet) and learner.blueprint
        found = json.loads(learner.blueprint)
        return PlannedVolumes(self.studies, Preparation(found["plans"], found["configuration"], self.description))

    def blueprint_for(self, centres: Sequence[str]) -> str:
        """Return nnU-Net's plan for these centres' training studies."""
        if (key := tuple(sorted(centres))) not in self._blueprints:
            self._blueprints[key] = self.blueprint([fingerprint_of(self.studies, centre) for centre in key])
        return self._blueprints[key]

    def blueprint(self, centres: Sequence[Mapping[str, Any]]) -> str:
        """Return nnU-Net's plan from some centres' fingerprints alone."""
        require("nnunetv2", "nnunet")
        from fedbench.learners.imaging.nnunet_plans import planned

        assert self.description
        merged = fingerprints.merged(centres)
        reader = self.description.stock_reader(flat=all(shape[0] == 1 for shape in merged["shapes_after_crop"]))
        return planned(merged, self.description.as_json(), reader, self.configuration).text()

    def orientation(self) -> str | None:
        """Return the description's orientation, or else the one in which all cases are stored."""
        assert self.description
        if stated := self.description.turned_to:
            return stated
        try:
            case = self.studies.studies[0]
        except FedbenchError:
            # A deployment's server has no images.
            return None
        return fingerprints.facts_of(case.scans, case.mask, self.description).geometry.orientation
