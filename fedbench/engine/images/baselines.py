"""What can be had without training."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fedbench.datasets.picai import CHANNELS, Prepared
from fedbench.engine.images.holding import validate
from fedbench.engine.images.jobs import FoldJob
from fedbench.metrics.lesion import Cohort, score_cases
from fedbench.outcomes.segmentation import EXTRACTION

# Lesions are dark on T2W and ADC, and bright on HBV.
SIGNS = (-1, -1, 1)
LEVELS = (0.5, 1.0, 2.0, 3.0)


@dataclass(frozen=True)
class Threshold:
    """Calls a voxel a lesion, the more surely the further one z-scored channel lies beyond `level`."""

    channel: int
    level: float

    def __call__(self, image: np.ndarray) -> np.ndarray:
        excess = np.maximum(SIGNS[self.channel] * image[self.channel] - self.level, 0)
        return excess / (1 + excess)


def best_threshold(prepared: Prepared, clients: Sequence[str]) -> Threshold:
    """The best channel and level on the clients' first validation fold."""
    studies = prepared.studies.select(*clients, fold=0)

    def score(threshold: Threshold) -> float:
        volumes = ((study.case, prepared[study.case]) for study in studies)
        return score_cases(((case, threshold(own.image), own.mask) for case, own in volumes), EXTRACTION).score

    return max(itertools.starmap(Threshold, itertools.product(range(len(CHANNELS)), LEVELS)), key=score)


def untrained_cohort(job: FoldJob, external: str) -> Cohort:
    """The external centre as scored by a finished job's network, with the weights that it started from."""
    model, _ = job.load(len(job.rounds()))
    weights = model.initial_weights(job.conditions.random(torch.tensor(job.fold)).about("server", "initial weights"))
    return validate(job.prepared, job.prepared.studies[external], partial(model.predict, weights))
