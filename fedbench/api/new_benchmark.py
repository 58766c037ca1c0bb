"""Turning a user's tables into a benchmark."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from fedbench import benchmarks
from fedbench.benchmarks import own
from fedbench.datasets.own import files, inference, labels, loading, review
from fedbench.datasets.own.definition import Definition
from fedbench.datasets.tabular import TabularDataset
from fedbench.engine.methods import NAME_PATTERN
from fedbench.engine.tables.splits import MIN_PATIENTS
from fedbench.errors import FedbenchError
from fedbench.files import write_text
from fedbench.plugins import definitions_folder
from fedbench.progress import log


def new_benchmark(
    name: str,
    data: str | Path,
    *,
    label: str,
    site: str | None = None,
    positive: Sequence[str] = (),
    columns: Sequence[str] = (),
    ignore: Sequence[str] = (),
    model: str | None = None,
    synthetic: bool = False,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    patient: str | None = None,
    negative: Sequence[str] = (),
) -> Path:
    """Write `benchmarks/<name>.toml`, after which every command takes `name`. The data stays where it is.

    `data` is a folder with a file for each site, or one table whose column `site` names them. `model` is `logistic` or
    `mlp`: by default the first, unless the sites have different columns. `patient` is the column of patient IDs: a
    patient's rows then stay on one side of every split. `negative` confirms values of the label that are in doubt.
    """
    path = definitions_folder() / f"{name}.toml"
    if not NAME_PATTERN.fullmatch(name):
        raise FedbenchError(f"{name!r} cannot name a benchmark. Use lower-case letters, digits and hyphens.")
    if name in benchmarks.summaries():
        remedy = f"delete {path}" if path.exists() else "see `fedbench list`"
        raise FedbenchError(f"There is a benchmark named {name} already. Take another name, or {remedy}.")
    tables = files.read_tables(Path(data), site, sheet=sheet, encoding=encoding, decimal=decimal)
    sites = files.site_rows(tables, site, label)
    outcomes = files.column_by_site(sites, label, required=True)
    positives, negatives = labels.classes(outcomes, label, positive, negative)
    roles = [role for role in (label, site, patient) if role is not None]
    taken = [files.required_header(table, role) for table in tables.values() for role in roles]
    features = inference.feature_names(tables.values(), taken, columns, ignore)
    definition = Definition(
        name=name,
        data=Path(os.path.relpath(Path(data).resolve(), path.parent.resolve())),
        label=label,
        positive=positives,
        negative=negatives,
        columns=inference.infer_columns(sites, features, chosen=bool(columns)),
        site=site,
        patient=patient,
        synthetic=synthetic,
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
    )
    # As a warning, because Python shows no lower level unless asked, and a wrong mapping spoils every result.
    log.warning("%s", labels.mapping_by_site(outcomes, label, positives, negatives))
    frames = loading.frames_of(definition, sites)
    dataset = loading.dataset_of(definition, sites, frames)
    _require_patients(dataset)
    if patient is None:
        inference.warn_of_repeated_ids(sites, [*taken, *features])
    for warning in (*review.doubtful_columns(frames), *review.uneven_columns(dataset)):
        log.warning("%s", warning)
    definition = dataclasses.replace(
        definition, model=model or own.suited_model(dataset), chunk=own.suited_chunk(dataset)
    )
    own.require_columns(definition, dataset)
    if model is None and definition.model == "mlp":
        log.warning(
            "The model is mlp, because the sites have different columns and the logistic model needs the same "
            "everywhere. For that one, rename those columns or leave them out with --ignore."
        )
    write_text(path, definition.text())
    return path


def _require_patients(dataset: TabularDataset) -> None:
    ids = dataset.patient_ids or {silo: frame.index for silo, frame in dataset.items()}
    if small := [silo for silo in dataset if len(set(ids[silo])) < MIN_PATIENTS]:
        raise FedbenchError(
            f"Each site needs at least {MIN_PATIENTS} patients with a label. These have fewer: {small}."
        )
