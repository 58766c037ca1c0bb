"""Any table's columns as the numbers that a linear model takes."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fedbench.columns import Column
from fedbench.datasets.tabular import TabularDataset
from fedbench.utils.errors import FedbenchError


@dataclass(frozen=True)
class Indicators:
    """Numbers as they are, an indicator for each level after the first, and one for unknown.

    An unknown number is 0 beside its indicator. The learner puts the training mean in its place.
    """

    columns: tuple[Column, ...]

    @staticmethod
    def of_all(dataset: TabularDataset) -> "Indicators":
        """Return the indicators of every column. One that a silo lacks is unknown there."""
        known = set.intersection(*(set(frame.columns[frame.notna().all()]) for frame in dataset.values()))
        columns = (dataclasses.replace(one, may_be_unknown=one.name not in known) for one in dataset.all_columns)
        return Indicators(tuple(columns))

    def __call__(self, patient: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = []
        for column in self.columns:
            value = patient[column.name]
            if column.kind == "numeric":
                values.append(value.nan_to_num(0.0))
            values += [value == code for code in range(1, len(column.levels))]
            if column.may_be_unknown:
                values.append(value.isnan())
        return dict(zip(self.names, values, strict=True))

    @property
    def names(self) -> list[str]:
        names = []
        for column in self.columns:
            if column.kind == "numeric":
                names.append(column.name)
            names += [f"{column.name} = {level}" for level in column.levels[1:]]
            if column.may_be_unknown:
                names.append(f"{column.name} unknown")
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise FedbenchError(f"The column {twice[0]!r} has the name of another column's indicator. Rename it.")
        return names

    @property
    def flags(self) -> tuple[tuple[int, int], ...]:
        """The positions of each number that may be unknown, and of its indicator."""
        position = {name: number for number, name in enumerate(self.names)}
        numbers = [column.name for column in self.columns if column.kind == "numeric" and column.may_be_unknown]
        return tuple((position[name], position[f"{name} unknown"]) for name in numbers)


def unknown_anywhere(columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """Return the columns as silos have them that may each lack one."""
    return tuple(dataclasses.replace(column, may_be_unknown=True) for column in columns)
