"""What follows from acting on every patient whose risk is at least a threshold.

Arguments are (repeats, patients); results are (repeats,), with NaN where undefined.
"""

import math

import numpy as np


def _flagged(logits: np.ndarray, threshold: float) -> np.ndarray:
    return logits >= math.log(threshold / (1 - threshold))


def net_benefit(logits: np.ndarray, labels: np.ndarray, threshold: float) -> np.ndarray:
    """True positives per patient, less false positives weighted by the threshold's odds (Vickers and Elkin 2006)."""
    flagged = _flagged(logits, threshold)
    hits = (flagged & (labels != 0)).sum(-1)
    return (hits - (flagged.sum(-1) - hits) * threshold / (1 - threshold)) / logits.shape[-1]


def net_benefit_of_all(prevalence: np.ndarray, threshold: float) -> np.ndarray:
    """The net benefit of acting on everyone."""
    return prevalence - (1 - prevalence) * threshold / (1 - threshold)


def avoided(logits: np.ndarray, labels: np.ndarray, threshold: float) -> np.ndarray:
    """The share of all patients who are spared, as from a biopsy."""
    return (~_flagged(logits, threshold)).mean(-1)


def missed(logits: np.ndarray, labels: np.ndarray, threshold: float) -> np.ndarray:
    """The share of positive patients who are spared."""
    with np.errstate(invalid="ignore"):
        return (~_flagged(logits, threshold) & (labels != 0)).sum(-1) / labels.sum(-1)


def accuracy(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return ((logits > 0) == (labels != 0)).mean(-1)


def balanced_accuracy(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The mean of sensitivity and specificity."""
    right, positive = (logits > 0) == (labels != 0), labels != 0
    with np.errstate(invalid="ignore"):
        return ((right & positive).sum(-1) / positive.sum(-1) + (right & ~positive).sum(-1) / (~positive).sum(-1)) / 2


def prevalence(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return labels.mean(-1)
