"""The user's columns that hold the outcome, and how they spell it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fedbench import outcomes
from fedbench.columns import LABEL
from fedbench.reading.cells import tidy
from fedbench.reading.mapping import value_key
from fedbench.utils.errors import FedbenchError

if TYPE_CHECKING:
    from fedbench.outcomes.base import Outcome

KINDS = ("binary", "classes", "counts", "labels", "number", "survival")


def code_of(word: str) -> str:
    """One key for `Mild` and `mild`, or `1` and `1.0`."""
    return value_key(tidy(word))


@dataclass(frozen=True)
class FlagWords:
    """The words of a column that holds 0 or 1."""

    positive: tuple[str, ...]
    negative: tuple[str, ...]

    def __post_init__(self) -> None:
        if both := set(map(tidy, self.positive)) & set(map(tidy, self.negative)):
            raise FedbenchError(f"{min(both)!r} is listed as both positive and negative.")


@dataclass(frozen=True)
class OutcomeColumns:
    kind: str
    headers: tuple[str, ...]
    """The label, the labels, or the time and the event."""
    codings: Mapping[str, FlagWords] = field(default_factory=dict)
    """By header."""
    classes: tuple[str, ...] = ()
    start: str | None = None
    """The column of the number or date from which a survival time counts."""
    outcome: "Outcome | None" = field(init=False)
    """None is binary, which spares loading torch."""

    def __post_init__(self) -> None:
        if len(set(map(code_of, self.classes))) < len(self.classes):
            raise FedbenchError(f"The classes {list(self.classes)} name one twice, in the same or another spelling.")
        object.__setattr__(self, "outcome", self._outcome())

    def _outcome(self) -> "Outcome | None":
        if self.kind == "classes":
            return outcomes.Classes(self.classes)
        if self.kind == "labels":
            return outcomes.Labels(self.headers)
        if self.kind == "survival":
            return outcomes.Survival(*self.headers)
        if self.kind == "counts":
            return outcomes.Counts()
        return outcomes.Number() if self.kind == "number" else None

    @property
    def names(self) -> tuple[str, ...]:
        """What the dataset's frames call each of `headers`."""
        return self.headers if self.kind in ("labels", "survival") else (LABEL,) * len(self.headers)

    @property
    def measured(self) -> dict[str, str]:
        """The name and header of the column that holds a number or a time, if there is one."""
        return {self.names[0]: self.headers[0]} if self.kind in ("counts", "number", "survival") else {}

    def sentence(self) -> str:
        first = self.headers[0]
        ones = [f"{header} is {' or '.join(coding.positive)}" for header, coding in self.codings.items()]
        if self.kind == "binary":
            return f"The label is 1 where {ones[0]}."
        if self.kind == "labels":
            return f"The labels are 1 where {'; '.join(ones)}."
        if self.kind == "survival":
            first = f"from {self.start} to {first}" if self.start else first
            return f"The time is {first}. It ends in the event where {ones[0]}, and is otherwise censored."
        if self.kind == "classes":
            return f"The label is the class in {first}: {', '.join(self.classes)}."
        return f"The label is the {'count' if self.kind == 'counts' else 'number'} in {first}."


UNREAD = OutcomeColumns("binary", ())
"""Stands in for an outcome that was refused, so that the features can still be checked."""
