"""A schema declares what a table must become: fields to read and steps to take, in order."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

from fedbench.columns import Column
from fedbench.reading.cells import Reader, key_of
from fedbench.reading.ledger import KeptRows

Step = Callable[[KeptRows], None]
Several = Literal["refuse", "highest", "first"]


@dataclass(frozen=True)
class Field:
    """Something to read from a file. It is read from the rows that the steps before it have kept."""

    name: str
    read: Reader
    headers: tuple[str, ...] = ()
    """The field's usual headers besides its name, where `*` stands for any text. Case and punctuation do not count."""
    units: Mapping[str, float] = field(default_factory=dict)
    """What may follow a header or a number, with the factor to the schema's unit, which comes first."""
    levels: tuple[str, ...] = ()
    ordered: bool = False
    several: Several = "refuse"
    """The rule for several columns: take the highest value, or the first known in the order of `headers`."""
    lenient: bool = False
    """Whether a few unreadable cells only drop their patients. Otherwise one stops the file."""

    @classmethod
    def of(cls, column: Column, read: Reader, *headers: str, several: Several = "refuse") -> Self:
        """The field that fills a dataset's column."""
        return cls(column.name, read, headers, levels=column.levels, ordered=column.kind == "ordinal", several=several)

    @cached_property
    def factors(self) -> dict[str, float]:
        return {key_of(unit): factor for unit, factor in self.units.items()}

    @cached_property
    def patterns(self) -> list[re.Pattern[str]]:
        """A pattern for each header, over `key_of` a header, that captures its unit and one from a row of units."""
        names = [".*".join(map(key_of, header.split("*"))) for header in (*self.headers, self.name)]
        unit = f"({'|'.join(sorted(self.factors, key=len, reverse=True))})?"
        return [re.compile(f"{name}(?:in)?{unit}{unit}") for name in names]

    def match(self, key: str) -> tuple[int, float] | None:
        """The rank among `headers` and the unit's factor, if `key` is of one of this field's headers."""
        for rank, pattern in enumerate(self.patterns):
            if found := pattern.fullmatch(key):
                factors = {self.factors[unit] for unit in found.groups() if unit} or {1.0}
                if len(factors) == 1:
                    return rank, factors.pop()
        return None


@dataclass(frozen=True)
class Schema:
    name: str
    plan: tuple[Field | Step, ...]
    needs: tuple[tuple[str, ...], ...]
    """The file must have at least one field of each group. Other fields are unknown where it lacks them."""
    output: tuple[str, ...]
    whole_numbers: tuple[str, ...] = ()
    """Output columns that are never unknown, and are returned as integers."""
    alternatives: tuple[str, ...] = ()
    """Fields that say the same thing. A mapping that names one sets the others aside."""
    every_row: bool = False
    """Whether the report also accounts for rows in which every cell is empty."""

    @cached_property
    def fields(self) -> dict[str, Field]:
        return {item.name: item for item in self.plan if isinstance(item, Field)}
