"""Ranking methods by their means, and comparing them by paired differences."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.scores import FREE_RIDING, LOCAL, LOCAL_TUNED, POOLED, Series
from fedbench.leaderboard.entries import Entry, entry_folders
from fedbench.leaderboard.protocol import Rejected, require_protocol
from fedbench.leaderboard.rows import ADAPTERS, DIVISIONS, OPEN, STANDARD, Row, rows_of
from fedbench.leaderboard.standings_table import standings_of
from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.intervals import Interval
from fedbench.running.rescoring import up_to_date
from fedbench.utils.errors import listed

FEWEST_OF_A_CLASS = 2
"""With fewer test patients of a class, a silo's AUC is only one patient's place among the others."""
DIVERGED = 10
"""A repeat has diverged if its loss is this many times that of the worst reference. Poor fits stay well below it."""


class Board:
    def __init__(self, benchmark: Benchmark, entries: Sequence[Entry]) -> None:
        if any(entry.run.manifest.synthetic for entry in entries):
            benchmark = benchmark.marked_synthetic()
        self.benchmark, self.metric = benchmark, benchmark.metrics[0]
        self.ranking = benchmark.outcome.metric(self.metric)
        self.rows = list(rows_of(entries, benchmark.metrics))
        self._weights = self.patients(self.rows[0]) if benchmark.by_patients and self.rows else None
        self.unit = self.unit_of(self.metric)
        self._means: dict[tuple[Row, Series], float] = {}
        self._counted: dict[tuple[Row, Series, str], np.ndarray] = {}
        self._pooled: dict[Row, Row | None] = {}
        self._diverged: dict[tuple[Row, Series], int] = {}
        self.rows = sorted(self.rows, key=lambda row: (DIVISIONS.index(row.division), -self.mean_merit(row), row.name))

    @staticmethod
    def read(benchmark: Benchmark, folder: Path) -> "Board":
        return Board.of_checked(benchmark, [Entry.read(path) for path in entry_folders(folder)], folder)

    @staticmethod
    def of_checked(benchmark: Benchmark, entries: Sequence[Entry], folder: Path) -> "Board":
        """Refuses entries that are off the protocol, or that cannot be paired."""
        entries = [dataclasses.replace(entry, run=up_to_date(entry.run, benchmark)) for entry in entries]
        versions = {entry.name: entry.run.manifest.benchmark_version for entry in entries}
        older = [name for name, version in versions.items() if version < max(versions.values())]
        if (
            older
            and max(versions.values()) <= benchmark.version
            and not benchmark.is_comparable_with(min(versions.values()))
        ):
            raise Rejected(
                f"One board cannot mix these versions of {benchmark.name}: their data, splits or metric differ. Move "
                f"the older entries out of {folder}, and run them again: {listed(older)}."
            )
        for entry in entries:
            require_protocol(entry.run, benchmark)
            ours, theirs = entry.run.manifest.hashes, entries[0].run.manifest.hashes
            if any(ours.get(key) != theirs.get(key) for key in ("data", "splits", "benchmark")):
                differing = "data or splits" if ours.get("benchmark") == theirs.get("benchmark") else "benchmark files"
                raise Rejected(f"{entry.name} and {entries[0].name} in {folder} were run on different {differing}.")
        return Board(benchmark, entries)

    @property
    def divisions(self) -> dict[str, list[Row]]:
        names = dict.fromkeys(row.division for row in self.rows)
        return {name: [row for row in self.rows if row.division == name] for name in names}

    @property
    def is_of_a_federation(self) -> bool:
        """Whether it is of a user's own datasets, which may have the name of a benchmark that came later."""
        return any(row.entry.run.manifest.protocol for row in self.rows)

    @property
    def several_silos(self) -> bool:
        return any(len(row.scores.silos) > 1 for row in self.rows)

    @cached_property
    def thin_silos(self) -> dict[str, float]:
        """The silos whose test rows hold too few of one class, with the mean count. If all do, none is named."""
        if not self.rows or "prevalence" not in self.benchmark.metrics:
            return {}
        row = self.rows[0]
        shares = row.of("prevalence")
        tested = [self.benchmark.design.test_size(int(patients)) for patients in self.patients(row)]
        # Rounded, because entries are stored in single precision.
        fewest = (mean_of_defined(np.minimum(shares, 1 - shares), 0) * np.array(tested, float)).round(3)
        thin = {silo: count for silo, count in zip(row.scores.silos, fewest, strict=True) if count < FEWEST_OF_A_CLASS}
        return thin if len(thin) < (~np.isnan(fewest)).sum() else {}

    @cached_property
    def only_testing(self) -> np.ndarray:
        """A mask of the silos that train no local model. Means leave them out, so that all rows have the same silos."""
        local = next((row.scores.values[LOCAL] for row in self.rows if LOCAL in row.scores.values), None)
        if local is None or (lacking := np.isnan(local[0]).all(1)).all():
            return np.zeros(len(self.rows[0].scores.silos), bool)
        return lacking

    @property
    def some_ride_free(self) -> bool:
        """Whether free-riding was scored at some of the silos in the means, and not at all of them."""
        return bool(self.free_riders.any() and not (self.free_riders | self.only_testing).all())

    @cached_property
    def free_riders(self) -> np.ndarray:
        """A mask of the silos that every free-riding mean is taken over: those that all rows left out in turn.

        A row that left out fewer than the protocol asks has no say, and no such mean, unless all rows did.
        """
        masks = [mask for row in self.rows if (mask := _left_out(row, self.metric)).any()]
        due = [mask for mask in masks if mask.sum() >= min(self.benchmark.free_riders, len(mask))]
        return np.all(due or masks, axis=0) if masks else np.array(False)

    def joining_and_free_riding(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        """The row's (repeats, silos) scores as a member and as a free-rider, both at the same `free_riders`."""
        riding = self.counted(row, Series(row.series.method, FREE_RIDING))
        shown = ~np.isnan(riding) & self.free_riders & (_left_out(row, self.metric) >= self.free_riders).all()
        return np.where(shown, self.counted(row), np.nan), np.where(shown, riding, np.nan)

    def diverged(self, row: Row, series: Series | None = None) -> int:
        """The number of repeats in which the outcome's loss blew up. Without references, the row's median judges."""
        name, series = self.benchmark.outcome.criterion, series or row.series
        if name in self.benchmark.metrics and (row, series) not in self._diverged:
            own, *references = (
                self.over_silos(row.of(name, one))
                for one in (series, *(one for one in row.scores.values if one.is_reference))
            )
            known = [losses[~np.isnan(losses)] for losses in references or [own]]
            usual = max((float(np.median(losses)) for losses in known if len(losses)), default=math.inf)
            # Nearly perfect references must not make an ordinary log loss look like a blow-up.
            floor = 0.0 if self.benchmark.outcome.metric(name).scale == "units" else math.log(2)
            self._diverged[row, series] = int((own > DIVERGED * max(usual, floor)).sum())
        return self._diverged.get((row, series), 0)

    def standing(self, row: Row, series: Series, rival: Row, rival_series: Series) -> int | None:
        """1 for a win over the rival, 0 for a tie, -1 for a loss, and None where there is no interval.

        One row's win is the other's loss. A row that diverged loses to any that did not.
        """
        if any(wild := (bool(self.diverged(row, series)), bool(self.diverged(rival, rival_series)))):
            return wild[1] - wild[0]
        gap = self.interval(self.merit(self.counted(row, series) - self.counted(rival, rival_series)))
        return None if math.isnan(gap.high) else gap.sign

    def unit_of(self, metric: str) -> float:
        """The power of ten above its typical value, for a metric in the outcome's units. Otherwise, 1."""
        if self.benchmark.outcome.metric(metric).scale != "units" or not self.rows:
            return 1.0
        typical = min(float(mean_of_defined(row.of(metric).ravel())) for row in self.rows)
        return 10.0 ** np.ceil(np.log10(typical)) if typical > 0 else 1.0

    def merit(self, values: np.ndarray) -> np.ndarray:
        """Scores of the ranking metric or their differences, turned so that more is better, and free of any unit."""
        return self.ranking.sign * values / self.unit

    def counted(self, row: Row, series: Series | None = None, metric: str | None = None) -> np.ndarray:
        """The (repeats, silos) scores that enter a mean. By default they are the row's own, in the ranking metric."""
        series, metric = series or row.series, metric or self.metric
        if (key := (row, series, metric)) not in self._counted:
            needs_both = self.benchmark.outcome.metric(metric).needs_both_classes
            thin = [needs_both and silo in self.thin_silos for silo in row.scores.silos]
            self._counted[key] = np.where(thin | self.only_testing, np.nan, row.of(metric, series))
            self._counted[key].flags.writeable = False
        return self._counted[key]

    def alone(self, row: Row) -> Series:
        """The stronger of the local references that a row is compared with."""
        return max((LOCAL, LOCAL_TUNED), key=lambda series: self.mean_merit(row, series))

    def pooled(self, row: Row) -> Row | None:
        """The pooled reference with the best mean: among the row's own, and the board's on any model but adapters."""
        if row not in self._pooled:
            self._pooled[row] = self._best_pooled(row)
        return self._pooled[row]

    def _best_pooled(self, row: Row) -> Row | None:
        filed = [
            other
            for other in self.rows
            if other.series in POOLED
            and (other.entry is row.entry or other.entry.run.manifest.references_entry)
            and other.division in (row.division, STANDARD, OPEN)
        ]
        own = (Row(series.method, series, row.scores, row.entry) for series in POOLED if series in row.scores.values)
        return max([*filed, *own], key=self.mean_merit, default=None)

    def leader(self, rows: Iterable[Row]) -> Row | None:
        """The ranked row with the best mean. One that diverged leads only if all did."""
        return max(
            (row for row in rows if row.ranked),
            key=lambda row: (not self.diverged(row), self.mean_merit(row)),
            default=None,
        )

    @property
    def leading_method(self) -> Row | None:
        """The board's best method, as every page and table names it. An unranked board has none."""
        return None if self.benchmark.unranked_because else self.leader(self.contenders)

    @property
    def contenders(self) -> list[Row]:
        """The ranked federated rows of all divisions, from the best mean. Adapters are a contest of their own."""
        methods = sorted((row for row in self.rows if row.method and row.ranked), key=self.mean_merit, reverse=True)
        return [row for row in methods if row.division != ADAPTERS] or methods

    def close_rivals(self, row: Row) -> list[Row]:
        """The best row of each other method that is not clearly behind `row`, from the best."""
        close: dict[object, Row] = {}
        for rival in self.contenders:
            if rival.family != row.family and self.standing(row, row.series, rival, rival.series) != 1:
                close.setdefault(rival.family, rival)
        return list(close.values())

    def filed_row(self, row: Row, series: Series | None = None) -> Row:
        """The first row that shows a series of `row`. Many entries carry a reference, and several divisions show it."""
        series = series or row.series
        scores, references = row.of(self.metric, series), (one for one in self.rows if not one.method)
        equal = (one for one in references if np.allclose(one.of(self.metric), scores, atol=0, equal_nan=True))
        return min(equal, key=lambda one: one.series != series, default=row) if series.is_reference else row

    def over_silos(self, by_silo: np.ndarray) -> np.ndarray:
        """The board's mean over the last axis."""
        return mean_of_defined(by_silo, weights=self._weights)

    def interval(self, by_silo: np.ndarray) -> Interval:
        """Return the interval of the mean over silos of (repeats, silos) scores or paired differences."""
        return self.benchmark.uncertainty.interval(self.over_silos(by_silo))

    def per_silo(self, values: np.ndarray, metric: str = "") -> np.ndarray:
        """Each silo's typical value over the repeats."""
        if metric and self.benchmark.outcome.metric(metric).by_median:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                return np.nanmedian(values, axis=0)
        return np.array([self.benchmark.uncertainty.estimate(column) for column in values.T])

    def standings(self) -> pd.DataFrame:
        """One row per method, with every figure of the board. Scores are as they are stored."""
        return self._standings.copy()

    @cached_property
    def _standings(self) -> pd.DataFrame:
        return standings_of(self)

    def by_silo(self) -> pd.DataFrame:
        """Every metric of every row at every silo, thin ones included."""
        frames = [
            pd.DataFrame(
                {"division": row.division, "method": row.name, "silo": row.scores.silos}
                | {metric: self.per_silo(row.of(metric), metric) for metric in self.benchmark.metrics}
                | {"data": "synthetic" if self.benchmark.synthetic else "real"}
            )
            for row in self.rows
        ]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=["method", "silo"])

    def mean_merit(self, row: Row, series: Series | None = None) -> float:
        """The mean `merit` of a row, by which rows are ordered."""
        if (key := (row, series or row.series)) not in self._means:
            mean = self.benchmark.uncertainty.estimate(self.over_silos(self.merit(self.counted(*key))))
            # Rounded, so that methods which agree to rounding keep one order on every machine.
            self._means[key] = round(float(np.nan_to_num(mean, nan=-np.inf, neginf=-np.inf)), 7)
        return self._means[key]

    def patients(self, row: Row) -> np.ndarray:
        return np.array([row.entry.run.manifest.patients[silo] for silo in row.scores.silos])


def _left_out(row: Row, metric: str) -> np.ndarray:
    """A mask of the silos at which the row has free-riding scores."""
    return ~np.isnan(row.of(metric, Series(row.series.method, FREE_RIDING))).all(0)
