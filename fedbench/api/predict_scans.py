"""Applying a saved nnU-Net to new images."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from scipy.special import softmax

from fedbench.datasets.scans.studies import Preprocessing
from fedbench.datasets.scans.volumes import write_volume
from fedbench.imaging.ensemble import mean_of
from fedbench.imaging.scoring import Outlines
from fedbench.importing import new_studies
from fedbench.importing.images.folders import find_images
from fedbench.importing.images.formats import lossless_ending
from fedbench.importing.images.prepared import Preparation
from fedbench.importing.images.raw import Description
from fedbench.outcomes.segmentation import EXTRACTION
from fedbench.report.tables import render
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError, require
from fedbench.utils.files import write_text
from fedbench.utils.outputs import check_output, output_folder
from fedbench.utils.progress import log, progress_bar

if TYPE_CHECKING:
    from fedbench.learners.imaging.nnunet_folder import SavedModel


def predict_scans(
    model: Path, images: Path, out: Path, probabilities: bool, overwrite: bool, series: Mapping[str, str] | None
) -> pd.DataFrame:
    """Write each case's maps or labels into `out`, and return a row for each. The arguments are `predict`'s."""
    check_output(out, overwrite)
    require("nnunetv2", "nnunet")
    from fedbench.learners.imaging.nnunet_folder import FORMAT, read_model

    saved = read_model(model)
    if synthetic := saved.notes.get("data") == "synthetic":
        log.warning("This model was trained on synthetic images. Its output says nothing about a real patient.")
    studies = new_studies.find(images, series) if saved.notes["format"] == FORMAT else None
    with output_folder(out, overwrite) as folder:
        if studies is not None:
            rows = _on_the_grid(saved, studies, folder, probabilities)
        else:
            rows = _as_planned(saved, images, folder, probabilities)
        cases = pd.DataFrame(list(rows)).assign(training_data="synthetic" if synthetic else "real")
        write_text(folder / "cases.csv", render(cases, "csv"))
    if studies is not None:
        studies.check_all_done(out)
    return cases


def _on_the_grid(
    saved: "SavedModel", studies: new_studies.NewStudies, folder: Path, probabilities: bool
) -> Iterator[dict[str, Any]]:
    settings: Any = (tuple(saved.notes.get("shape", ())), saved.spacing)
    grid, synthetic = Preprocessing(*settings), saved.notes.get("data") == "synthetic"
    ensemble = mean_of([partial(saved.model.predict, weights) for weights in saved.folds], grid.spacing)
    for case in progress_bar("predicting", len(studies.scans), "case", iterable=studies.scans):
        if (prepared := studies.prepare(case, grid)) is None:
            continue
        volume = prepared[0]
        chances, place = ensemble(volume.image), volume.original_grid
        detections = volume.detect(chances, EXTRACTION)
        write_volume(folder / f"{case}_detection_map.mha", detections, place, synthetic=synthetic)
        if probabilities:
            write_volume(folder / "probabilities" / f"{case}.mha", volume.restore(chances), place, synthetic=synthetic)
        yield {"case": case, "confidence": round(float(np.max(detections)), 6)}
    studies.check_some_done()
    for case, doubts in sorted(studies.doubts.items()):
        yield {"case": case, "note": " ".join(doubts)}


def _as_planned(saved: "SavedModel", images: Path, folder: Path, probabilities: bool) -> Iterator[dict[str, Any]]:
    """Write each case's labels on its own grid and in its own format."""
    blueprint = cast(Any, saved.model.parts).blueprint
    description, scorer = schema.parse(blueprint.dataset, Description, "dataset.json"), Outlines(blueprint.contours)
    # Only a model that records its orientation was mirrored by the user's choice.
    if description.names_a_side and saved.notes["mirror"] and "orientation" not in saved.notes:
        raise FedbenchError(
            "This model's labels name a side, but it was trained on mirrored images, so it may take left for right. "
            'Train it again. To use it all the same, set "mirror": false in its dataset.json.'
        )
    if not description.turned_to:
        description = dataclasses.replace(description, orientation=saved.notes.get("orientation"))
    preparation = Preparation(blueprint.plans, blueprint.configuration, description)
    ensemble = mean_of([partial(saved.model.predict, weights) for weights in saved.folds], saved.spacing, scorer)
    cases = find_images(images, description)
    preparation.check(list(cases.values()))
    for name, scans in progress_bar("predicting", len(cases), "case", iterable=cases.items()):
        volume = preparation.volume(case := description.read_case(scans))
        logits = ensemble(volume.image)
        labels, chances = scorer.marked(volume.restore(logits)), volume.restore(softmax(logits, 0))
        case.stored.write(folder / f"{name}{lossless_ending(scans[0])}", case.as_stored(labels))
        counts = np.bincount(labels.ravel(), minlength=len(description.classes)).tolist()
        row: dict[str, Any] = {
            f"voxels of {label}": count for label, count in zip(description.classes, counts, strict=True)
        }
        del row["voxels of background"]
        if saved.notes.get("lesions"):
            np.save(folder / f"{name}_detection_map.npy", detections := case.as_stored(EXTRACTION(chances[1])))
            row["confidence"] = round(float(np.max(detections)), 6)
        if probabilities:
            chances[0] = 1 - chances[1:].sum(0)
            (folder / "probabilities").mkdir(exist_ok=True)
            np.savez_compressed(folder / "probabilities" / f"{name}.npz", probabilities=case.as_stored(chances))
        yield {"case": name, "file": scans[0].name} | row
