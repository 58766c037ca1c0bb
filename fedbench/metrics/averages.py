"""Averages over hospitals, as Kazlouski et al. 2025 define them. Undefined scores are left out."""

import numpy as np


def mean_of_defined(values: np.ndarray, axis: int = -1, weights: np.ndarray | None = None) -> np.ndarray:
    """A mean that skips NaN, and is NaN if nothing is left. `weights` run along the last axis."""
    counts = ~np.isnan(values) * (1.0 if weights is None else weights)
    with np.errstate(invalid="ignore"):
        return (np.where(counts > 0, values, 0.0) * counts).sum(axis) / counts.sum(axis)


def av_h(scores: np.ndarray) -> np.ndarray:
    """The mean over the tested hospitals, which are the last axis."""
    return mean_of_defined(scores)


def av_w(scores: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """AV-H weighted by each tested hospital's patients."""
    return mean_of_defined(scores, weights=patients)


def av_diag(matrix: np.ndarray) -> float:
    """The mean of a (trained on or left out, tested) matrix where both are the same hospital."""
    return float(mean_of_defined(np.diagonal(matrix)))


def av_off_diagonal(matrix: np.ndarray) -> float:
    return float(mean_of_defined(matrix[~np.eye(len(matrix), dtype=bool)]))


def lso_gap(federated: np.ndarray, free_riding: np.ndarray) -> np.ndarray:
    """What a hospital gains by joining over free-riding, averaged over hospitals, which are the last axis.

    It is paired if both were scored on the same test patients. The paper scores the free-rider on all its patients.
    """
    return av_h(federated - free_riding)
