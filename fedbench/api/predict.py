"""Applying a saved model to new patients: a table's rows, or images."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from scipy.special import softmax

from fedbench import schema
from fedbench.datasets.harmonize.mapping import MappingSource
from fedbench.datasets.own_images.prepared import Preparation
from fedbench.datasets.own_images.raw import Description, find_images
from fedbench.datasets.picai import Preprocessing, new_studies, preprocess_study, write_volume
from fedbench.deployment.table_model import MODEL, is_table_model
from fedbench.engine.images.ensemble import mean_of
from fedbench.engine.images.scoring import Outlines
from fedbench.errors import FedbenchError, require
from fedbench.files import write_text
from fedbench.outcomes.segmentation import EXTRACTION
from fedbench.outputs import check_output, output_folder
from fedbench.progress import log, progress_bar
from fedbench.report.tables import render

if TYPE_CHECKING:
    from fedbench.learners.imaging.nnunet_folder import SavedModel


def predict(
    model: str | Path,
    images: str | Path,
    out: str | Path,
    *,
    probabilities: bool = False,
    overwrite: bool = False,
    site: str | None = None,
    mapping: MappingSource = None,
    series: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Apply a model that `train` saved, and return a row for each patient.

    For a table's model, `images` is the patients' file and `out` a CSV file. `site` picks that site's own version of
    the model, and `mapping` names headers and words that are not the model's.

    For MRI, `out` gets `CASE_detection_map.mha`, on its T2W's grid, for each study under `images`. A study is
    a folder of DICOM files, among which `series` can choose, or `CASE_t2w`, `CASE_adc` and `CASE_hbv` as `.mha` or
    NIfTI. A model of your own images takes them named as nnU-Net does, and writes each one's labels. `probabilities`
    keeps the ensemble's maps.
    """
    if is_table_model(Path(model)):
        from fedbench.api.final import predict_table

        return predict_table(Path(model), Path(images), Path(out), site, mapping, overwrite)
    if site is not None or mapping is not None or Path(images).is_file():
        raise FedbenchError(f"{model} has no {MODEL}. For a table, name the folder that `fedbench train` wrote.")
    check_output(Path(out), overwrite)
    require("nnunetv2", "nnunet")
    from fedbench.learners.imaging.nnunet_folder import FORMAT, read_model

    saved = read_model(Path(model))
    if synthetic := saved.notes.get("data") == "synthetic":
        log.warning("This model was trained on synthetic images. Its output says nothing about a real patient.")
    with output_folder(Path(out), overwrite) as folder:
        if saved.notes["format"] == FORMAT:
            rows = _on_the_grid(saved, new_studies.find(Path(images), series), folder, probabilities)
        else:
            rows = _as_planned(saved, Path(images), folder, probabilities)
        cases = pd.DataFrame(list(rows)).assign(training_data="synthetic" if synthetic else "real")
        write_text(folder / "cases.csv", render(cases, "csv"))
    return cases


def _on_the_grid(
    saved: "SavedModel", studies: Mapping[str, new_studies.Scans], folder: Path, probabilities: bool
) -> Iterator[dict[str, Any]]:
    settings: Any = (tuple(saved.notes.get("shape", ())), saved.spacing)
    grid, synthetic = Preprocessing(*settings), saved.notes.get("data") == "synthetic"
    ensemble = mean_of([partial(saved.model.predict, weights) for weights in saved.folds], grid.spacing)
    for case, scans in progress_bar("predicting", len(studies), "case", iterable=studies.items()):
        volume = preprocess_study(scans, grid)
        restored = volume.restore(ensemble(volume.image))
        detections = EXTRACTION(restored)
        write_volume(folder / f"{case}_detection_map.mha", detections, volume.original_grid, synthetic=synthetic)
        if probabilities:
            write_volume(folder / "probabilities" / f"{case}.mha", restored, volume.original_grid, synthetic=synthetic)
        yield {"case": case, "confidence": round(float(np.max(detections)), 6)}


def _as_planned(saved: "SavedModel", images: Path, folder: Path, probabilities: bool) -> Iterator[dict[str, Any]]:
    """Labels in the images' own format, as nnU-Net writes them."""
    blueprint = cast(Any, saved.model.parts).blueprint
    description, scorer = schema.parse(blueprint.dataset, Description, "dataset.json"), Outlines(blueprint.contours)
    preparation = Preparation(blueprint.plans, blueprint.configuration, description)
    ensemble = mean_of([partial(saved.model.predict, weights) for weights in saved.folds], saved.spacing, scorer)
    cases = find_images(images, description.file_ending)
    for case, scans in progress_bar("predicting", len(cases), "case", iterable=cases.items()):
        volume = preparation.volume(scans)
        logits = ensemble(volume.image)
        labels, chances = scorer.marked(volume.restore(logits)), volume.restore(softmax(logits, 0))
        description.reader().write_seg(labels, str(folder / f"{case}{description.file_ending}"), volume.properties)
        counts = np.bincount(labels.ravel(), minlength=len(description.classes)).tolist()
        row: dict[str, Any] = {
            f"voxels of {name}": count for name, count in zip(description.classes, counts, strict=True)
        }
        del row["voxels of background"]
        if saved.notes.get("lesions"):
            np.save(folder / f"{case}_detection_map.npy", detections := EXTRACTION(chances[1]))
            row["confidence"] = round(float(np.max(detections)), 6)
        if probabilities:
            chances[0] = 1 - chances[1:].sum(0)
            (folder / "probabilities").mkdir(exist_ok=True)
            np.savez_compressed(folder / "probabilities" / f"{case}.npz", probabilities=chances)
        yield {"case": case} | row
