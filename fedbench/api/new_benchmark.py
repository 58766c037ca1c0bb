"""Turning a user's tables into a benchmark."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from fedbench import benchmarks
from fedbench.benchmarks import own
from fedbench.benchmarks.methods import NAME_PATTERN
from fedbench.benchmarks.splits import MIN_PATIENTS
from fedbench.datasets.own import files, inference, loading
from fedbench.datasets.own.definition import Definition
from fedbench.errors import FedbenchError
from fedbench.files import write_text
from fedbench.plugins import definitions_folder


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
) -> Path:
    """Write `benchmarks/<name>.toml`, after which every command takes `name`. The data stays where it is.

    `data` is a folder with a file for each site, or one table whose column `site` names them. `model` is `logistic` or
    `mlp`: by default the first, unless the sites have different columns.
    """
    path = definitions_folder() / f"{name}.toml"
    if not NAME_PATTERN.fullmatch(name):
        raise FedbenchError(f"{name!r} cannot name a benchmark. Use lower-case letters, digits and hyphens.")
    if name in benchmarks.summaries():
        remedy = f"delete {path}" if path.exists() else "see `fedbench list`"
        raise FedbenchError(f"There is a benchmark named {name} already. Take another name, or {remedy}.")
    tables = files.read_tables(Path(data), site, sheet=sheet, encoding=encoding, decimal=decimal)
    each = list(tables.values())
    positives, negatives = inference.label_values(each, label, positive)
    taken = [label] if site is None else [label, files.required_header(each[0], site)]
    definition = Definition(
        name=name,
        data=Path(os.path.relpath(Path(data).resolve(), path.parent.resolve())),
        label=label,
        positive=positives,
        negative=negatives,
        columns=inference.infer_columns(each, taken, columns, ignore),
        site=site,
        synthetic=synthetic,
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
    )
    dataset = loading.dataset_of(definition, tables)
    if small := [silo for silo, frame in dataset.items() if len(frame) < MIN_PATIENTS]:
        raise FedbenchError(
            f"Each site needs at least {MIN_PATIENTS} patients with a label. These have fewer: {small}."
        )
    definition = dataclasses.replace(
        definition, model=model or own.suited_model(dataset), chunk=own.suited_chunk(dataset)
    )
    own.require_columns(definition, dataset)
    write_text(path, definition.text())
    return path
