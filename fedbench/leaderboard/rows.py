"""The rows of a board: each entry's method, and each distinct reference once."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedbench.engine.evaluation import CALCULATOR
from fedbench.engine.scores import CENTRALIZED, FILED, LOCAL, LOCAL_TUNED, POOLED, Scores, Series
from fedbench.leaderboard.entries import Entry
from fedbench.models.choice import NO_ENCODER, OWN, slug
from fedbench.models.lora import LORA
from fedbench.running.manifest import REFERENCES, Manifest, StatedModel

STANDARD, OPEN, ADAPTERS = DIVISIONS = "standard", "open", "adapters"


@dataclass(frozen=True, eq=False)
class Row:
    """A method or a reference. `scores` holds its series and the references that it is compared with."""

    name: str
    series: Series
    scores: Scores
    entry: Entry

    @property
    def division(self) -> str:
        manifest = self.entry.run.manifest
        if manifest.model and manifest.model.kind == LORA and manifest.model.is_built_in:
            return ADAPTERS
        return OPEN if manifest.is_open else STANDARD

    @property
    def method(self) -> Manifest | None:
        """The method's manifest, or None for a reference."""
        return self.entry.run.manifest if self.series.arm == "federated" else None

    @property
    def family(self) -> tuple[str, str | None]:
        """What the rows of one method share, whatever their settings, channel and model."""
        if self.method is None:
            return self.series.method, None
        return self.method.method, None if self.method.built_in else self.method.hashes.get("method")

    @property
    def ranked(self) -> bool:
        """Fixed calculators and ceilings are shown in their place, without a rank."""
        return self.series.arm != "untrained" and not (self.method and CALCULATOR in self.method.details)

    def of(self, metric: str, series: Series | None = None) -> np.ndarray:
        """(repeats, silos). A series that was not run is undefined throughout."""
        if series is not None and series not in self.scores.values:
            return np.full_like(self.of(metric), np.nan)
        return self.scores.of(series or self.series, metric)


def model_name(model: StatedModel) -> str:
    """Return what a row's name ends in: its model and its encoder, where they are not the benchmark's own."""
    encoder = (
        "raw" if model.encoder == NO_ENCODER else model.encoder and slug(Path(model.encoder.rpartition("@")[0]).name)
    )
    return "-".join(filter(None, [None if model.kind == OWN else model.name, encoder]))


def rows_of(entries: Sequence[Entry], metrics: tuple[str, ...]) -> Iterator[Row]:
    silos = entries[0].run.scores.silos if entries else ()
    aligned = [(entry, entry.run.scores.arranged(silos, metrics)) for entry in entries]
    shared: dict[str | None, dict[Series, np.ndarray]] = defaultdict(dict)
    for entry, scores in aligned:
        if home := entry.run.manifest.references_entry:
            shared[home] |= {series: part for series, part in scores.values.items() if series.is_reference}
    # These are of no model of the board's, so every row is compared with them.
    filed = {series: part for series, part in shared[REFERENCES].items() if series in FILED}
    shown: list[Row] = []
    for entry, own in aligned:
        manifest = entry.run.manifest
        scores = dataclasses.replace(own, values={**filed, **shared[manifest.references_entry], **own.values})
        for series in own.values:
            if series.arm == "federated":
                yield Row(entry.name, series, scores, entry)
            elif series.is_reference:
                suffix = f" (features of {entry.name})" if manifest.own_features and series.arm != "untrained" else ""
                # On tables, the other references are the same whatever the model is.
                modelled = series in (LOCAL, CENTRALIZED) or (series in POOLED and LOCAL_TUNED not in own.values)
                if manifest.model and len(entries) > 1 and modelled:
                    suffix += f" ({model_name(manifest.model)})"
                row = Row(series.method + suffix, series, scores, entry)
                if not any(_same(row, other, metrics[0]) for other in shown):
                    shown.append(row)
                    yield row


def _same(row: Row, other: Row, metric: str) -> bool:
    # Where no paper's recipe binds it, `local` is itself the tuned model.
    alike = row.series == other.series or (row.series, other.series) == (LOCAL_TUNED, LOCAL)
    return (
        alike
        and row.division == other.division
        and np.allclose(row.of(metric), other.of(metric), atol=0, equal_nan=True)
    )
