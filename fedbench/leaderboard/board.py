"""Ranking methods by paired differences."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedbench.benchmarks.base import Benchmark
from fedbench.benchmarks.scores import CENTRALIZED, LOCAL, Scores, Series
from fedbench.leaderboard.entries import Entry, entry_folders
from fedbench.leaderboard.manifest import Manifest
from fedbench.leaderboard.protocol import Rejected, require_protocol
from fedbench.metrics.averages import av_h, av_w, mean_of_defined
from fedbench.metrics.intervals import Interval

STANDARD, OPEN = "standard", "open"
# On a few test patients these are often undefined or huge, which would swamp a mean.
_BY_MEDIAN = ("calibration_slope", "calibration_intercept")


@dataclass(frozen=True, eq=False)
class Row:
    """A method or a reference. `scores` holds its series and the references that it is compared with."""

    name: str
    series: Series
    scores: Scores
    entry: Entry

    @property
    def division(self) -> str:
        return OPEN if self.entry.run.manifest.own_features else STANDARD

    @property
    def method(self) -> Manifest | None:
        """None for a reference."""
        return self.entry.run.manifest if self.series.arm == "federated" else None

    @property
    def ranked(self) -> bool:
        """Fixed calculators and ceilings are shown in their place, without a rank."""
        return self.series.arm in ("federated", "local", "centralized")

    def of(self, metric: str, series: Series | None = None) -> np.ndarray:
        """(repeats, silos). A series that was not run is undefined throughout."""
        if series is not None and series not in self.scores.values:
            return np.full_like(self.of(metric), np.nan)
        return self.scores.of(series or self.series, metric)

    def free_riding(self, metric: str) -> np.ndarray:
        return self.of(metric, Series(self.series.method, "free-riding"))


class Board:
    def __init__(self, benchmark: Benchmark, entries: Sequence[Entry]) -> None:
        if any(entry.run.manifest.synthetic for entry in entries):
            benchmark = benchmark.marked_synthetic()
        self.benchmark, self.metric = benchmark, benchmark.metrics[0]
        rows = list(_rows(entries, self.metric))
        self._fedavg = next((row for row in rows if row.name == "fedavg"), None)
        # Rounded, so that methods which agree to rounding keep one order on every machine.
        self.rows = sorted(rows, key=lambda row: (row.division == OPEN, -round(self._mean(row), 7), row.name))

    @staticmethod
    def read(benchmark: Benchmark, folder: Path) -> "Board":
        entries = [Entry.read(path) for path in entry_folders(folder)]
        for entry in entries:
            require_protocol(entry.run, benchmark)
            ours, theirs = entry.run.manifest.hashes, entries[0].run.manifest.hashes
            if any(ours.get(key) != theirs.get(key) for key in ("data", "splits")):
                raise Rejected(f"{entry.name} and {entries[0].name} in {folder} were run on different data or splits.")
        return Board(benchmark, entries)

    @property
    def divisions(self) -> dict[str, list[Row]]:
        names = dict.fromkeys(row.division for row in self.rows)
        return {name: [row for row in self.rows if row.division == name] for name in names}

    @property
    def several_silos(self) -> bool:
        return any(len(row.scores.silos) > 1 for row in self.rows)

    def interval(self, by_silo: np.ndarray) -> Interval:
        """Of the mean over silos of (repeats, silos) scores or paired differences."""
        return self.benchmark.uncertainty.interval(av_h(by_silo))

    def per_silo(self, values: np.ndarray, metric: str = "") -> np.ndarray:
        """Each silo's typical value over the repeats."""
        if metric in _BY_MEDIAN:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                return np.nanmedian(values, axis=0)
        return np.array([self.benchmark.uncertainty.estimate(column) for column in values.T])

    def standings(self) -> pd.DataFrame:
        """One row per method, with every figure of the board. Scores run from 0 to 1."""
        records = [record for rows in self.divisions.values() for record in self._division(rows)]
        for name, figures in self.benchmark.published.items():
            main = figures[self.metric]
            record = {"division": STANDARD, "method": name, "status": "published", "mean": main.estimate}
            others = {metric: figure.estimate for metric, figure in figures.items() if metric != self.metric}
            records.append(record | {"mean_low": main.low, "mean_high": main.high} | others)
        frame = pd.DataFrame(records)
        counts = ("rank", "better_than_alone", "silos", "rounds", "bytes", "tuning_bytes")
        frame = frame.astype({name: "Int64" for name in counts if name in frame})
        return frame.assign(data="synthetic" if self.benchmark.synthetic else "real")

    def by_silo(self) -> pd.DataFrame:
        """Every metric of every row at every silo."""
        frames = [
            pd.DataFrame(
                {"division": row.division, "method": row.name, "silo": row.scores.silos}
                | {metric: self.per_silo(row.of(metric), metric) for metric in self.benchmark.metrics}
                | {"data": "synthetic" if self.benchmark.synthetic else "real"}
            )
            for row in self.rows
        ]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=["method", "silo"])

    def left_out(self) -> list[str]:
        """A sentence for each silo at which the ranking metric is sometimes undefined, and so left out of means."""
        if not self.rows:
            return []
        row = self.rows[0]
        undefined = np.isnan(row.of(self.metric)).sum(0)
        return [
            f"{self.metric} is undefined at {silo} in {count} of {row.scores.repeats} repeats, because "
            f"{row.scores.reasons.get(self.metric)}. Means leave those out."
            for silo, count in zip(row.scores.silos, undefined, strict=True)
            if count
        ]

    def _mean(self, row: Row) -> float:
        return float(np.nan_to_num(self.benchmark.uncertainty.estimate(av_h(row.of(self.metric))), nan=-1))

    def _division(self, rows: list[Row]) -> Iterator[dict[str, Any]]:
        """The best row that is left heads a group, with every row that is not clearly below it."""
        leader, rank = next((row for row in rows if row.ranked), rows[0]), 1
        while rows:
            head = next((row for row in rows if row.ranked), rows[0])
            group = [row for row in rows if self.interval(row.of(self.metric) - head.of(self.metric)).sign >= 0]
            sharing = sum(row.ranked for row in group)
            for row in group:
                place = {"rank": rank if row.ranked else None, "tied": row.ranked and sharing > 1}
                yield {"division": row.division} | place | self._figures(row, leader)
            rows, rank = [row for row in rows if row not in group], rank + sharing

    def _figures(self, row: Row, leader: Row) -> dict[str, Any]:
        values, estimate = row.of(self.metric), self.benchmark.uncertainty.estimate
        patients = np.array([row.entry.run.manifest.patients[silo] for silo in row.scores.silos])
        gains, free_riding = self.per_silo(values - row.of(self.metric, LOCAL)), row.free_riding(self.metric)
        figures: dict[str, Any] = {"method": row.name, "status": row.entry.status}
        compared = {
            "mean": values,
            "vs_local": values - row.of(self.metric, LOCAL),
            "vs_centralized": values - row.of(self.metric, CENTRALIZED),
            "vs_fedavg": values - (self._fedavg.of(self.metric) if self._fedavg else np.nan),
            "vs_leader": values - leader.of(self.metric),
            "lso_gap": values - free_riding,
        }
        for name, by_silo in compared.items():
            found = self.interval(by_silo)
            figures |= {name: found.estimate, f"{name}_low": found.low, f"{name}_high": found.high}
        figures |= {
            "free_riding": estimate(av_h(free_riding)),
            "weighted_mean": estimate(av_w(values, patients)),
            "worst_silo": np.fmin.reduce(self.per_silo(values)),
            "better_than_alone": None if row.series == LOCAL or np.isnan(gains).all() else int((gains > 1e-7).sum()),
            "silos": int((~np.isnan(gains)).sum()),
        }
        for metric in self.benchmark.metrics[1:]:
            figures[metric] = float(mean_of_defined(self.per_silo(row.of(metric), metric)))
        costs = ("rounds", "bytes", "tuning_bytes", "epsilon", "delta")
        # Nothing is known of how imported predictions were made.
        known = row.method if row.method and row.method.runtime != "imported" else None
        return figures | {key: getattr(known, key, None) for key in costs}


def _rows(entries: Sequence[Entry], metric: str) -> Iterator[Row]:
    """Each entry's method, and each distinct reference once."""
    shared: dict[Series, np.ndarray] = {}
    shown: list[Row] = []
    silos = entries[0].run.scores.silos if entries else ()
    aligned = [(entry, entry.run.scores.arranged(silos, entries[0].run.scores.metrics)) for entry in entries]
    for entry, scores in aligned:
        if not entry.run.manifest.own_features:
            shared |= {key: part for key, part in scores.values.items() if key.method != entry.run.manifest.method}
    for entry, own in aligned:
        manifest, scores = entry.run.manifest, dataclasses.replace(own, values={**shared, **own.values})
        for series in own.values:
            if series.method == manifest.method and series.arm == "federated":
                yield Row(entry.name, series, scores, entry)
            elif series.method != manifest.method and series.arm != "free-riding":
                suffix = f" (features of {entry.name})" if manifest.own_features and series.arm != "untrained" else ""
                row = Row(series.method + suffix, series, scores, entry)
                if not any(_same(row, other, metric) for other in shown):
                    shown.append(row)
                    yield row


def _same(row: Row, other: Row, metric: str) -> bool:
    alike = (row.series, row.division) == (other.series, other.division)
    return alike and np.allclose(row.of(metric), other.of(metric), atol=1e-6, equal_nan=True)
