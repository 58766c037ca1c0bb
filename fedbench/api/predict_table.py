"""Applying a table's saved model to a file of new patients."""

from collections import Counter
from pathlib import Path

import pandas as pd

from fedbench.final.new_patients import read_patients
from fedbench.final.predictions import predictions
from fedbench.final.table_predictor import TableModel
from fedbench.reading.mapping import MappingSource
from fedbench.reading.report import counted
from fedbench.report.tables import render
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import write_text
from fedbench.utils.progress import log

_MOST_NOTES = 20


def predict_table(
    folder: Path, patients: Path, out: Path, site: str | None, mapping: MappingSource, id: str | None, overwrite: bool
) -> pd.DataFrame:
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise FedbenchError(f"A table's predictions go into one file. Give --out a name that ends in .csv, not {out}.")
    if out.resolve() == patients.resolve():
        raise FedbenchError(f"{out} holds the patients. Name another file for their predictions.")
    if out.exists() and not overwrite:
        raise FedbenchError(f"{out} already exists. Name a new file, or pass --overwrite to replace it.")
    model = TableModel(folder)
    model.require_predictions(site)
    read, ids = read_patients(patients, model, mapping, id)
    table = predictions(model, read, site)
    if id in (table.index.name, *table, "training_data"):
        raise FedbenchError(f"The output has a column {id!r} of its own. Rename the file's, and give that as --id.")
    if id is not None:
        table.insert(0, id, ids)
    log.info("%s", read.report)
    for lead, rows in (("No prediction for", table["prediction"].isna()), ("In", table["prediction"].notna())):
        notes = Counter(part for note in table["note"][rows] for part in note.split("; ") if part)
        for note, count in notes.most_common(_MOST_NOTES):
            log.warning("%s %s, %s.", lead, counted(count, "row"), note)
    if model.file.data == "synthetic":
        log.warning("This model was trained on synthetic data. Its output says nothing about a real patient.")
        table["training_data"] = "synthetic"
    table = table.reset_index()
    write_text(out, render(table, "csv"))
    return table
