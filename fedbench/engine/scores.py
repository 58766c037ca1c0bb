"""A run's scores, in memory and as `scores.parquet`."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedbench.engine import spill
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import atomic_file

_KEYS = ["method", "arm", "repeat", "silo", "metric"]
_ROWS_PER_GROUP = 250_000
FEDERATED, FREE_RIDING = "federated", "free-riding"
_NO_FREE_RIDER = "this silo was not among those left out"


class Series(NamedTuple):
    """A method in one arm: `federated`, `free-riding`, `untrained`, or that of a trained reference."""

    method: str
    arm: str

    @property
    def is_reference(self) -> bool:
        return self.arm not in (FEDERATED, FREE_RIDING)


LOCAL = Series("local", "local")
CENTRALIZED = Series("centralized", "centralized")
LOCAL_TUNED = Series("local-tuned", "local-tuned")
CENTRALIZED_MIXED = Series("centralized-mixed", "centralized-mixed")
CENTRALIZED_SMOOTH = Series("centralized-smooth", "centralized-smooth")
CENTRALIZED_BOOSTED = Series("centralized-boosted", "centralized-boosted")
POOLED = (CENTRALIZED, CENTRALIZED_MIXED, CENTRALIZED_SMOOTH, CENTRALIZED_BOOSTED)
FILED = (CENTRALIZED_SMOOTH, CENTRALIZED_BOOSTED)
"""The references that a run reads from the board that came with fedbench."""

# A stored run may lack these.
OPTIONAL_SERIES = frozenset({LOCAL_TUNED, CENTRALIZED_MIXED, *FILED})
OPTIONAL_METRICS = frozenset({"log_loss", "dice"})


@dataclass(frozen=True, eq=False)
class Scores:
    silos: tuple[str, ...]
    metrics: tuple[str, ...]
    values: Mapping[Series, np.ndarray]
    """(repeats, silos, metrics) each, with NaN where a metric is undefined."""
    reasons: Mapping[str, str]
    """Why each metric can be undefined."""

    @property
    def repeats(self) -> int:
        return len(next(iter(self.values.values())))

    def of(self, series: Series, metric: str) -> np.ndarray:
        """(repeats, silos)."""
        found = self.values[series][:, :, self.metrics.index(metric)].astype(float, order="C")
        spill.release(self.values[series])
        return found

    def only(self, wanted: list[Series]) -> "Scores":
        return Scores(self.silos, self.metrics, {series: self.values[series] for series in wanted}, self.reasons)

    def arranged(self, silos: tuple[str, ...], metrics: tuple[str, ...]) -> "Scores":
        """Return these scores with silos and metrics in this order. A metric that was not computed is undefined."""
        if (silos, metrics) == (self.silos, self.metrics):
            return self
        rows = [self.silos.index(silo) for silo in silos]
        known = [name in self.metrics for name in metrics]
        columns = [self.metrics.index(name) if name in self.metrics else 0 for name in metrics]
        values = {series: np.where(known, part[:, rows][:, :, columns], np.nan) for series, part in self.values.items()}
        return Scores(silos, metrics, values, self.reasons)

    def frame(self) -> pd.DataFrame:
        """One row per score, as in `scores.parquet`."""
        return pa.concat_tables(self._table(series, slice(None), False) for series in self.values).to_pandas()

    def write(self, path: Path, *, compact: bool = False, synthetic: bool = False) -> None:
        """`compact` stores values in single precision."""
        step = max(_ROWS_PER_GROUP // (self.repeats * len(self.silos)), 1)
        pieces = itertools.product(self.values, range(0, len(self.metrics), step))
        tables = (self._table(series, slice(start, start + step), compact) for series, start in pieces)
        first = next(tables)
        schema = first.schema.with_metadata({"data": "synthetic" if synthetic else "real"})
        options = {"compression": "zstd", "compression_level": 19 if compact else 1}
        with atomic_file(path) as scratch, pq.ParquetWriter(scratch, schema, **options) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)

    def _table(self, series: Series, part: slice, compact: bool) -> pa.Table:
        # Repeats run fastest, which puts similar values side by side and compresses best.
        values, metrics = self.values[series][:, :, part].transpose(2, 1, 0), self.metrics[part]
        metric, silo, repeat = np.indices(values.shape, dtype=np.int32).reshape(3, -1)
        flat = values.astype(np.float32 if compact else np.float64).ravel()
        undefined, same = np.isnan(flat), np.zeros(len(flat), np.int32)
        reasons = [self.reasons.get(name, "") for name in metrics]
        distinct = [*sorted(set(reasons)), _NO_FREE_RIDER]
        reason = np.array([distinct.index(text) for text in reasons], np.int32)[metric]
        reason[np.isin(silo, self._not_left_out(series))] = len(distinct) - 1
        spill.release(values)
        labels = pa.DictionaryArray.from_arrays
        columns = {
            "method": labels(same, [series.method]),
            "arm": labels(same, [series.arm]),
            "repeat": repeat,
            "silo": labels(silo, self.silos),
            "metric": labels(metric, metrics),
            "value": pa.array(flat, mask=undefined),
            "reason": labels(pa.array(reason, mask=~undefined), distinct),
        }
        return pa.table(columns)

    def _not_left_out(self, series: Series) -> np.ndarray:
        """The positions of the silos that have scores, but none as free-riders."""
        joined = self.values.get(Series(series.method, FEDERATED))
        if series.arm != FREE_RIDING or joined is None:
            return np.empty(0, int)
        return np.flatnonzero(np.isnan(self.values[series][0]).all(1) & ~np.isnan(joined[0]).all(1))

    @staticmethod
    def read(path: Path) -> "Scores":
        """Refuses a file in which any series lacks a repeat, a silo or a metric, or has one twice."""
        try:
            frame = pq.read_table(path, columns=[*_KEYS, "value", "reason"]).to_pandas()
        except pa.ArrowException as error:
            raise FedbenchError(f"{path} is not a table of scores: {error}") from error
        if frame.empty or frame[_KEYS].isna().any(axis=None) or frame["repeat"].min() < 0:
            raise FedbenchError(f"{path} is empty, or has rows that do not say what they score.")
        (silo, silos), (metric, metrics) = frame["silo"].factorize(), frame["metric"].factorize()
        repeat, value = frame["repeat"].to_numpy(int), frame["value"].to_numpy(float)
        shape = (int(repeat.max()) + 1, len(silos), len(metrics))
        values = {}
        for key, rows in frame.groupby(["method", "arm"], sort=False, observed=True).indices.items():
            cells = np.ravel_multi_index((repeat[rows], silo[rows], metric[rows]), shape)
            if len(cells) != np.prod(shape) or len(np.unique(cells)) != len(cells):
                raise FedbenchError(
                    f"{path} is incomplete: {' '.join(key)} has {len(np.unique(cells)):,} distinct scores in "
                    f"{len(cells):,} rows, where {shape[0]} repeats of every silo and metric make {np.prod(shape):,}."
                )
            values[Series(*key)] = value[rows][np.argsort(cells)].reshape(shape)
        explained = frame[frame["reason"].notna() & (frame["reason"] != _NO_FREE_RIDER)].drop_duplicates("metric")
        reasons = dict(zip(explained["metric"], explained["reason"], strict=True))
        return Scores(tuple(silos), tuple(metrics), values, reasons)
