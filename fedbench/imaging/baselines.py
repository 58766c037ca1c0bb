"""What can be had without training."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch

from fedbench.data.scans import Volumes
from fedbench.datasets.scans.preprocessing import Prepared
from fedbench.datasets.scans.studies import Study
from fedbench.imaging.fold_data import validate
from fedbench.imaging.jobs import FoldJob
from fedbench.imaging.scoring import Outlines, Scorer
from fedbench.metrics.lesion import Cohort

# In prostate MRI, lesions are dark on T2W and ADC, and bright on HBV.
SIGNS = (-1, -1, 1)
LEVELS = (0.5, 1.0, 2.0, 3.0)
_VOXELS_DRAWN = 200_000


@dataclass(frozen=True)
class Threshold:
    """Calls a voxel a lesion, the more surely the further one z-scored channel lies beyond `level`."""

    channel: int
    sign: int
    level: float

    def __call__(self, image: np.ndarray) -> np.ndarray:
        excess = np.maximum(self.sign * image[self.channel] - self.level, 0)
        return excess / (1 + excess)


@dataclass(frozen=True, eq=False)
class Bands:
    """Cuts one channel at `edges`, and gives each band a label."""

    channel: int
    edges: np.ndarray
    labels: np.ndarray
    classes: int

    def __call__(self, image: np.ndarray) -> np.ndarray:
        marked = self.labels[np.digitize(image[self.channel], self.edges, right=True)]
        return np.stack([marked == code for code in range(self.classes)]).astype(np.float32)


def best_threshold(prepared: Volumes, clients: Sequence[str], scorer: Scorer) -> Callable[[np.ndarray], np.ndarray]:
    """The best channel and levels on the clients' first validation fold."""
    studies = prepared.studies.select(*clients, fold=0)
    channels = range(len(prepared[studies[0].case].image))

    def score(threshold: Callable[[np.ndarray], np.ndarray]) -> float:
        volumes = ((study.case, prepared[study.case]) for study in studies)
        return np.nan_to_num(
            scorer.judged((case, threshold(own.image), own.mask.clip(0)) for case, own in volumes).score
        )

    if isinstance(scorer, Outlines):
        return max(_bands(prepared, studies, scorer.outcome.outputs), key=score)
    sides = (
        zip(channels, SIGNS, strict=True) if isinstance(prepared, Prepared) else itertools.product(channels, (-1, 1))
    )
    return max((Threshold(*side, level) for side in sides for level in LEVELS), key=score)


def _bands(prepared: Volumes, studies: Sequence[Study], classes: int) -> Iterator[Bands]:
    """Yield the bands that a small tree finds in each channel, once weighting voxels alike and once labels."""
    from sklearn.tree import DecisionTreeClassifier

    random, values, codes = np.random.default_rng(0), [], []
    for volume in (prepared[study.case] for study in studies):
        drawn = random.integers(volume.mask.size, size=_VOXELS_DRAWN // len(studies) + 1)
        values.append(volume.image.reshape(len(volume.image), -1)[:, drawn])
        codes.append(volume.mask.ravel()[drawn].clip(0))
    for (channel, own), weights in itertools.product(enumerate(np.concatenate(values, 1)), (None, "balanced")):
        tree = DecisionTreeClassifier(max_leaf_nodes=classes + 1, class_weight=weights, random_state=0)
        nodes = tree.fit(own[:, None], np.concatenate(codes)).tree_
        edges = np.sort(nodes.threshold[nodes.feature >= 0])
        ends = np.r_[own.min() - 1, edges, own.max() + 1]
        yield Bands(channel, edges, tree.predict((ends[1:] + ends[:-1])[:, None] / 2), classes)


def untrained_cohort(job: FoldJob, external: str) -> Cohort:
    """The external centre as scored by a finished job's network, with the weights that it started from."""
    model, _ = job.load(len(job.rounds()))
    weights = model.initial_weights(job.conditions.random(torch.tensor(job.fold)).about("server", "initial weights"))
    return cast(Cohort, validate(job.prepared, job.prepared.studies[external], partial(model.predict, weights)))
