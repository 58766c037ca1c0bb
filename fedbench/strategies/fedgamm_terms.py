"""The terms of `fedgamm`: each column on one scale, and four ramps that let a measurement's effect bend."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedbench.core import ConvexModel
from fedbench.utils.batching import of_all_repeats

QUANTILES = torch.tensor([0.05, 0.275, 0.5, 0.725, 0.95], dtype=torch.float64)
RAMPS = len(QUANTILES) - 1
FEWEST_VALUES = 6
"""A column bends if some silo has so many distinct values in it."""
MOST_COLUMNS = 100
"""A wider table stays linear. Ramps would make its Hessians 25 times as large."""
FEWEST_PATIENTS = 5
"""Between two knots, or beyond the last, unless there are none."""
# The standard scores of a normal column's angles at the quantiles. Those angles have a standard deviation of 0.6706.
_NORMAL = torch.special.ndtri(QUANTILES)[:, None].atan() / 0.6706
# By Cantelli's inequality, no distribution has its 5% or 95% quantile more than √19 standard deviations out.
_WIDEST_ANGLE = math.atan(19**0.5)


def describe(inputs: Tensor) -> Tensor:
    """One silo's (5, columns): three moments, the share of known values, and whether the column bends."""
    known = inputs != 0
    ordered = torch.where(known, inputs, torch.inf).sort(1).values
    distinct = 1 + ((ordered[:, 1:] > ordered[:, :-1]) & ordered[:, 1:].isfinite()).sum(1)
    bends = (distinct >= FEWEST_VALUES) & (len(inputs) <= MOST_COLUMNS)
    return torch.cat([_moments(inputs), torch.stack([known.double().mean(1), bends.double()])])


def describe_angles(inputs: Tensor, pooled: Tensor) -> Tensor:
    """One silo's (4, columns): three moments of the known values' angles, and the share of known values.

    A value's angle is the arctangent of its standard score in the `pooled` result of `describe`. Angles are bounded,
    so a few extreme values cannot decide their moments.
    """
    (mean, spread, _), known = _shape(pooled), inputs != 0
    angles = torch.where(known, ((inputs - mean[:, None]) / spread[:, None]).atan(), 0.0)
    return torch.cat([_moments(angles), known.double().mean(1)[None]])


def knots_of(pooled: Tensor, angles: Tensor) -> Tensor:
    """(5, columns) estimates of the `QUANTILES`, from the pooled results of `describe` and `describe_angles`.

    A normal column's angles are skewed as a log-normal would be, and given the mean and spread that were found. So
    every knot comes from sums over all patients who have a value, and none is a patient's own.
    """
    (mean, spread, _), (mean_angle, spread_of_angles, skew) = _shape(pooled), _shape(angles)
    # A log-normal's coefficient of variation t solves t³ + 3t = skew.
    variation = 2 * ((skew / 2).asinh() / 3).sinh()
    sigma = variation.square().log1p().sqrt() * variation.sign()
    scores = torch.where(variation.abs() > 1e-8, (sigma * _NORMAL - sigma.square() / 2).expm1() / variation, _NORMAL)
    return mean + spread * (mean_angle + spread_of_angles * scores).clamp(-_WIDEST_ANGLE, _WIDEST_ANGLE).tan()


def shares_below(inputs: Tensor, knots: Tensor) -> Tensor:
    """One silo's (6, columns): the share of its patients with a known value below each knot, and with any."""
    limits = torch.nn.functional.pad(knots, (0, 0, 0, 1), value=torch.inf)
    return ((inputs != 0) & (inputs < limits[..., None])).double().mean(-1)


def well_apart(knots: Tensor, below: Tensor) -> Tensor:
    """The knots, each moved onto a neighbour if it would set a few patients apart. `below` counts `shares_below`.

    Sums over a ramp, or over a tail beyond the ramps, would be those patients' records.
    """

    def few(count: Tensor) -> Tensor:
        return (count > 0.5) & (count < FEWEST_PATIENTS - 0.5)

    kept, passed, last = [], torch.zeros_like(below[0]), torch.full_like(below[0], torch.nan)
    for knot, count in zip(knots, below[:-1], strict=True):
        stays = ~(few(count - passed) | few(below[-1] - count))
        passed, last = torch.where(stays, count, passed), torch.where(stays, knot, last)
        kept.append(last)
    found = torch.stack(kept)
    return torch.where(found.isnan(), torch.where(found.isnan(), knots[-1], found).amin(0), found)


def _moments(values: Tensor) -> Tensor:
    return torch.stack([values.pow(power).mean(1) for power in (1, 2, 3)])


def _shape(pooled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The known values' mean, standard deviation and skewness, from three moments and the share of known values."""
    mean, second, third = pooled[:3] / pooled[3].clamp(min=1e-300)
    spread = (second - mean.square()).clamp(min=1e-100).sqrt()
    return mean, spread, (third - 3 * mean * second + 2 * mean.pow(3)) / spread.pow(3)


@dataclass(frozen=True, eq=False)
class Terms:
    description: Tensor
    """(9, columns): three moments, the share of patients in whose silo the column bends, and the knots times that."""

    @staticmethod
    def of(pooled: Tensor, knots: Tensor) -> "Terms":
        """The terms with these knots, for the `pooled` result of `describe`."""
        return Terms(torch.cat([pooled[:3], pooled[4:], torch.where(pooled[4] > 0, pooled[4] * knots, 0.0)]))

    @cached_property
    def knots(self) -> Tensor:
        return self.description[4:] / self.description[3].clamp(min=1e-300)

    @cached_property
    def bending(self) -> Tensor:
        """The positions of the columns with ramps. Where only other repeats of a batch need them, they are all 0."""
        return torch.from_numpy(np.flatnonzero(of_all_repeats(self.description[3] > 0).any(0)))

    @property
    def columns(self) -> int:
        return self.description.shape[1]

    @property
    def count(self) -> int:
        return self.columns + RAMPS * len(self.bending)

    def model(self, plain: ConvexModel) -> ConvexModel:
        return plain.with_terms(self.count, lambda rows: self._of(plain.inputs(rows)))

    def uncrossed(self, hessian: Tensor) -> Tensor:
        """Return a Hessian of these terms that has no sum over a ramp crossed with another column.

        Such a cell often holds one patient. Here a ramp meets other columns only through its regression on its own
        column. The rest of its curvature is raised until Newton's steps are sure to converge, and they end at the
        same coefficients, since the gradient is exact.
        """
        terms = torch.arange(len(hessian)) % (1 + self.count)
        # Block 0 has the linear terms, and block k the ramps of the k-th column that bends.
        blocks = ((terms - 1 - self.columns) // RAMPS + 1).clamp(min=0)
        identity, regressions = torch.eye(len(hessian), dtype=hessian.dtype), torch.zeros_like(hessian)
        for block, column in enumerate(self.bending.tolist(), 1):
            line, ramps = ((terms == 0) | (terms == 1 + column)).nonzero(), (blocks == block).nonzero().T
            regressions[line, ramps] = torch.linalg.pinv(hessian[line, line.T], hermitian=True) @ hessian[line, ramps]
        rest = (identity - regressions).T @ hessian @ (identity - regressions)
        kept, bent = rest * (blocks[:, None] == blocks), (blocks > 0).nonzero()
        if len(bent):
            relative = torch.linalg.pinv(kept[bent, bent.T], rtol=1e-8, hermitian=True) @ rest[bent, bent.T]
            kept[bent, bent.T] *= torch.linalg.eigvals(relative).real.max().clamp(min=1)
        return (identity + regressions).T @ kept @ (identity + regressions)

    def _of(self, inputs: Tensor) -> Tensor:
        knots = self.knots[:, self.bending].T[..., None]
        widths = knots.diff(dim=1)
        ramps = ((inputs[self.bending, None] - knots[:, :-1]) / widths.clamp(min=1e-300)).clamp(0, 1)
        centres = 1 - (QUANTILES[1:] + QUANTILES[:-1])[:, None] / 2
        ramps = (ramps - centres) * (widths > 1e-9 * (knots[:, -1:] - knots[:, :1]))
        return torch.cat([(inputs - self.description[0, :, None]) * self._factors()[:, None], ramps.flatten(0, 1)])

    def _factors(self) -> Tensor:
        """1 over SD · √(4 + skew²). That leaves an indicator as it is, and divides a symmetric column by two SDs."""
        mean, second, third = self.description[:3]
        variance = second - mean.square()
        varies = variance > 1e-10 * second
        skewed = (third - 3 * mean * second + 2 * mean.pow(3)) / variance
        return torch.where(varies, (4 * variance + skewed.square()).rsqrt(), 0.0)
