"""`heart-mixed`: all 920 patients, and each hospital with the columns that it really recorded."""

from dataclasses import replace

from fedbench.columns import LABEL
from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.heart import source
from fedbench.datasets.tabular import TabularDataset
from fedbench.reading.steps import Derive

MOST_MISSING = 0.5
_ALWAYS_KNOWN = ("age", "sex", "cp")
COLUMNS = tuple(replace(column, may_be_unknown=column.name not in _ALWAYS_KNOWN) for column in source.COLUMNS)
_ZERO_IS_UNKNOWN = (
    Derive("chol", lambda f: f.chol.where(f.chol != 0)),
    Derive("trestbps", lambda f: f.trestbps.where(f.trestbps != 0)),
)
_NOTES = {
    "cleveland": ("It has all 13 columns.",),
    "hungary": ("It lacks slope, ca and thal.",),
    "switzerland": ("It lacks chol, fbs and ca.", "Only 8 of its 123 patients are negative."),
    "long-beach": ("It lacks slope, ca and thal.", "One resting blood pressure of 0 is taken as unknown."),
}

CARD = Card(
    name="heart-mixed",
    title="Heart disease in four hospitals, each with its own columns",
    summary="920 real patients with eight columns in common. The label is any narrowing of a major vessel (num > 0).",
    source=source.SOURCE,
    terms=source.TERMS,
    silos={silo: SiloCard(title, notes=_NOTES[silo]) for silo, title in source.HOSPITALS.items()},
    notes=(
        "A hospital has a column if under half of it is missing. Other gaps stay unknown until training fills them.",
        "A cholesterol of 0 is unknown.",
    ),
)
REMOTES = tuple(source.FILES.values())


def load() -> TabularDataset:
    frames, columns = {}, {}
    for silo in source.FILES:
        frame = source.read(silo, COLUMNS, *_ZERO_IS_UNKNOWN)
        columns[silo] = tuple(column for column in COLUMNS if frame[column.name].isna().mean() < MOST_MISSING)
        frames[silo] = frame[[*(column.name for column in columns[silo]), LABEL]]
    return TabularDataset(CARD, frames, columns)
