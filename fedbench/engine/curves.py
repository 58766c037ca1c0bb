"""Scores by round and by bytes sent, as in `curves.parquet`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import atomic_file

CURVES = "curves.parquet"
FORMAT_VERSION = 1
MAX_SCORES = 20_000_000


class Points(NamedTuple):
    places: np.ndarray
    """(points, 5): the repeat, the round, the position of the target, and the bytes up and down so far."""
    values: np.ndarray
    """(points, metrics)."""

    @staticmethod
    def joined(parts: Sequence["Points"]) -> "Points":
        return Points(*map(np.concatenate, zip(*parts, strict=True)))


def check_size(scores: int) -> None:
    if scores > MAX_SCORES:
        raise FedbenchError(
            f"The curves would hold {scores:,} scores; the limit is {MAX_SCORES:,}. Take fewer repeats."
        )


def write_curves(folder: Path, curves: pd.DataFrame, synthetic: bool) -> None:
    table = pa.Table.from_pandas(curves, preserve_index=False)
    notes = {"format_version": str(FORMAT_VERSION), "data": "synthetic" if synthetic else "real"}
    with atomic_file(folder / CURVES) as scratch:
        pq.write_table(table.replace_schema_metadata(notes), scratch, compression="zstd")


def read_curves(folder: Path) -> pd.DataFrame | None:
    return pd.read_parquet(folder / CURVES) if (folder / CURVES).exists() else None


def curves_of(points: Points, method: str, targets: Sequence[tuple[str, str]], metrics: Sequence[str]) -> pd.DataFrame:
    """Return the rows of `curves.parquet`.

    `targets` has the arm and the silo at each position. Bytes below 0 are unknown.
    """
    order = np.lexsort(points.places[:, [1, 0, 2]].T)
    repeat, round, target, up, down = points.places[order].repeat(len(metrics), 0).T
    arms, silos = (pd.Categorical(names) for names in zip(*targets, strict=True))
    columns = {
        "method": pd.Categorical([method])[np.zeros_like(target)],
        "arm": arms[target],
        "repeat": repeat.astype(np.int32),
        "round": round.astype(np.int32),
        "silo": silos[target],
        "metric": pd.Categorical.from_codes(np.resize(np.arange(len(metrics)), len(target)), list(metrics)),
        "value": points.values[order].ravel(),
    }
    sent = {"bytes_up": up, "bytes_down": down}
    return pd.DataFrame(
        columns | {name: np.where(own < 0, np.nan, own) if own.min() < 0 else own for name, own in sent.items()}
    )
