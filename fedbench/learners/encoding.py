"""Turns the columns of a federation's members into a network's inputs, by what training rows show.

| kind | inputs |
|---|---|
| numeric | the standardized value |
| ordinal | a centred step for each level after the first |
| categorical | a centred indicator for each level |

Every column also has a flag for unknown. An unknown value, or a column that a member lacks, takes the training mean and
raises the flag. An input that was constant in training stays 0, so a category first seen at test time counts as the
average one.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedbench.learners.rows import TableRows
from fedbench.learners.standardized import CONSTANT
from fedbench.utils.batching import batched, of_all_repeats
from fedbench.utils.errors import FedbenchError
from fedbench.utils.jit import kernel

FEWEST_VALUES = 3
"""The mean and the spread of fewer known values would be those values."""


class Declared(Protocol):
    """A column, as its dataset declares it."""

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str: ...

    @property
    def levels(self) -> tuple[str, ...]: ...


@dataclass(frozen=True, eq=False)
class Encoding:
    """The coding of a table's columns as a network's inputs.

    In each column a patient fills one slot: a level's, or the last one if unknown. Numbers have a single level.
    """

    names: tuple[str, ...]
    plan: Tensor
    """(columns, 3): the column's position in the table, its first slot, and its levels, or 0 if it is numeric."""
    centres: Tensor
    """(columns,) training means. A number fills its slot with its distance from the mean, and a level with 1."""
    basis: Tensor
    """(slots, inputs): what a filled slot adds to the inputs."""

    @property
    def width(self) -> int:
        return self.basis.shape[1]

    @cached_property
    def spans(self) -> Tensor:
        """(slots, 2): the range of inputs outside which a slot's row of `basis` is 0 in every repeat."""
        used = np.asarray(of_all_repeats(self.basis).any(0))
        ends = np.where(used.any(1), self.width - used[:, ::-1].argmax(1), 0)
        return torch.from_numpy(np.stack([used.argmax(1), ends], 1))

    def tables(self, rows: TableRows) -> tuple[Tensor, ...]:
        """The first arguments of the compiled network."""
        return rows.table, self.plan, self.centres, self.basis, self.spans

    def only(self, columns: Collection[str]) -> "Encoding":
        """Return an encoding with the same inputs, in which every other column stays at its training mean."""
        kept = torch.tensor([name in columns for name in self.names])
        names = tuple(name for name in self.names if name in columns)
        return Encoding(names, self.plan[kept], self.centres[kept.nonzero()[:, 0]], self.basis)

    def without_flags(self, columns: Collection[str], ordinal: Collection[str]) -> "Encoding":
        """Return this encoding without the inputs that say whether these columns are unknown."""
        kept = []
        for name, levels in zip(self.names, self.plan[:, 2].tolist(), strict=True):
            kept += [True] * max(levels - (name in ordinal), 1 - bool(levels)) + [name not in columns]
        return Encoding(self.names, self.plan, self.centres, self.basis[:, torch.tensor(kept)])

    def inputs(self, values: Tensor) -> Tensor:
        """(patients, inputs) from rows of the table, on their device."""
        position, first, levels = self.plan.to(values.device).T
        values = values[:, position]
        known, numeric = ~values.isnan(), levels == 0
        slots = first + torch.where(known, torch.where(numeric, 0, values), levels.clamp(min=1)).long()
        amounts = torch.where(known & numeric, values - self.centres.to(values.device), 1.0)
        basis = self.basis.to(values.device)
        return amounts.new_zeros(len(values), len(basis)).scatter_add(1, slots, amounts) @ basis


def survey(columns: Sequence[Declared], rows: TableRows) -> Tensor:
    """(columns, 4 + most levels) sums: members that have the column, known values, Σx, Σx², and each level's count."""
    return _tally(rows.table, rows.index, np.array([len(column.levels) for column in columns]))


def scatter(rows: TableRows, summed: Tensor) -> Tensor:
    """(columns,) summed squares of the distances from the means in a `summed` survey, in the units of `_unit`.

    A column with too few known values gets 0, and so counts as constant.
    """
    squares = ((rows.x - _means(summed)) / _unit(summed)).nan_to_num(0.0).square().sum(0)
    return torch.where(summed[:, 1] < FEWEST_VALUES, 0.0, squares)


def without_few_values(summed: Tensor, scattered: Tensor | None) -> Tensor:
    """The `summed` survey, with 0 for the sums over too few known values. No encoding reads those."""
    unread = (summed[:, 1] < FEWEST_VALUES) & (_spreads(summed, scattered) == 0)
    return torch.cat([summed[:, :2], torch.where(unread[:, None], 0.0, summed[:, 2:4]), summed[:, 4:]], 1)


def rough_shares(counts: Tensor, least: int) -> Tensor:
    """Return the shares along the last axis, of counts that are rounded to powers of 2. Small ones are all alike."""
    rounded = counts.clamp(min=least + 1).log2().round().exp2() * (counts > 0)
    return rounded / rounded.sum(-1, keepdim=True).clamp(min=1)


def coarsened(
    summed: Tensor, scattered: Tensor | None, patients: int, least: int, every_column: bool
) -> tuple[Tensor, Tensor]:
    """Return the survey and scatter with only rough figures of the columns that have a small count, or of all.

    They only centre and scale the inputs. It is kept which levels occur, and whether any value is unknown.
    """
    spreads, summed = _spreads(summed, scattered), without_few_values(summed, scattered)
    known, means = summed[:, 1], _means(summed)
    is_flag = torch.isclose(spreads.square(), means * (1 - means)) & (spreads > 0)
    sides = (torch.stack([means, 1 - means], 1) * (known * is_flag)[:, None]).round()
    counts = torch.cat([torch.stack([known, patients - known], 1), sides, summed[:, 4:]], 1)
    rough = (((counts > 0) & (counts < least)).any(1) | every_column) & (known > 0)
    known = torch.full_like(known, patients).where(known == patients, patients / 2)
    spreads = torch.where(is_flag, 0.5, spreads.log2().round().exp2())
    means = torch.where(spreads > 0, (4 * means / spreads).round() * spreads / 4, means)
    means = torch.where(is_flag, rough_shares(sides, least)[:, 0], means)
    squares = (spreads.square() + means.square()) * known if scattered is None else 0 * known
    figures = torch.stack([summed[:, 0], known, means * known, squares], 1)
    found = torch.cat([figures, rough_shares(summed[:, 4:], least) * known[:, None]], 1)
    scatter = known * (spreads / _unit(found)).square()
    return found.where(rough[:, None], summed), scatter if scattered is None else scatter.where(rough, scattered)


def _means(summed: Tensor) -> Tensor:
    return summed[:, 2] / summed[:, 1].clamp(min=1)


def _unit(summed: Tensor) -> Tensor:
    """Keeps the square of a huge value finite."""
    return _means(summed).abs().clamp(min=1)


def _spreads(summed: Tensor, scattered: Tensor | None) -> Tensor:
    """Each column's standard deviation, or 0 where that is only what rounding left of a constant column."""
    means, known = _means(summed), summed[:, 1].clamp(min=1)
    if scattered is None:
        variances = summed[:, 3] / known - means * means
        return torch.where(variances > 1e-11 * means * means, variances, 0.0).sqrt()
    spreads = (scattered / known).sqrt() * _unit(summed)
    return torch.where(spreads > CONSTANT * means.abs(), spreads, 0.0)


def encoding_of(
    columns: Sequence[Declared], summed: Tensor, fewest: Tensor, patients: int, scattered: Tensor | None = None
) -> Encoding:
    """The encoding of the columns that at least `fewest` members have, from their summed surveys and scatters."""
    used = _same_in_all_repeats(summed[:, 0] >= fewest).nonzero()[0].tolist()
    if not used:
        raise FedbenchError(
            "The silos have no column in common, so there is nothing to federate. A silo has a column if some "
            "training patient's value in it is known. Give the silos a shared column, or train each alone."
        )
    plan, slots, inputs = [], 0, 0
    for position in used:
        levels = len(columns[position].levels)
        plan.append((position, slots, levels))
        slots += max(levels, 1) + 1
        inputs += max(levels, 1) + (columns[position].kind != "ordinal" or levels == 0)
    ordinal = np.array([columns[position].kind == "ordinal" for position in used])
    centres, basis = _fit(summed, _spreads(summed, scattered), np.array(plan), ordinal, patients, slots, inputs)
    return Encoding(tuple(columns[position].name for position in used), torch.tensor(plan), centres, basis)


def _same_in_all_repeats(flags: Tensor) -> np.ndarray:
    """Flags that decide a shape. Batched repeats that disagree on them fail here, and are then run one by one."""
    seen = np.unique(of_all_repeats(flags), axis=0)
    if len(seen) > 1:
        raise RuntimeError("a column is known in the training rows of some repeats only")
    return seen[0]


@batched
@kernel
def _tally(tables: np.ndarray, index: np.ndarray, levels: np.ndarray) -> np.ndarray:
    sums = np.zeros((max(len(tables), len(index)), len(levels), 4 + levels.max()))
    for r in range(len(sums)):
        table, total = tables[r % len(tables)], sums[r]
        for row in index[r % len(index)]:
            for column in range(len(levels)):
                value = table[row, column]
                if not np.isnan(value):
                    total[column, 1] += 1
                    total[column, 2] += value
                    total[column, 3] += value * value
                    if 0 <= value < levels[column]:
                        total[column, 4 + int(value)] += 1
        for column in range(len(levels)):
            total[column, 0] = total[column, 1] > 0
    return sums


@batched
@kernel
def _fit(
    sums: np.ndarray, spreads: np.ndarray, plan: np.ndarray, ordinal: np.ndarray, patients: int, slots: int, inputs: int
) -> tuple[np.ndarray, np.ndarray]:
    centres, basis = np.zeros((len(sums), len(plan))), np.zeros((len(sums), slots, inputs))
    for r in range(len(sums)):
        at = 0
        for column in range(len(plan)):
            total, first, levels = sums[r, plan[column, 0]], plan[column, 1], plan[column, 2]
            known, counts = total[1], total[4 : 4 + levels]
            if levels == 0:
                centres[r, column] = total[2] / known
                spread = spreads[r, plan[column, 0]]
                basis[r, first, at] = 1 / spread if spread > 0 else 0.0
                at += 1
            for level in range(1 if ordinal[column] else 0, levels):
                share = (counts[level:].sum() if ordinal[column] else counts[level]) / known
                for held in range(levels):
                    if 0 < share < 1 and (ordinal[column] or counts[held] > 0):
                        basis[r, first + held, at] = (held >= level if ordinal[column] else held == level) - share
                at += 1
            basis[r, first + max(levels, 1), at] = known < patients
            at += 1
    return centres, basis
