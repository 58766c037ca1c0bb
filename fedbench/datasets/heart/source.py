"""The four files: where they come from, and what their columns mean."""

import pandas as pd

from fedbench.columns import LABEL, Column
from fedbench.datasets.fetch import Remote, fetch
from fedbench.reading.cells import Codes, NumberReader, Reader, each, yes_or_no
from fedbench.reading.engine import apply_schema
from fedbench.reading.layout import Layout
from fedbench.reading.schema import Field, Schema, Step
from fedbench.reading.sources import grids_of

SOURCE = "UCI Machine Learning Repository, Heart Disease (Janosi, Steinbrunn, Pfisterer and Detrano)."
TERMS = "CC BY 4.0. Credit Andras Janosi, William Steinbrunn, Matthias Pfisterer and Robert Detrano."
_FOLDER = "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease"


def _remote(stem: str, sha256: str) -> Remote:
    name = f"processed.{stem}.data"
    return Remote("heart", name, (f"{_FOLDER}/{name}",), sha256)


# In the order of FLamby's centres 0 to 3.
FILES = {
    "cleveland": _remote("cleveland", "a74b7efa387bc9d108d7d0115d831fe9b414b29ae7124f331b622b4efa0427c8"),
    "hungary": _remote("hungarian", "d1ad108f785768cd3d7e82dc522e6f5a61eea93cccfb3a46ee8076f73fc3d796"),
    "switzerland": _remote("switzerland", "834a405ccf5b66ab4056bb77794adc8df0b7125186454c0a1d002d33c6c3b314"),
    "long-beach": _remote("va", "e7c93d8d0d2acdadfa4c5e8de768e2191e7f618b952e29623f1f0d5949ff6b8f"),
}
HOSPITALS = {
    "cleveland": "Cleveland Clinic Foundation",
    "hungary": "Hungarian Institute of Cardiology, Budapest",
    "switzerland": "University Hospitals of Zurich and Basel",
    "long-beach": "V.A. Medical Center, Long Beach",
}
COLUMNS = (
    Column("age", unit="years"),
    Column("sex", unit="1 is male"),
    Column("cp", "categorical", ("typical angina", "atypical angina", "non-anginal", "asymptomatic")),
    Column("trestbps", unit="mm Hg"),
    Column("chol", unit="mg/dl"),
    Column("fbs", unit="1 is over 120 mg/dl"),
    Column("restecg", "categorical", ("normal", "ST-T abnormality", "hypertrophy")),
    Column("thalach", unit="beats a minute"),
    Column("exang", unit="1 is yes"),
    Column("oldpeak", unit="mm"),
    Column("slope", "ordinal", ("upsloping", "flat", "downsloping")),
    Column("ca", unit="vessels"),
    Column("thal", "categorical", ("normal", "fixed defect", "reversible defect")),
)
_CODES = {"cp": "1234", "restecg": "012", "slope": "123", "thal": "367"}
_RANGES = {
    "age": (18, 110),
    "trestbps": (0, 300),
    "chol": (0, 1000),
    "thalach": (30, 250),
    "oldpeak": (-10, 10),
    "ca": (0, 3),
}


def _reader(column: Column) -> Reader:
    if column.levels:
        return Codes(dict(zip(_CODES[column.name], column.levels, strict=True)))
    return NumberReader(*_RANGES[column.name]) if column.name in _RANGES else Codes(yes_or_no())


def read(silo: str, columns: tuple[Column, ...], *steps: Step) -> pd.DataFrame:
    """One hospital's `columns` and label, after `steps`."""
    fields = [Field.of(column, _reader(column)) for column in columns]
    label = Field(LABEL, Codes(each(0.0, "0") | each(1.0, "1", "2", "3", "4")))
    output = (*(column.name for column in columns), LABEL)
    schema = Schema("heart", (*fields, label, *steps), needs=(), output=output, whole_numbers=(LABEL,))
    path = fetch(FILES[silo])
    (grid,) = grids_of(path, separators=",")
    layout = Layout(grid, (*(column.name for column in COLUMNS), LABEL), skip=0)
    return apply_schema(path, schema, layout=layout).frame.reset_index(drop=True)
