"""Rows of a table, held as positions, so that a batch of repeats shares one copy of the table."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from fedbench.utils.batching import differentiated
from fedbench.utils.errors import FedbenchError

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class TableRows:
    table: Tensor
    """(patients, columns) in float64. Unknown values are NaN."""
    index: Tensor
    """(rows,) positions in `table`."""
    labels: Tensor | None = None
    """(rows, ...) targets of the outcome; binary ones are in uint8. Rows to be predicted have none."""
    averaged: Tensor | None = None
    """(rows,), at a site with disclosure rules: those that count in a Hessian at the mean of all rows' outputs."""
    patients: Tensor | None = None
    """(rows,) numbers that are equal for one patient's training rows. Without them, each row is a patient."""
    _kept: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return self.index.shape[0]

    @property
    def x(self) -> Tensor:
        return self.keep("x", lambda: self.table[self.index])

    @property
    def y(self) -> Tensor:
        if (labels := self.labels) is None:
            raise FedbenchError("Rows to be predicted carry no labels.")
        return self.keep("y", labels.double)

    def take(self, positions: Tensor) -> "TableRows":
        """Return the rows at these positions."""
        parts = (None if part is None else part[positions] for part in (self.labels, self.averaged, self.patients))
        return TableRows(self.table, self.index[positions], *parts)

    def alone(self) -> "TableRows":
        """Return these rows without the table that they lie in, which has the test rows too."""
        return self.keep("alone", lambda: replace(self, table=self.x, index=torch.arange(len(self), dtype=torch.int32)))

    def keep(self, key: Any, compute: Callable[[], Value]) -> Value:
        """Compute once what is the same in every arm that these rows take part in."""
        if key not in self._kept:
            # A tensor that was made under `torch.func.grad` must not outlive it.
            if differentiated(self.table):
                return compute()
            self._kept[key] = compute()
        return self._kept[key]
