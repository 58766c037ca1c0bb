"""How far a dataset's sites differ, as shares of variance that lie between them."""

import numpy as np
import torch

from fedbench.columns import as_numbers
from fedbench.datasets.tabular import TabularDataset
from fedbench.outcomes.base import Outcome


def between_sites(dataset: TabularDataset, outcome: Outcome) -> dict[str, float]:
    """The share of the `outcome`'s variance, the mean share of the `columns`', and the share of columns `unshared`.

    An outcome counts by its residuals from the pooled base rate. For survival, those are martingale residuals.
    """
    frames, columns = list(dataset.values()), dataset.all_columns
    sites = np.repeat(np.arange(len(frames)), list(map(len, frames)))
    targets = np.concatenate([outcome.targets(frame) for frame in frames]).astype(float)
    outputs = outcome.base_rate(targets[None]).repeat(len(targets), 0)
    residuals = outcome.slopes(torch.from_numpy(outputs), torch.from_numpy(targets))[0].numpy()
    shares = []
    for column, values in zip(columns, np.concatenate([as_numbers(own, columns) for own in frames]).T, strict=True):
        known = ~np.isnan(values)
        coded = values[known, None] == np.arange(len(column.levels)) if column.levels else values[known, None]
        shares.append(omega_squared(coded.astype(float), sites[known]))
    return {
        "outcome": round(omega_squared(residuals.reshape(len(sites), -1), sites), 6),
        "columns": round(float(np.mean(shares)), 6),
        "unshared": round(1 - len(dataset.common_columns) / len(columns), 6),
    }


@np.errstate(all="ignore")
def omega_squared(values: np.ndarray, sites: np.ndarray) -> float:
    """Hays's ω² of (patients, variables) values. Sampling noise alone leaves it at about 0."""
    groups = [values[sites == site] for site in np.unique(sites)]
    if not 1 < len(groups) < len(values):
        return 0.0
    total, within = values.var(0).sum() * len(values), sum(group.var(0).sum() * len(group) for group in groups)
    noise = within / (len(values) - len(groups))
    share = (total - within - (len(groups) - 1) * noise) / (total + noise)
    return float(share) if share > 0 else 0.0
