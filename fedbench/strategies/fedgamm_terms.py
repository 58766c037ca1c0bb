"""The terms of `fedgamm`: each column on one scale, and four ramps that let a measurement's effect bend."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedbench.batching import of_all_repeats
from fedbench.core import ConvexModel

QUANTILES = torch.tensor([0.05, 0.275, 0.5, 0.725, 0.95], dtype=torch.float64)
RAMPS = len(QUANTILES) - 1
FEWEST_VALUES = 6
"""A column bends if some silo has so many distinct values in it."""
MOST_COLUMNS = 100
"""A wider table stays linear. Ramps would make its Hessians 25 times as large."""


def describe(inputs: Tensor) -> Tensor:
    """One silo's (9, columns): three moments, whether the column bends, and if so its quantiles."""
    moments = torch.stack([inputs.pow(power).mean(1) for power in (1, 2, 3)])
    known = inputs != 0
    ordered = torch.where(known, inputs, torch.inf).sort(1).values
    distinct = 1 + ((ordered[:, 1:] > ordered[:, :-1]) & ordered[:, 1:].isfinite()).sum(1)
    bends = (distinct >= FEWEST_VALUES) & (len(inputs) <= MOST_COLUMNS)
    quantiles = ordered.gather(1, (QUANTILES * (known.sum(1, keepdim=True) - 1).clamp(min=0)).round().long())
    return torch.cat([moments, bends[None].double(), torch.where(bends, quantiles.T, 0.0)])


@dataclass(frozen=True, eq=False)
class Terms:
    description: Tensor
    """The mean of the silos' `describe`."""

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
