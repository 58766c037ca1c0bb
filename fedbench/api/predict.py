"""Applying a saved model to new patients: a table's rows, or images."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedbench.datasets.harmonize.mapping import MappingSource
from fedbench.datasets.picai import Preprocessing, find_scans, preprocess_study, write_volume
from fedbench.datasets.picai.studies import SCAN_NAMES
from fedbench.deployment.table_model import MODEL, is_table_model
from fedbench.engine.images.ensemble import mean_of
from fedbench.errors import FedbenchError, require
from fedbench.files import write_text
from fedbench.outcomes.segmentation import EXTRACTION
from fedbench.outputs import check_output, output_folder
from fedbench.progress import log, progress_bar
from fedbench.report.tables import render


def predict(
    model: str | Path,
    images: str | Path,
    out: str | Path,
    *,
    probabilities: bool = False,
    overwrite: bool = False,
    site: str | None = None,
    mapping: MappingSource = None,
) -> pd.DataFrame:
    """Apply a model that `train` saved, and return a row for each patient.

    For a table's model, `images` is the patients' file and `out` a CSV file. `site` picks that site's own version of
    the model, and `mapping` names headers and words that are not the model's.

    For MRI, `out` gets `CASE_detection_map.mha`, on its T2W's grid, for each study under `images`. A study is
    `CASE_t2w`, `CASE_adc` and `CASE_hbv`, as `.mha` or NIfTI. `probabilities` keeps the ensemble's maps.
    """
    if is_table_model(Path(model)):
        from fedbench.api.final import predict_table

        return predict_table(Path(model), Path(images), Path(out), site, mapping, overwrite)
    if site is not None or mapping is not None or Path(images).is_file():
        raise FedbenchError(f"{model} has no {MODEL}. For a table, name the folder that `fedbench train` wrote.")
    check_output(Path(out), overwrite)
    if not (studies := find_scans(Path(images))):
        raise FedbenchError(f"{images} holds no scans named {SCAN_NAMES}.")
    require("nnunetv2", "nnunet")
    from fedbench.learners.imaging.nnunet_folder import read_model

    saved = read_model(Path(model))
    settings: Any = (tuple(saved.notes.get("shape", ())), saved.spacing)
    grid, synthetic = Preprocessing(*settings), saved.notes.get("data") == "synthetic"
    if synthetic:
        log.warning("This model was trained on synthetic phantoms. Its output says nothing about a real patient.")
    ensemble = mean_of([partial(saved.model.predict, weights) for weights in saved.folds], grid.spacing)
    rows = []
    with output_folder(Path(out), overwrite) as folder:
        for case, scans in progress_bar("predicting", len(studies), "case", iterable=studies.items()):
            volume = preprocess_study(scans, grid)
            restored = volume.restore(ensemble(volume.image))
            detections = EXTRACTION(restored)
            write_volume(folder / f"{case}_detection_map.mha", detections, volume.original_grid, synthetic=synthetic)
            if probabilities:
                path = folder / "probabilities" / f"{case}.mha"
                write_volume(path, restored, volume.original_grid, synthetic=synthetic)
            rows.append((case, round(float(np.max(detections)), 6), "synthetic" if synthetic else "real"))
        cases = pd.DataFrame(rows, columns=["case", "confidence", "training_data"])
        write_text(folder / "cases.csv", render(cases, "csv"))
    return cases
