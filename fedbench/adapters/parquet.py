"""A table benchmark as Parquet files, laid out for Hugging Face `datasets`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedbench.adapters.frames import KEYS, data_kind, to_frame
from fedbench.engine.benchmark import Benchmark

FORMAT = 1
POOLED = "default"
"""The configuration that `load_dataset` takes when none is named."""
SPLITS = ("train", "test")
SPLITS_FILE = "splits.parquet"

# `datasets` refuses these characters, and makes a cache folder of the name.
_UNUSABLE = re.compile(r'[<>:/\\|?*"]|^[. ]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)$', re.IGNORECASE)
_LONGEST_NAME = 60
_ROWS_PER_GROUP = 1_000_000


@dataclass(frozen=True)
class Configuration:
    """What `load_dataset(folder, name)` loads."""

    name: str
    stem: str

    def file(self, split: str) -> str:
        return f"data/{self.stem}-{split}.parquet"


def configurations(silos: Sequence[str]) -> dict[str, Configuration]:
    """File names are made of a number, and the name's letters and digits. A silo keeps its name where it can."""
    stems = [
        "-".join([f"{number:02}", *re.findall("[a-z0-9]+", silo.lower())])[:_LONGEST_NAME]
        for number, silo in enumerate(silos)
    ]
    # Letter case does not count, because it does not on some file systems.
    taken, found = {POOLED, *stems}, {}
    for silo, stem in zip(silos, stems, strict=True):
        plain = silo.isprintable() and 0 < len(silo) <= _LONGEST_NAME and not _UNUSABLE.search(silo)
        found[silo] = Configuration(silo if plain and silo.lower() not in taken else stem, stem)
        taken.add(silo.lower())
    return found


EVERYONE = Configuration(POOLED, "pooled")


def write_tables(folder: Path, benchmark: Benchmark) -> None:
    """Each silo with its own columns, and all silos with every column, in the first repeat's split."""
    everyone, dataset = to_frame(benchmark), benchmark.dataset
    (folder / "data").mkdir()
    _write_table(folder, EVERYONE, everyone, benchmark)
    by_silo = everyone.groupby("silo", sort=False)
    for silo, configuration in configurations(benchmark.silos).items():
        own = [*KEYS, *(column.name for column in (*dataset.columns[silo], *dataset.outcome_columns))]
        _write_table(folder, configuration, by_silo.get_group(silo)[own], benchmark)


def write_splits(folder: Path, benchmark: Benchmark, repeats: Sequence[int]) -> None:
    """Every repeat's rows, exactly as the benchmark trains on them and scores them."""
    text = pa.dictionary(pa.int32(), pa.string())
    fields = {"silo": text, "repeat": pa.int32(), "split": text, "row": pa.int32()}
    schema = pa.schema(fields, file_metadata(benchmark))
    with pq.ParquetWriter(folder / SPLITS_FILE, schema, compression="zstd") as writer:
        for silo, patients in benchmark.patients().items():
            step = max(_ROWS_PER_GROUP // patients, 1)
            for start in range(0, len(repeats), step):
                numbers = np.asarray(repeats[start : start + step], np.int32)
                split = benchmark.split(silo, benchmark.seed, numbers)
                rows = np.concatenate(split, axis=1)
                is_test = (np.arange(rows.shape[1]) >= split.train.shape[1]).astype(np.int32)
                columns = [
                    pa.DictionaryArray.from_arrays(np.zeros(rows.size, np.int32), [silo]),
                    numbers.repeat(rows.shape[1]),
                    pa.DictionaryArray.from_arrays(np.tile(is_test, len(numbers)), SPLITS),
                    rows.ravel(),
                ]
                writer.write_table(pa.table(columns, schema=schema))


def _write_table(folder: Path, configuration: Configuration, frame: pd.DataFrame, benchmark: Benchmark) -> None:
    # Levels are stored as text, because `datasets` has no type for pandas' categories.
    # In pandas 2, "str" would turn an unknown level into the text "nan".
    plain = frame.drop(columns="split").astype(dict.fromkeys(frame.select_dtypes("category"), "string"))
    table = pa.Table.from_pandas(plain, preserve_index=False).replace_schema_metadata(file_metadata(benchmark))
    for split in SPLITS:
        pq.write_table(table.filter((frame["split"] == split).to_numpy()), folder / configuration.file(split))


def file_metadata(benchmark: Benchmark) -> dict[str, str]:
    return {"format": str(FORMAT), "benchmark": benchmark.name, "data": data_kind(benchmark)}
