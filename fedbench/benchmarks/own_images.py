"""A user's own images under the imaging protocol. nnU-Net plans each arm from its sites' merged fingerprints."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from fedbench.core import Budget
from fedbench.datasets.own_images import definition, fingerprints
from fedbench.datasets.own_images.definition import ImageDefinition, Protocol
from fedbench.datasets.own_images.prepared import PlannedVolumes, Preparation
from fedbench.datasets.own_images.raw import Description
from fedbench.datasets.picai import Studies
from fedbench.engine.arms import Arm
from fedbench.imaging.benchmark import ImagingBenchmark
from fedbench.imaging.design import Folds
from fedbench.learners.imaging import MonaiUNet, NnUNet, Recipe
from fedbench.metrics.intervals import over_seeds
from fedbench.outcomes.contours import Contours
from fedbench.outcomes.segmentation import Segmentation
from fedbench.utils.errors import FedbenchError, require

MAX_SEEDS, FREE_RIDERS = 20, 4


@dataclass(frozen=True)
class ImageRecipe:
    """All that a machine without the images needs to rebuild the benchmark."""

    protocol: Protocol
    description: Description
    sites: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class OwnImages(ImagingBenchmark):
    recipe: ImageRecipe
    _plans: dict[tuple[str, ...], str] = field(default_factory=dict, init=False, compare=False, repr=False)

    def learner_of(self, arm: Arm) -> NnUNet:
        if (sites := tuple(sorted(arm.hospitals))) not in self._plans:
            self._plans[sites] = self.blueprint([definition.fingerprint_of(self.studies, site) for site in sites])
        return self.planned(self._plans[sites])

    def blueprint(self, sites: Sequence[Mapping[str, Any]]) -> str:
        """From the sites' fingerprints alone."""
        description, configuration = self.recipe.description, self.recipe.protocol.configuration
        require("nnunetv2", "nnunet")
        from fedbench.learners.imaging.nnunet_plans import planned

        merged = fingerprints.merged(sites)
        reader = description.stock_reader(flat=all(shape[0] == 1 for shape in merged["shapes_after_crop"]))
        return planned(merged, description.as_json(), reader, configuration).text()

    def planned(self, blueprint: str) -> NnUNet:
        return dataclasses.replace(cast(NnUNet, self.learner), blueprint=blueprint)

    def orientation(self) -> str | None:
        """Return the definition's, or else the one in which all cases are stored."""
        if stated := self.recipe.description.turned_to:
            return stated
        try:
            case = self.studies.studies[0]
        except FedbenchError:
            # A deployment's server has no images.
            return None
        return fingerprints.facts_of(case.scans, case.mask, self.recipe.description).geometry.orientation

    def volumes_for(self, learner: NnUNet | MonaiUNet) -> PlannedVolumes:
        found = json.loads(cast(NnUNet, learner).blueprint or "")
        return PlannedVolumes(
            self.studies, Preparation(found["plans"], found["configuration"], self.recipe.description)
        )


def of_definition(defined: ImageDefinition) -> OwnImages:
    """Opens no image until it is run."""
    description, sites = definition.layout(defined)
    load = partial(definition.studies_of, defined.name, defined.protocol, description, sites)
    return of_recipe(defined.name, ImageRecipe(defined.protocol, description, tuple(sites)), load)


def of_recipe(name: str, recipe: ImageRecipe, load: Callable[[], Studies]) -> OwnImages:
    protocol, classes = recipe.protocol, recipe.description.classes
    if protocol.lesions and len(classes) != 2:
        raise FedbenchError(f"Lesions are scored for one label, and these images have {len(classes) - 1}.")
    if not 1 <= protocol.seeds <= MAX_SEEDS:
        raise FedbenchError(f"seeds must be from 1 to {MAX_SEEDS}.")
    outcome = Segmentation() if protocol.lesions else Contours(classes)
    mirror = not recipe.description.names_a_side if protocol.mirror is None else protocol.mirror
    return OwnImages(
        recipe=recipe,
        name=name,
        version=2,
        title=f"{name} (synthetic)" if protocol.synthetic else name,
        synthetic=protocol.synthetic,
        load=load,
        grid=None,
        design=Folds(tuple(site for site in recipe.sites if site != protocol.external), protocol.external),
        outcome=outcome,
        metrics=tuple(outcome.metrics),
        learner=NnUNet(
            recipe=Recipe(momentum=protocol.momentum), contours=not protocol.lesions, mirror=mirror, flips=mirror
        ),
        budget=Budget(rounds=protocol.rounds, steps=protocol.steps, rate=protocol.rate, trials=1),
        uncertainty=over_seeds(protocol.seeds),
        free_riders=FREE_RIDERS,
    )
