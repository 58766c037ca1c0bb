"""Two bases of the natural cubic spline, and its knots from pooled means and variances."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

FEWEST_KNOTS, MOST_KNOTS = 3, 10
LOG, ROOT, PLAIN = range(3)
"""The scales on which a column is taken to be normal: if it is above 0, if it has zeros too, and otherwise."""


def restricted_cubic(x: np.ndarray, knots: Sequence[float]) -> np.ndarray:
    """Return (rows, knots - 1): `x`, and then the truncated cubes that are linear beyond the last knot. Unscaled."""
    t = np.array(knots)
    cubes = np.maximum(x[:, None] - t, 0) ** 3
    tails = (cubes[:, [-2]] * (t[-1] - t[:-2]) - cubes[:, [-1]] * (t[-2] - t[:-2])) / (t[-1] - t[-2])
    return np.column_stack([x, cubes[:, :-2] - tails])


def cardinal(x: np.ndarray, knots: Sequence[float]) -> np.ndarray:
    """Return (rows, knots): the natural splines that are 1 at one knot and 0 at the others. They sum to 1."""
    first, width = knots[0], knots[-1] - knots[0]
    t = (np.array(knots) - first) / width
    at_knots, at_x = (np.insert(restricted_cubic(one, t.tolist()), 0, 1.0, 1) for one in (t, (x - first) / width))
    return at_x @ np.linalg.inv(at_knots)


def on_scale(x: np.ndarray, scale: int) -> np.ndarray:
    return np.log(x) if scale == LOG else np.sqrt(x) if scale == ROOT else x


def spread_knots(count: int, scale: int, mean: float, spread: float) -> list[float]:
    """Return knots at evenly spaced quantiles of a normal distribution on that scale, rounded to be written down.

    A sample's own quantiles would be single patients' values.
    """
    outer = 0.1 if count == FEWEST_KNOTS else 0.05
    at = mean + spread * np.array([NormalDist().inv_cdf(share) for share in np.linspace(outer, 1 - outer, count)])
    knots = np.exp(at) if scale == LOG else at * np.abs(at) if scale == ROOT else at
    return np.round(knots, 1 - math.floor(math.log10(np.diff(knots).min()))).tolist()
