"""A site's patients as counts, means and variances. There is no median or extreme, which would be one patient's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench.columns import Column, as_numbers


@dataclass(frozen=True)
class Profile:
    """One column, in some patients."""

    patients: int
    known: int
    means: tuple[float, ...]
    """Among the known: a number's mean, or each level's share. Where none is known, they are 0."""
    variance: float
    """Among the known, over their count. For levels, it is summed over their indicators."""


def describe(frame: pd.DataFrame, columns: Sequence[Column]) -> list[Profile]:
    profiles = []
    for column, values in zip(columns, as_numbers(frame, tuple(columns)).T, strict=True):
        known = values[~np.isnan(values), None]
        coded = (known == np.arange(len(column.levels))).astype(float) if column.levels else known
        means, variance = (coded.mean(0), coded.var(0).sum()) if len(known) else (np.zeros(coded.shape[1]), 0.0)
        profiles.append(Profile(len(frame), len(known), tuple(means.tolist()), float(variance)))
    return profiles


def packed(profiles: Sequence[Profile]) -> Tensor:
    numbers = [number for one in profiles for number in (one.patients, one.known, one.variance, *one.means)]
    return torch.tensor(numbers, dtype=torch.float64)


def unpacked(numbers: Tensor, columns: Sequence[Column]) -> list[Profile]:
    parts = (part.tolist() for part in numbers.split([3 + max(len(column.levels), 1) for column in columns]))
    return [Profile(int(patients), int(known), tuple(means), variance) for patients, known, variance, *means in parts]


def pooled(sites: Sequence[Profile]) -> Profile:
    known, means = np.array([site.known for site in sites]), np.array([site.means for site in sites])
    shares = known / max(known.sum(), 1)
    mean = shares @ means
    variance = shares @ ([site.variance for site in sites] + np.square(means - mean).sum(1))
    return Profile(sum(site.patients for site in sites), int(known.sum()), tuple(mean.tolist()), float(variance))


def share_between(sites: Sequence[Profile]) -> float:
    """Hays's ω²: the share of the column's variance that lies between the sites. NaN unless two sites have it."""
    whole, groups = pooled(sites), sum(site.known > 0 for site in sites)
    if not 1 < groups < whole.known or not whole.variance:
        return np.nan
    total, within = whole.known * whole.variance, sum(site.known * site.variance for site in sites)
    noise = within / (whole.known - groups)
    return max((total - within - (groups - 1) * noise) / (total + noise), 0.0)
