"""A user's own images under the imaging protocol. nnU-Net plans each arm from its sites' merged fingerprints."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fedbench.core import Budget
from fedbench.data.scans import Scans
from fedbench.datasets.scans.studies import Studies
from fedbench.engine.benchmark import Benchmark
from fedbench.imaging.benchmark import of_scans
from fedbench.imaging.design import Folds
from fedbench.importing.images import definition
from fedbench.importing.images.definition import ImageDefinition, Protocol
from fedbench.importing.images.raw import Description
from fedbench.learners.imaging import NnUNet, TrainerSettings
from fedbench.outcomes.segmentation import Segmentation
from fedbench.utils.errors import FedbenchError

MAX_SEEDS, FREE_RIDERS = 20, 4


@dataclass(frozen=True)
class ImageRecipe:
    """All that a machine without the images needs to rebuild the benchmark."""

    protocol: Protocol
    description: Description
    sites: tuple[str, ...]


def of_definition(defined: ImageDefinition) -> Benchmark:
    """Return the benchmark of a definition. It opens no image until it is run."""
    description, sites = definition.layout(defined)
    load = partial(definition.studies_of, defined.name, defined.protocol, description, sites)
    return of_recipe(defined.name, ImageRecipe(defined.protocol, description, tuple(sites)), load)


def of_recipe(name: str, recipe: ImageRecipe, load: Callable[[], Studies]) -> Benchmark:
    protocol, classes = recipe.protocol, recipe.description.classes
    if protocol.lesions and len(classes) != 2:
        raise FedbenchError(f"Lesions are scored for one label, and these images have {len(classes) - 1}.")
    if not 1 <= protocol.seeds <= MAX_SEEDS:
        raise FedbenchError(f"seeds must be from 1 to {MAX_SEEDS}.")
    clients = tuple(site for site in recipe.sites if site != protocol.external)
    design = Folds(clients, protocol.external, protocol.seeds)
    mirror = not recipe.description.names_a_side if protocol.mirror is None else protocol.mirror
    return of_scans(
        definition=recipe,
        name=name,
        version=2,
        title=f"{name} (synthetic)" if protocol.synthetic else name,
        synthetic=protocol.synthetic,
        outcome=Segmentation() if protocol.lesions else Segmentation(classes, distances=True),
        data=Scans(load, design.testers, description=recipe.description, configuration=protocol.configuration),
        design=design,
        learner=NnUNet(
            recipe=TrainerSettings(momentum=protocol.momentum),
            contours=not protocol.lesions,
            mirror=mirror,
            flips=mirror,
        ),
        budget=Budget(rounds=protocol.rounds, steps=protocol.steps, rate=protocol.rate, trials=1),
        free_riders=FREE_RIDERS,
    )
