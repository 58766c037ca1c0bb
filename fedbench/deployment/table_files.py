"""The one table in a site's folder, and bringing a hospital's own file into it."""

import math
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedbench import schema
from fedbench.columns import Column
from fedbench.datasets.harmonize import Harmonized, harmonize
from fedbench.datasets.harmonize.cells import Codes, Notation, Number, Reader, Unreadable, parse_number, yes_or_no
from fedbench.datasets.harmonize.engine import apply_schema
from fedbench.datasets.harmonize.ledger import Ledger
from fedbench.datasets.harmonize.mapping import MappingSource, read_mapping
from fedbench.datasets.harmonize.schema import Field, Schema, Step
from fedbench.datasets.harmonize.steps import Exclude, Require
from fedbench.datasets.prostate.release import COLUMNS as PROSTATE_COLUMNS
from fedbench.deployment.study import Study
from fedbench.errors import FedbenchError
from fedbench.files import atomic_file
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary

TABLE = "table.parquet"
FORMAT_VERSION = b"1"
PATIENT = "<patient>"
"""The column of a site's table that holds `TabularDataset.patient_ids`, if there are any."""
_ANY_NUMBER = Number(-math.inf, math.inf)
_FLAG = Codes(yes_or_no())
_EVENT = Codes(yes_or_no() | {"0:living": 0.0, "1:deceased": 1.0})


def columns_of(study: Study, silo: str) -> tuple[Column, ...]:
    if silo not in study.schema:
        raise FedbenchError(f"The study has no silo {silo!r}. A site's folder must keep its silo's name.")
    return schema.parse(study.schema[silo], tuple[Column, ...], "The study's schema")


def write_table(folder: Path, frame: pd.DataFrame, synthetic: bool) -> None:
    table = pa.Table.from_pandas(frame, preserve_index=False)
    notes = {b"fedbench": FORMAT_VERSION, b"data": b"synthetic" if synthetic else b"real"}
    with atomic_file(folder / TABLE) as scratch:
        pq.write_table(table.replace_schema_metadata(table.schema.metadata | notes), scratch)


def read_table(folder: Path, study: Study, silo: str) -> pd.DataFrame:
    path, remedy = folder / TABLE, f"Bring in the hospital's table with: fedbench site {folder} --data FILE"
    if not path.is_file():
        raise FedbenchError(f"{folder} holds no patients yet. {remedy}")
    try:
        table = pq.read_table(path)
    except pa.ArrowException as error:
        raise FedbenchError(f"{path} is damaged. {remedy}") from error
    if (table.schema.metadata or {}).get(b"fedbench") != FORMAT_VERSION:
        raise FedbenchError(f"{path} was not written by this version of fedbench. {remedy}")
    columns = (*columns_of(study, silo), *(one for one in study.benchmark.outcome.columns if not one.may_be_unknown))
    if lacking := [column.name for column in columns if column.name not in table.column_names]:
        raise FedbenchError(f"{path} is of another schema: it lacks {', '.join(lacking)}. {remedy}")
    return table.to_pandas()


def harmonize_for(path: Path, study: Study, silo: str, mapping: MappingSource = None) -> Harmonized:
    """Prostate tables get that schema's headers, units and grades. Others need the study's own names and levels."""
    columns, outcome = columns_of(study, silo), study.benchmark.outcome
    if columns == PROSTATE_COLUMNS and outcome == Binary():
        return harmonize(path, "prostate", mapping=mapping)
    return apply_schema(path, schema_of(columns, outcome), read_mapping(mapping))


def schema_of(columns: tuple[Column, ...], outcome: Outcome, any_columns: bool = False) -> Schema:
    """With `any_columns`, a file needs only one of `columns`."""
    flags = [column.name for column in outcome.flags]
    everything = (*columns, *outcome.columns)
    fields = [Field.of(column, _reader(column)) for column in columns]
    fields += [Field.of(column, _outcome_reader(column, outcome)) for column in outcome.columns]
    names = tuple(column.name for column in everything)
    known = tuple(column.name for column in everything if not column.may_be_unknown)
    plan: tuple[Field | Step, ...] = (*fields, Require(known))
    optional = tuple(column.name for column in outcome.columns if column.may_be_unknown)
    needs: tuple[tuple[str, ...], ...] = tuple((name,) for name in names if name not in optional)
    if any_columns:
        needs = (names[: len(columns)], *needs[len(columns) :])
    if len(optional) == len(outcome.columns):
        needs += (optional,)
        unlabelled = Exclude("no label is known", lambda frame: frame[list(optional)].isna().all(axis=1))
        plan += (partial(_note_absent, optional), unlabelled)
    whole_numbers = tuple(name for name in flags if name in known)
    return Schema("study", plan, needs, names, whole_numbers=whole_numbers)


def _note_absent(names: tuple[str, ...], ledger: Ledger) -> None:
    if absent := [name for name in names if not ledger.columns.get(name)]:
        ledger.notes.append(f"No column for {', '.join(absent)}, which is taken as unknown in every row.")


def _outcome_reader(column: Column, outcome: Outcome) -> Reader:
    is_survival = outcome.name == "survival"
    if column in outcome.flags:
        return _EVENT if is_survival else _FLAG
    if column.levels:
        return _reader(column)
    # Unlike a feature's, an outcome's limit such as `<5` is not taken as its value.
    return _time if is_survival else parse_number


def _time(text: str, notation: Notation) -> float:
    if (time := parse_number(text, notation)) < 0:
        raise Unreadable("is a negative time")
    return time


def _reader(column: Column) -> Codes | Number:
    return Codes({level: level for level in column.levels}) if column.levels else _ANY_NUMBER
