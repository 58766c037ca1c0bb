"""The one table in a site's folder, and bringing a hospital's own file into it."""

import math
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedbench.benchmarks.remote.study import Study
from fedbench.datasets.harmonize import Harmonized, harmonize
from fedbench.datasets.harmonize.cells import Codes, Number, yes_or_no
from fedbench.datasets.harmonize.engine import apply_schema
from fedbench.datasets.harmonize.mapping import MappingSource, read_mapping
from fedbench.datasets.harmonize.schema import Field, Schema, Step
from fedbench.datasets.harmonize.steps import Require
from fedbench.datasets.prostate.release import COLUMNS as PROSTATE_COLUMNS
from fedbench.datasets.tabular import LABEL, Column, column_from
from fedbench.errors import FedbenchError
from fedbench.files import atomic_file

TABLE = "table.parquet"
FORMAT_VERSION = b"1"
PATIENT = "<patient>"
"""The column of a site's table that holds `TabularDataset.patient_ids`, if there are any."""
_TYPICAL = {"age": 65.0, "psa": 7.0, "volume": 45.0, "pirads": 4.0}
_ANY_NUMBER = Number(-math.inf, math.inf)


def columns_of(study: Study, silo: str) -> tuple[Column, ...]:
    if silo not in study.schema:
        raise FedbenchError(f"The study has no silo {silo!r}. A site's folder must keep its silo's name.")
    return tuple(map(column_from, study.schema[silo]))


def stand_in(columns: tuple[Column, ...]) -> pd.DataFrame:
    """One made-up patient, from whom the server learns which columns `features` makes."""
    values = {column.name: column.levels[0] if column.levels else _TYPICAL.get(column.name, 1.0) for column in columns}
    return pd.DataFrame([values | {LABEL: 0}])


def write_table(folder: Path, frame: pd.DataFrame, synthetic: bool) -> None:
    table = pa.Table.from_pandas(frame, preserve_index=False)
    notes = {b"fedbench": FORMAT_VERSION, b"data": b"synthetic" if synthetic else b"real"}
    with atomic_file(folder / TABLE) as scratch:
        pq.write_table(table.replace_schema_metadata(table.schema.metadata | notes), scratch)


def read_table(folder: Path, columns: tuple[Column, ...]) -> pd.DataFrame:
    path, remedy = folder / TABLE, f"Bring in the hospital's table with: fedbench site {folder} --data FILE"
    if not path.is_file():
        raise FedbenchError(f"{folder} holds no patients yet. {remedy}")
    try:
        table = pq.read_table(path)
    except pa.ArrowException as error:
        raise FedbenchError(f"{path} is damaged. {remedy}") from error
    if (table.schema.metadata or {}).get(b"fedbench") != FORMAT_VERSION:
        raise FedbenchError(f"{path} was not written by this version of fedbench. {remedy}")
    if lacking := [name for name in (*(column.name for column in columns), LABEL) if name not in table.column_names]:
        raise FedbenchError(f"{path} is of another schema: it lacks {', '.join(lacking)}. {remedy}")
    return table.to_pandas()


def harmonize_for(path: Path, columns: tuple[Column, ...], mapping: MappingSource = None) -> Harmonized:
    """Prostate tables get that schema's headers, units and grades. Others need the study's own names and levels."""
    if columns == PROSTATE_COLUMNS:
        return harmonize(path, "prostate", mapping=mapping)
    fields = [
        Field.of(column, Codes({level: level for level in column.levels}) if column.levels else _ANY_NUMBER)
        for column in columns
    ]
    names = (*(column.name for column in columns), LABEL)
    known = Require((*(column.name for column in columns if not column.may_be_unknown), LABEL))
    plan: tuple[Field | Step, ...] = (*fields, Field(LABEL, Codes(yes_or_no())), known)
    schema = Schema("study", plan, tuple((name,) for name in names), names, whole_numbers=(LABEL,))
    return apply_schema(path, schema, read_mapping(mapping))
