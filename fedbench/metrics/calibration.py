"""How right the predicted risks are. Arguments are (repeats, patients); results are (repeats,), NaN where undefined."""

import math

import numpy as np

from fedbench.utils.jit import kernel


def log_loss(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, np.where(labels, -logits, logits)).mean(-1)


def brier(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.square((1 + np.tanh(logits / 2)) / 2 - labels).mean(-1)


@kernel
def _recalibrate(logits: np.ndarray, labels: np.ndarray, fit_slope: bool) -> tuple[float, float]:
    """The maximum-likelihood (a, b) of `a + b · logit`, by damped Newton. Without `fit_slope`, b is 1."""
    a, b, step_a, step_b, best = 0.0, 0.0 if fit_slope else 1.0, 0.0, 0.0, np.inf
    for _ in range(500):
        loss = g_a = g_b = h_aa = h_ab = h_bb = 0.0
        for i in range(len(logits)):
            x = logits[i]
            z = a + b * x
            small = math.exp(-abs(z))
            residual = (1 if z > 0 else small) / (1 + small) - labels[i]
            curvature = small / (1 + small) ** 2
            loss += max(z, 0.0) - labels[i] * z + math.log1p(small)
            g_a, g_b = g_a + residual, g_b + residual * x
            h_aa, h_ab, h_bb = h_aa + curvature, h_ab + curvature * x, h_bb + curvature * x * x
        if not loss <= best + 1e-10:
            step_a, step_b = step_a / 2, step_b / 2
            a, b = a + step_a, b + step_b
            continue
        best = loss
        if fit_slope:
            determinant = h_aa * h_bb - h_ab * h_ab
            step_a, step_b = (h_bb * g_a - h_ab * g_b) / determinant, (h_aa * g_b - h_ab * g_a) / determinant
        else:
            step_a = min(max(g_a / h_aa, -10.0), 10.0) if g_a else 0.0
        a, b = a - step_a, b - step_b
        if step_a * g_a + step_b * g_b < 1e-14:
            return a, b
    return np.nan, np.nan


def calibration_intercept(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """What must be added to every logit to get the observed rate. 0 is ideal; below 0, risks are too high."""
    return _fitted(logits, labels, np.logical_and(labels.any(1), ~labels.all(1)), False)


def calibration_slope(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The slope of the outcome on the logit. 1 is ideal; below 1, risks are too extreme."""
    positive = labels != 0
    lowest = [np.where(own, logits, np.inf).min(1, initial=np.inf) for own in (positive, ~positive)]
    highest = [np.where(own, logits, -np.inf).max(1, initial=-np.inf) for own in (positive, ~positive)]
    # A finite slope exists only if the two classes overlap.
    return _fitted(logits, labels, (lowest[0] < highest[1]) & (lowest[1] < highest[0]), True)


@kernel
def _fitted(logits: np.ndarray, labels: np.ndarray, defined: np.ndarray, fit_slope: bool) -> np.ndarray:
    """Each repeat's slope, or else its intercept."""
    result = np.full(len(logits), np.nan)
    for r in range(len(logits)):
        if defined[r]:
            intercept, slope = _recalibrate(logits[r], labels[r], fit_slope)
            result[r] = slope if fit_slope else intercept
    return result
