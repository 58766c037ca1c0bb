"""Turning a user's tables or images into a benchmark."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from fedbench import benchmarks, limits
from fedbench.benchmarks import own, own_images
from fedbench.datasets.own import files, inference, loading, review, target_inference
from fedbench.datasets.own.definition import Definition, check_roles, stored_model
from fedbench.datasets.own_images import definition as images
from fedbench.datasets.tabular import TabularDataset
from fedbench.engine.methods import NAME_PATTERN
from fedbench.engine.tables.indicators import Indicators
from fedbench.engine.tables.splits import MIN_PATIENTS
from fedbench.errors import FedbenchError, listed, unknown_name
from fedbench.files import write_text
from fedbench.plugins import definitions_folder
from fedbench.progress import log

_IMAGE_OUTCOMES = ("contours", "lesions")


def new_benchmark(
    name: str,
    data: str | Path,
    *,
    label: str | Sequence[str] = (),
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
    outcome: str | None = None,
    time: str | None = None,
    event: str | None = None,
    classes: Sequence[str] = (),
    sites: str | Path | None = None,
    external: str | None = None,
) -> Path:
    """Write `benchmarks/<name>.toml`, after which every command takes `name`. The data stays where it is.

    `data` is a folder with a file for each site, or one table whose column `site` names them. `model` is `linear` or
    `mlp`: by default the first, unless the sites have different columns. `patient` is the column of patient IDs: a
    patient's rows then stay on one side of every split. `negative` confirms values of the label that are in doubt.

    `outcome` is `binary` by default, or `classes`, `number`, or `labels`, for which `label` lists several columns. For
    survival, give `time` and `event` in place of both. `classes` confirms the classes, and gives their order.

    For images, `data` is a folder with one of nnU-Net's raw datasets for each site, or one dataset and the table
    `sites`. `external` names a site that only tests. `outcome` is `contours` by default, or `lesions`.
    """
    path = definitions_folder() / f"{name}.toml"
    if not NAME_PATTERN.fullmatch(name):
        raise FedbenchError(f"{name!r} cannot name a benchmark. Use lower-case letters, digits and hyphens.")
    if name in benchmarks.summaries():
        remedy = f"delete {path}" if path.exists() else "see `fedbench list`"
        raise FedbenchError(f"There is a benchmark named {name} already. Take another name, or {remedy}.")
    if images.holds_images(Path(data)):
        if any([label, site, positive, columns, ignore, model, patient, negative, time, event, classes]):
            raise FedbenchError(f"{data} holds images, which take only --sites, --external, --outcome and --synthetic.")
        return _of_images(path, Path(data), sites, outcome, external, synthetic)
    if sites is not None or external is not None or outcome in _IMAGE_OUTCOMES:
        raise FedbenchError(f"That is for images, and {data} holds no dataset.json, nor folders that have one.")
    model = None if model is None else stored_model(model)
    kind, headers = target_inference.outcome_columns(outcome, _as_list(label), time, event)
    request = target_inference.Request(kind, headers, *map(_as_list, (positive, negative, classes)))
    roles = [role for role in (*headers, site, patient) if role is not None]
    check_roles(*roles)
    check_width = None if columns else partial(inference.check_width, len(roles) + len(ignore))
    tables = files.read_tables(
        Path(data), site, sheet=sheet, encoding=encoding, decimal=decimal, check_headers=check_width
    )
    by_site = files.site_rows(tables, site, headers, kind)
    target = target_inference.infer_target(request, by_site)
    taken = {header for table in tables.values() for role in roles if (header := files.role_header(table, role))}
    if patient is not None:
        taken |= {files.required_header(table, patient) for table in tables.values()}
    features = inference.feature_names(tables.values(), taken, columns, ignore)
    outputs = target.outcome.outputs if target.outcome else 1
    limits.check_model_columns(len(features), outputs)
    inferred = inference.infer_columns(by_site, features, chosen=bool(columns))
    limits.check_model_columns(len(Indicators(inferred).names), outputs)
    definition = Definition(
        name=name,
        data=Path(os.path.relpath(Path(data).resolve(), path.parent.resolve())),
        target=target,
        columns=inferred,
        site=site,
        patient=patient,
        synthetic=synthetic,
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
    )
    # As a warning, because Python shows no lower level unless asked, and a wrong mapping spoils every result.
    for counts in target_inference.counts_by_site(target, by_site):
        log.warning("%s", counts)
    frames = loading.frames_of(definition, by_site)
    dataset = loading.dataset_of(definition, by_site, frames)
    _require_patients(dataset)
    _require_spread(dataset, target.measured)
    if patient is None:
        inference.warn_of_repeated_ids(by_site, [*taken, *features])
    for warning in (*review.doubtful_columns(frames, target), *review.uneven_columns(dataset)):
        log.warning("%s", warning)
    definition = dataclasses.replace(
        definition, model=model or own.suited_model(dataset), chunk=own.suited_chunk(dataset)
    )
    own.require_columns(definition, dataset)
    if model is None and definition.model == "mlp":
        log.warning(
            "The model is mlp, because the sites have different columns and the linear model needs the same "
            "everywhere. For that one, rename those columns or leave them out with --ignore."
        )
    write_text(path, definition.text())
    return path


def _of_images(
    path: Path, data: Path, sites: str | Path | None, outcome: str | None, external: str | None, synthetic: bool
) -> Path:
    if outcome not in (None, *_IMAGE_OUTCOMES):
        raise unknown_name("outcome of images", str(outcome), _IMAGE_OUTCOMES)
    protocol = images.Protocol(outcome == "lesions", external, synthetic)
    defined = images.ImageDefinition(path.stem, data, None if sites is None else Path(sites), protocol)
    benchmark = own_images.of_definition(defined)
    benchmark.learner_of(benchmark.design.federated)

    def relative(place: Path) -> Path:
        return Path(os.path.relpath(place.resolve(), path.parent.resolve()))

    stored = dataclasses.replace(defined, images=relative(data), sites=defined.sites and relative(defined.sites))
    write_text(path, stored.text())
    return path


def _as_list(words: str | Sequence[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)


def _require_spread(dataset: TabularDataset, measured: Mapping[str, str]) -> None:
    for name, header in measured.items():
        if len({value for frame in dataset.values() for value in frame[name].unique()}) < 2:
            raise FedbenchError(f"Every patient has the same {header!r}, so there is nothing to predict.")


def _require_patients(dataset: TabularDataset) -> None:
    ids = dataset.patient_ids or {silo: frame.index for silo, frame in dataset.items()}
    if small := [silo for silo in dataset if len(set(ids[silo])) < MIN_PATIENTS]:
        raise FedbenchError(
            f"Each site needs at least {MIN_PATIENTS} patients with a known outcome. These have fewer: "
            f"{listed(list(map(repr, small)))}."
        )
