"""A table benchmark's patients and splits, as pandas frames."""

import numpy as np
import pandas as pd

from fedbench import benchmarks
from fedbench.data.tables import Tables
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.options import MAX_REPEATS
from fedbench.utils.errors import FedbenchError

KEYS = ("silo", "row", "split")


def table_benchmark(benchmark: str | Benchmark) -> Benchmark:
    found = benchmarks.get(benchmark)
    if found.data.kind == "datasets":
        raise FedbenchError(
            f"{found.name} is no table, and this cannot take it. fedbench.load(NAME) gives a dataset's items."
        )
    if not isinstance(found.data, Tables):
        raise FedbenchError(f"{found.name} holds images, and this takes tables. See `fedbench preprocess --help`.")
    return found


def data_kind(benchmark: Benchmark) -> str:
    return "synthetic" if benchmark.with_synthetic_flag().synthetic else "real"


def is_training(benchmark: Benchmark, silo: str, repeat: int) -> np.ndarray:
    """A mask of the silo's rows. The rest are its test rows, each once, even where the benchmark resamples them."""
    if not 0 <= repeat < MAX_REPEATS:
        raise FedbenchError(f"repeat must be from 0 to {MAX_REPEATS - 1:,}, not {repeat}.")
    mask = np.zeros(len(benchmark.dataset[silo]), bool)
    mask[benchmark.split(silo, benchmark.seed, np.array([repeat])).train[0]] = True
    return mask


def to_frame(benchmark: str | Benchmark, repeat: int = 0) -> pd.DataFrame:
    """All patients, with `silo, row, split`, then every column, then the outcome's.

    `row` is the position within the silo, and `split` is `train` or `test` in this repeat. A column that a silo lacks
    is missing there. `attrs["data"]` is `real` or `synthetic`.
    """
    found = table_benchmark(benchmark)
    columns = (*found.dataset.all_columns, *found.dataset.outcome_columns)
    if taken := [column.name for column in columns if column.name in KEYS]:
        raise FedbenchError(f"{found.name} has a column {taken[0]!r}, and that name is needed here. Rename it.")
    parts = [
        frame.assign(
            silo=silo, row=range(len(frame)), split=np.where(is_training(found, silo, repeat), "train", "test")
        )
        for silo, frame in found.dataset.items()
    ]
    table = pd.concat(parts, ignore_index=True).reindex(columns=[*KEYS, *(column.name for column in columns)])
    table.attrs["data"] = data_kind(found)
    return table
