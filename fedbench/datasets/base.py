"""What every dataset has: a card, and named silos."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class SiloCard:
    """Where one silo's patients come from."""

    title: str
    facts: Mapping[str, str] = field(default_factory=dict)
    """Short labelled facts, such as study, country, years and source."""
    notes: tuple[str, ...] = ()
    """Exclusions and quirks, a sentence each."""


@dataclass(frozen=True)
class Card:
    """A dataset's description. It can be read without the data."""

    name: str
    title: str
    summary: str
    source: str
    terms: str
    silos: Mapping[str, SiloCard]
    notes: tuple[str, ...] = ()
    synthetic: bool = False
    joined: Mapping[str, SiloCard] = field(default_factory=dict)
    """The silos of its benchmark that are made of several of its own."""


class Dataset(Protocol):
    @property
    def card(self) -> Card: ...

    def summary(self) -> pd.DataFrame:
        """One row per silo, indexed by its name, with counts such as `patients` and `positive`."""
        ...

    def digest(self) -> str:
        """A sha256 of the content, which does not depend on file formats or on the order of silos."""
        ...
