"""Datasets in which each silo is a table with one row per patient."""

import dataclasses
import hashlib
import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedbench.columns import LABEL, Column, as_numbers
from fedbench.datasets.base import Card
from fedbench.utils.errors import unknown_name

if TYPE_CHECKING:
    from fedbench.outcomes.base import Outcome


@dataclass(frozen=True, eq=False, repr=False)
class TabularDataset(Mapping[str, pd.DataFrame]):
    """Maps each silo's name to a frame with its own columns and the outcome's. Row order is part of the data."""

    card: Card
    frames: Mapping[str, pd.DataFrame]
    columns: Mapping[str, tuple[Column, ...]]
    true_risk: Mapping[str, np.ndarray] | None = None
    """Each patient's probability of a positive label, known for generated data only."""
    patient_ids: Mapping[str, np.ndarray] | None = None
    """For each silo, an integer per row that is equal for one patient's rows. Without it, each row is a patient."""
    outcome: "Outcome | None" = None
    """What is predicted. None is a `label` of 0 or 1, which spares loading torch to read a table."""
    left_out: Mapping[str, Mapping[str, int]] | None = None
    """For a user's own tables: how many of each silo's rows were left out, by reason. No silo is the empty name."""
    times: Mapping[str, np.ndarray] | None = None
    """For each silo, a number per row that grows with time, if the benchmark is split by it."""

    def __getitem__(self, silo: str) -> pd.DataFrame:
        if silo not in self.frames:
            raise unknown_name(f"silo of {self.card.name}", silo, self.frames)
        return self.frames[silo]

    def get(self, silo: str, default: Any = None) -> Any:
        return self.frames.get(silo, default)

    def __contains__(self, silo: object) -> bool:
        return silo in self.frames

    def __iter__(self) -> Iterator[str]:
        return iter(self.frames)

    def __len__(self) -> int:
        return len(self.frames)

    def __repr__(self) -> str:
        return f"{self.card.title}\n{self.summary()}"

    def _repr_html_(self) -> str:
        title = html.escape(self.card.title + (" (synthetic data)" if self.card.synthetic else ""))
        table = self.summary().reset_index().to_html(index=False, border=0)
        # The classes stop MathJax from reading a name with dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore"><h4>{title}</h4>{table}</div>'

    def select(self, *silos: str) -> "TabularDataset":
        """Return a dataset of these silos alone, in this order, with their cards."""
        frames = {silo: self[silo] for silo in silos}
        card = dataclasses.replace(self.card, silos={silo: self.card.silos[silo] for silo in silos})
        true_risk = self.true_risk and {silo: self.true_risk[silo] for silo in silos}
        patient_ids = self.patient_ids and {silo: self.patient_ids[silo] for silo in silos}
        columns = {silo: self.columns[silo] for silo in silos}
        left_out = self.left_out and {silo: counts for silo, counts in self.left_out.items() if silo in silos}
        times = self.times and {silo: self.times[silo] for silo in silos}
        return TabularDataset(card, frames, columns, true_risk, patient_ids, self.outcome, left_out, times)

    @property
    def outcome_columns(self) -> tuple[Column, ...]:
        return self.outcome.columns if self.outcome else (Column(LABEL),)

    @property
    def all_columns(self) -> tuple[Column, ...]:
        """The columns that any silo has, in an order that does not depend on the silos'."""
        return tuple(dict.fromkeys(column for silo in sorted(self.frames) for column in self.columns[silo]))

    @cached_property
    def common_columns(self) -> tuple[Column, ...]:
        """The columns that every silo has."""
        shared = set.intersection(*(set(self.columns[silo]) for silo in self.frames))
        return tuple(column for column in self.columns[min(self.frames)] if column in shared)

    def private_columns(self, silo: str) -> tuple[Column, ...]:
        """The columns of `silo` that some other silo lacks."""
        common = set(self.common_columns)
        return tuple(column for column in self.columns[silo] if column not in common)

    def summary(self) -> pd.DataFrame:
        counts = {
            silo: {
                "patients": len(frame),
                **(self.outcome.summary(frame) if self.outcome else {"positive": int(frame[LABEL].sum())}),
                "columns": len(self.columns[silo]),
            }
            for silo, frame in self.frames.items()
        }
        return pd.DataFrame.from_dict(counts, orient="index").rename_axis("silo")

    def digest(self) -> str:
        digest = hashlib.sha256()
        for silo in sorted(self.frames):
            columns = (*self.columns[silo], *self.outcome_columns)
            digest.update(repr((silo, [(column.name, column.levels) for column in columns])).encode())
            values = as_numbers(self.frames[silo], columns)
            # NaN has many bit patterns, so unknown values are hashed as infinity.
            digest.update(np.where(np.isnan(values), np.inf, values).astype("<f8").tobytes())
            if self.patient_ids is not None:
                digest.update(b"patients" + np.asarray(self.patient_ids[silo]).astype("<i8").tobytes())
            if self.times is not None:
                digest.update(b"times" + np.asarray(self.times[silo]).astype("<f8").tobytes())
        return digest.hexdigest()
