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


@kernel
def calibration_intercept(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """What must be added to every logit to get the observed rate. 0 is ideal; below 0, risks are too high."""
    result = np.full(len(logits), np.nan)
    for r in range(len(logits)):
        if 0 < labels[r].sum() < labels.shape[1]:
            result[r] = _recalibrate(logits[r], labels[r], False)[0]
    return result


@kernel
def calibration_slope(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The slope of the outcome on the logit. 1 is ideal; below 1, risks are too extreme."""
    result = np.full(len(logits), np.nan)
    for r in range(len(logits)):
        positives, negatives = logits[r][labels[r] != 0], logits[r][labels[r] == 0]
        # A finite slope exists only if the two classes overlap.
        if (
            len(positives)
            and len(negatives)
            and positives.min() < negatives.max()
            and negatives.min() < positives.max()
        ):
            result[r] = _recalibrate(logits[r], labels[r], True)[1]
    return result
