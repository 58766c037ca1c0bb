"""Dice, and its mean over images and labels, as nnU-Net's evaluation has them."""

import numpy as np

from fedbench.metrics.averages import mean_of_defined

UNDEFINED_WHEN = "no scored image shows it, and it is predicted in none"


def dice_of(marked: np.ndarray, mask: np.ndarray) -> float:
    """Return the overlap of the marked voxels with a mask's. It is NaN only if both are empty."""
    voxels = np.count_nonzero(mask) + np.count_nonzero(marked)
    return 2 * np.count_nonzero(mask[marked]) / voxels if voxels else np.nan


def mean_over_labels(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the mean of each label's mean over the images, skipping NaN.

    `values` are (images, labels) or (images,). With (draws, images) `weights`, there is a mean for each draw.
    """
    by_label = [mean_of_defined(own, weights=weights) for own in np.atleast_2d(values.T)]
    return mean_of_defined(np.array(by_label), 0)
