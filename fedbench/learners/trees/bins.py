"""Bins of about equal counts, found from sums alone, so that a federation gets those of its pooled rows.

Two exchanges find each column's mean and spread, which lay out a first grid. In each further one, the silos count their
values in the grid's cells, and the grid moves to the quantiles of those counts. So the bins follow a column's unit and
offset, and a value a billion spreads from the rest does not coarsen them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedbench.utils.batching import batched
from fedbench.utils.jit import kernel

BINS = 64
"""At most. One more holds the unknown values."""
CELLS, COUNTINGS = 128, 5
EXCHANGES = 2 + COUNTINGS
# In standard deviations. It is lopsided, so that no edge falls on a value as round as the mean.
_FIRST_GRID = torch.sinh(torch.linspace(-8.03, 8.1, CELLS + 1, dtype=torch.float64)) / 2


def survey(values: Tensor, earlier: Sequence[Tensor]) -> Tensor:
    """The answer of a silo with these (rows, columns) values, in the exchange that follows the `earlier` sums."""
    if not earlier:
        return torch.stack([(~values.isnan()).sum(0), values.nansum(0), values.abs().nansum(0)])
    if len(earlier) == 1:
        means, sizes = _centres(earlier[0])
        return ((values - means) / sizes).square().nansum(0)
    return _counts(values, _grid(earlier))


def cuts_of(sums: Tensor, columns: int) -> Tensor:
    """(columns, BINS − 1) rising borders, padded with infinity, from all exchanges' sums end to end."""
    earlier = sums.split([3 * columns, columns, *[columns * CELLS] * COUNTINGS])
    return _cuts(_grid(earlier[:-1]), earlier[-1].reshape(columns, CELLS))


def _centres(sums: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean, and its mean size, in units of which the squares of any finite values are finite."""
    known, total, size = sums.reshape(3, -1)
    return total / known.clamp(min=1), torch.where(size > 0, size / known, 1.0)


def _grid(earlier: Sequence[Tensor]) -> Tensor:
    means, sizes = _centres(earlier[0])
    spreads = (earlier[1] / earlier[0].reshape(3, -1)[0].clamp(min=1)).sqrt().clamp(min=1e-12) * sizes
    grid = means[:, None] + spreads[:, None] * _FIRST_GRID
    for counts in earlier[2:]:
        grid = _at_quantiles(grid, counts.reshape(-1, CELLS))
    return grid


@batched
@kernel
def _counts(values: np.ndarray, grids: np.ndarray) -> np.ndarray:
    counts = np.zeros((max(len(values), len(grids)), values.shape[2], CELLS))
    for r in range(len(counts)):
        for column in range(values.shape[2]):
            inner = grids[r % len(grids), column, 1:-1]
            for value in values[r % len(values), :, column]:
                if not np.isnan(value):
                    counts[r, column, np.searchsorted(inner, value)] += 1
    return counts


@batched
@kernel
def _at_quantiles(grids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Grids with about as many values in each cell, if those are spread evenly within the old cells."""
    moved = np.empty((max(len(grids), len(counts)), *grids.shape[1:]))
    for r in range(len(moved)):
        for column in range(grids.shape[1]):
            grid, own, edges = grids[r % len(grids), column], counts[r % len(counts), column], moved[r, column]
            filled = np.nonzero(own)[0]
            if len(filled) == 0:
                edges[:] = grid
                continue
            # The root tempers a value that many patients share, which no further edge could split.
            shares = np.sqrt(own[filled]) if len(filled) < CELLS // 4 else own[filled]
            ends, cell = np.cumsum(shares), 0
            for edge in range(CELLS + 1):
                wanted = ends[-1] * edge / CELLS
                while cell < len(filled) - 1 and ends[cell] < wanted:
                    cell += 1
                low, high = grid[filled[cell]], grid[filled[cell] + 1]
                edges[edge] = high - (high - low) * (ends[cell] - wanted) / shares[cell]
    return moved


@batched
@kernel
def _cuts(grids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A bin ends before the cell that would overfill it, midway between the two filled cells."""
    cuts = np.full((max(len(grids), len(counts)), grids.shape[1], BINS - 1), np.inf)
    for r in range(len(cuts)):
        for column in range(grids.shape[1]):
            grid, own = grids[r % len(grids), column], counts[r % len(counts), column]
            # Two neighbours together overfill a bin, so the last room is always enough.
            for room in np.array([1.15, 1.3, 1.5, 2.1]) * own.sum() / BINS:
                held, last, found = 0.0, 0, [0.0][:0]
                for cell in np.nonzero(own)[0]:
                    if held and held + own[cell] > room:
                        found.append((grid[last + 1] + grid[cell]) / 2)
                        held = 0.0
                    held, last = held + own[cell], int(cell)
                if len(found) < BINS:
                    cuts[r, column, : len(found)] = np.array(found)
                    break
    return cuts


@batched
@kernel
def binned(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """(rows, columns): each value's bin, or `BINS` where it is unknown."""
    bins = np.empty((max(len(values), len(cuts)), *values.shape[1:]), np.uint8)
    for r in range(len(bins)):
        for column in range(values.shape[2]):
            borders = cuts[r % len(cuts), column]
            for row, value in enumerate(values[r % len(values), :, column]):
                bins[r, row, column] = BINS if np.isnan(value) else np.searchsorted(borders, value)
    return bins
