"""What nnU-Net's planner needs to know of a silo, as histograms that can be summed. No voxel's value is in them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbench.learners.imaging.cases import Cases
from fedbench.utils.errors import FedbenchError

BINS = 2048
BINS_PER_MM = 100


class MedianCase(NamedTuple):
    cases: int
    shape: np.ndarray
    """The median."""
    spacing: np.ndarray


def fingerprint(cases: Cases) -> Tensor:
    """(6, BINS): how many cases have each size, then each spacing, along z, y and x."""
    counts = torch.zeros(6, BINS, dtype=torch.int32)
    spacing = [max(round(step * BINS_PER_MM), 1) for step in cases.spacing]
    for volume in cases:
        if max(bins := [*volume.mask.shape, *spacing]) >= BINS:
            raise FedbenchError(f"Planning takes axes under {BINS} voxels, and voxels under {BINS / BINS_PER_MM} mm.")
        counts[range(6), bins] += 1
    return counts


def summarize(merged: Tensor) -> MedianCase:
    values = np.stack([np.repeat(np.arange(BINS), counts) for counts in merged.long().numpy()])
    shapes, spacings = values[:3], values[3:] / BINS_PER_MM
    if np.ptp(spacings, axis=1).any():
        raise FedbenchError(
            f"The silos' spacings range from {spacings.min(axis=1)} to {spacings.max(axis=1)} mm. "
            "One network needs one spacing: give every silo the same Preprocessing."
        )
    return MedianCase(shapes.shape[1], np.median(shapes, axis=1), spacings[:, 0])
