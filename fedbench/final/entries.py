"""A table's columns as the numbers that a regression can take, and coefficients restated against other levels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedbench.columns import Column

NUMBER, GAP = -1, -2


@dataclass(frozen=True)
class NamedLevels(Column):
    """A category of a formula, which names each level's term itself. The first level is the reference."""

    names: tuple[str, ...] = ()


def level_name(column: Column, level: str) -> str:
    if isinstance(column, NamedLevels):
        return column.names[column.levels.index(level)]
    return f"{column.name} = {level}"


def gap_name(column: Column) -> str:
    return f"{column.name} unknown"


@dataclass(frozen=True)
class Entries:
    """The entries of each column: its number or an indicator for every level, and then an indicator for its gaps."""

    columns: tuple[Column, ...]

    @cached_property
    def column(self) -> np.ndarray:
        """The position of each entry's column."""
        return np.repeat(np.arange(len(self.columns)), [max(len(one.levels), 1) + 1 for one in self.columns])

    @cached_property
    def level(self) -> np.ndarray:
        """The position of each entry's level, or else `NUMBER` or `GAP`."""
        return np.array([code for one in self.columns for code in (*(range(len(one.levels)) or [NUMBER]), GAP)], int)

    @cached_property
    def names(self) -> list[str]:
        own = ([level_name(one, level) for level in one.levels] or [one.name] for one in self.columns)
        return [name for one, names in zip(self.columns, own, strict=True) for name in (*names, gap_name(one))]

    @cached_property
    def gap(self) -> np.ndarray:
        """The position of the `GAP` entry of each entry's column."""
        return np.flatnonzero(self.level == GAP)[self.column]

    def of_column(self, position: int) -> np.ndarray:
        """Return the positions of a column's number or levels."""
        return np.flatnonzero((self.column == position) & (self.level != GAP))

    def values(self, numbers: np.ndarray) -> np.ndarray:
        """Return (rows, entries) from `as_numbers`' array. A gap is NaN, except in its own indicator."""
        spread = numbers[:, self.column]
        unknown = np.isnan(spread)
        values = np.where((self.level == NUMBER) | unknown, spread, spread == self.level)
        return np.where(self.level == GAP, unknown, values)


def restated(
    columns: Sequence[Column], source: Sequence[str], references: Mapping[str, str], gaps: Sequence[str]
) -> tuple[list[str], np.ndarray]:
    """Return the terms of a model with these reference levels, and the matrix that gives its coefficients.

    The matrix takes an intercept and the coefficients of the terms in `source`, where any other term has 0. `gaps` are
    the indicators of gaps that the model has.
    """
    unit = dict(zip(source, np.eye(1 + len(source))[1:], strict=True))
    nothing, intercept = np.zeros(1 + len(source)), np.eye(1 + len(source))[0]
    terms, rows = [], []
    for column in columns:
        reference = references.get(column.name)
        base = nothing if reference is None else unit.get(level_name(column, reference), nothing)
        own = [level_name(column, level) for level in column.levels if level != reference]
        own = (own if column.levels else [column.name]) + [gap_name(column)] * (gap_name(column) in gaps)
        terms += own
        rows += [unit.get(name, nothing) - base for name in own]
        intercept = intercept + base
    return terms, np.array([intercept, *rows])
