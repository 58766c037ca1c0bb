"""The one table in a site's folder, and bringing a hospital's own file into it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedbench.benchmarks import own
from fedbench.columns import Column
from fedbench.data.tables import Tables
from fedbench.datasets.base import Card
from fedbench.datasets.prostate.release import COLUMNS as PROSTATE_COLUMNS
from fedbench.datasets.tabular import TabularDataset
from fedbench.deployment.study import DeployedStudy
from fedbench.engine.benchmark import Benchmark
from fedbench.importing.biopsies import harmonize
from fedbench.importing.tables.one_site import read_site
from fedbench.outcomes.binary import Binary
from fedbench.reading.mapping import MappingSource
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import atomic_file
from fedbench.utils.progress import log

TABLE = "table.parquet"
FORMAT_VERSION = b"1"
PATIENT = "<patient>"
"""The column of a site's table that holds `TabularDataset.patient_ids`, if there are any."""
TIME = "<time>"
"""And the one for `TabularDataset.times`."""


def tables_of(study: DeployedStudy, silo: str, frame: pd.DataFrame) -> Tables:
    """Return a site's table as a benchmark's data, under the columns of all the study's silos."""
    card, columns = Card(study.benchmark.name, "", "", "", "", {}), {silo: study.columns_of(silo)}
    ids, times = ({silo: frame[name].to_numpy()} if name in frame else None for name in (PATIENT, TIME))
    rows = {silo: frame.drop(columns=[PATIENT, TIME], errors="ignore")}
    dataset = TabularDataset(card, rows, columns, patient_ids=ids, outcome=study.benchmark.outcome, times=times)
    return replace(study.benchmark.tables, load=lambda: dataset, declared=study.columns)


def write_data(benchmark: Benchmark, silo: str, folder: Path) -> None:
    """Write a silo's rows of the benchmark's dataset into its folder, if it has any."""
    if silo in (dataset := benchmark.dataset):
        beside = {name: own[silo] for name, own in ((PATIENT, dataset.patient_ids), (TIME, dataset.times)) if own}
        write_table(folder, dataset[silo].assign(**beside), benchmark.synthetic)


def frame_of(values: np.ndarray, columns: Sequence[Column]) -> pd.DataFrame:
    """Return the table that `as_numbers` would turn into these values."""
    series = {
        column.name: pd.Categorical.from_codes(
            np.nan_to_num(own, nan=-1).astype(int), column.levels, column.kind == "ordinal"
        )
        if column.levels
        else own
        for column, own in zip(columns, values.T, strict=True)
    }
    return pd.DataFrame(series)


def write_table(folder: Path, frame: pd.DataFrame, synthetic: bool) -> None:
    table = pa.Table.from_pandas(frame, preserve_index=False)
    notes = {b"fedbench": FORMAT_VERSION, b"data": b"synthetic" if synthetic else b"real"}
    with atomic_file(folder / TABLE) as scratch:
        pq.write_table(table.replace_schema_metadata(table.schema.metadata | notes), scratch)


def _stored(folder: Path) -> pa.Table:
    path = folder / TABLE
    if not path.is_file():
        raise FedbenchError(f"{folder} holds no patients yet. {_remedy(folder)}")
    try:
        table = pq.read_table(path)
    except pa.ArrowException as error:
        raise FedbenchError(f"{path} is damaged. {_remedy(folder)}") from error
    if (table.schema.metadata or {}).get(b"fedbench") != FORMAT_VERSION:
        raise FedbenchError(f"{path} was not written by this version of fedbench. {_remedy(folder)}")
    return table


def _remedy(folder: Path) -> str:
    return f"Bring in the hospital's table with: fedbench site {folder} --data FILE"


def holds_synthetic(folder: Path) -> bool:
    return bool(_stored(folder).schema.metadata.get(b"data") == b"synthetic")


def read_table(folder: Path, study: DeployedStudy, silo: str) -> pd.DataFrame:
    table = _stored(folder)
    columns = (*study.columns_of(silo), *(one for one in study.benchmark.outcome.columns if not one.may_be_unknown))
    if lacking := [column.name for column in columns if column.name not in table.column_names]:
        raise FedbenchError(f"{folder / TABLE} is of another schema: it lacks {', '.join(lacking)}. {_remedy(folder)}")
    return table.to_pandas()


def bring_in(path: Path, study: DeployedStudy, folder: Path, mapping: MappingSource, synthetic: bool) -> None:
    """Read a hospital's table into its folder, as `new-benchmark` would read it, and log what was changed.

    A prostate table may have any header, unit or grade that `harmonize` knows.
    """
    columns, outcome = study.columns_of(folder.name), study.benchmark.outcome
    if columns == PROSTATE_COLUMNS and outcome == Binary():
        frame, report = harmonize(path, "prostate", mapping=mapping)
    else:
        found = read_site(path, columns, outcome, own.reading_of(study.benchmark), mapping, folder.name)
        frame, ids, report, times = found
        frame = frame.assign(**{name: one for name, one in ((PATIENT, ids), (TIME, times)) if one is not None})
    log.info("%s", report)
    write_table(folder, frame, synthetic)
