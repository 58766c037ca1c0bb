"""Applying a saved model to new patients: a table's rows, or images."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from fedbench.final.table_model import MODEL, is_table_model
from fedbench.reading.mapping import MappingSource
from fedbench.utils.errors import FedbenchError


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
    id: str | None = None,
) -> pd.DataFrame:
    """Apply a model that `train` saved, and return a row for each patient.

    For a table's model, `images` is the patients' file and `out` a CSV file. `site` picks that site's own version of
    the model, `mapping` names headers and words that are not the model's, and `id` a column to carry into the output.

    For MRI, `out` gets `CASE_detection_map.mha`, on its T2W's grid, for each study under `images`. A study is
    a folder of DICOM files, among which `series` can choose, or `CASE_t2w`, `CASE_adc` and `CASE_hbv` as `.mha` or
    NIfTI. If some studies are in doubt, the sound ones are written, and then an error names the others.

    A model of your own images takes them named as its dataset's were, in any format and axis order. It writes each
    one's labels on that image's own grid. `probabilities` keeps the ensemble's maps.
    """
    if is_table_model(Path(model)):
        from fedbench.api.predict_table import predict_table

        return predict_table(Path(model), Path(images), Path(out), site, mapping, id, overwrite)
    if site is not None or mapping is not None or id is not None or Path(images).is_file():
        raise FedbenchError(f"{model} has no {MODEL}. For a table, name the folder that `fedbench train` wrote.")
    from fedbench.api.predict_scans import predict_scans

    return predict_scans(Path(model), Path(images), Path(out), probabilities, overwrite, series)
