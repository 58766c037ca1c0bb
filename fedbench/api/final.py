"""The final model of a table study: fitting it, saving it with its report, and predicting with it."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from fedbench.datasets.harmonize.mapping import MappingSource
from fedbench.datasets.harmonize.report import counted
from fedbench.deployment import new_patients, serving, table_model
from fedbench.engine.final.fit import Final, fit_in_process
from fedbench.engine.final.plan import LEFT_OUT, FinalPlan
from fedbench.engine.methods import MethodLike, resolve
from fedbench.engine.options import Options
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.errors import FedbenchError
from fedbench.files import write_text
from fedbench.outputs import check_output, output_folder
from fedbench.progress import log
from fedbench.report.tables import render

_MOST_NOTES = 20


def train_table(
    benchmark: TabularBenchmark,
    method: MethodLike,
    settings: Mapping[str, Any],
    penalty: float | None,
    seed: int | None,
    free_riders: int | None,
    out: Path | None,
    overwrite: bool,
) -> pd.DataFrame:
    from fedbench.report import study_tables

    if out is not None:
        check_output(out, overwrite)
    resolved, budget = resolve(method, settings, benchmark.budget)
    benchmark = dataclasses.replace(benchmark, budget=budget).labelled()
    plan = FinalPlan(benchmark, resolved, benchmark.dataset.all_columns, penalty)
    if out is not None:
        table_model.require_saveable(plan)
    riders = LEFT_OUT if free_riders is None else free_riders
    final = fit_in_process(plan, Options(range(1), benchmark.seed if seed is None else seed, free_riders=riders))
    if out is None:
        log.info("The model was not saved. --out saves it, with the study's report.")
    else:
        with output_folder(out, overwrite) as folder:
            write_final(folder, final)
    for caution in study_tables.cautions(final):
        log.warning("%s", caution)
    return study_tables.validation(final) if final.coefficients is None else study_tables.coefficients(final)


def write_final(folder: Path, final: Final) -> None:
    from fedbench.report.study_page import write_study

    table_model.write_model(folder, final.plan, final.fitted)
    write_study(folder, final, table_model.coefficients_by_site(final.plan, final.fitted))


serve = partial(serving.serve, write_final=write_final)
serve_in = partial(serving.serve_in, write_final=write_final)


def predict_table(
    folder: Path, patients: Path, out: Path, site: str | None, mapping: MappingSource, overwrite: bool
) -> pd.DataFrame:
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise FedbenchError(f"A table's predictions go into one file. Give --out a name that ends in .csv, not {out}.")
    if out.resolve() == patients.resolve():
        raise FedbenchError(f"{out} holds the patients. Name another file for their predictions.")
    if out.exists() and not overwrite:
        raise FedbenchError(f"{out} already exists. Name a new file, or pass --overwrite to replace it.")
    model = table_model.TableModel(folder)
    model.require_site(site)
    read = new_patients.read_patients(patients, model, mapping)
    table = new_patients.predictions(model, read, site)
    log.info("%s", read.report)
    notes = Counter(part for note in table["note"] for part in note.split("; ") if part)
    for note, count in notes.most_common(_MOST_NOTES):
        log.warning("In %s, %s.", counted(count, "row"), note)
    if model.synthetic:
        log.warning("This model was trained on synthetic data. Its output says nothing about a real patient.")
        table["training_data"] = "synthetic"
    write_text(out, render(table, "csv"))
    return table
