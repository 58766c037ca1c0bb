"""Preparing an MRI dataset for training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedbench import datasets
from fedbench.datasets import picai
from fedbench.datasets.fetch import check_free_space
from fedbench.datasets.picai.nnunet_raw import write_nnunet_raw
from fedbench.datasets.scans.preprocessing import for_each
from fedbench.datasets.scans.studies import check_folds
from fedbench.importing import new_studies
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.outputs import check_output, output_folder


def preprocess(
    name: str | Path,
    *,
    masks: str | None = None,
    folds: Sequence[int] | None = None,
    available: bool = False,
    shape: tuple[int, int, int] | None = None,
    spacing: tuple[float, float, float] | None = None,
    skip_faulty: bool = False,
    jobs: int = 1,
    nnunet_raw: Path | str | None = None,
    overwrite: bool = False,
    out: Path | str | None = None,
    series: Mapping[str, str] | None = None,
) -> Any:
    """Fill the cache with a dataset's preprocessed studies, and with `nnunet_raw` write them for nnU-Net too.

    `folds` keeps the validation cases of those folds, and `available` the studies whose images are here.
    `shape` and `spacing` are (z, y, x), and default to the dataset's. The result is a `Prepared`.

    `name` may instead be a folder of new studies, such as a scanner's DICOM files. They are written into `out`, and
    the result lists them. `series` picks a channel's DICOM series, as in `{"t2w": "5"}`, or `{"CASE:t2w": "5"}` for one
    study. If some studies are in doubt, the sound ones are written, and then an error names the others.
    """
    if name not in datasets.MRI and Path(name).is_dir():
        if masks or folds or available or (out or nnunet_raw) is None:
            raise FedbenchError("A folder of new studies needs --out, and has no masks or folds.")
        grid = replace(
            default := picai.Preprocessing(), shape=shape or default.shape, spacing=spacing or default.spacing
        )
        check_output(folder := Path(out or nnunet_raw or ""), overwrite)
        _write(found := new_studies.find(Path(name), series), grid, folder, overwrite, jobs)
        found.check_all_done(folder, skip_faulty=skip_faulty)
        return found.done
    if name not in datasets.MRI or not isinstance(name, str):
        raise unknown_name("MRI dataset or folder", str(name), datasets.MRI)
    if out is not None or series:
        raise FedbenchError(f"--out and --series are for a folder of new studies. {name} goes into the cache.")
    if masks and name != "picai":
        raise FedbenchError(f"{name} has one set of masks, so it takes no --masks.")
    check_folds(folds or ())
    if nnunet_raw is not None:
        check_output(Path(nnunet_raw), overwrite)
    studies: picai.Studies = datasets.load(name, masks=masks) if masks else datasets.load(name)
    studies = studies.only(study for study in studies.studies if not folds or study.fold in folds)
    # With no images at all, the error about missing ones says what to do.
    if available and (present := [study for study in studies.studies if study.scans]):
        studies = studies.only(present)
    default = studies.preprocessing
    settings = replace(default, shape=shape or default.shape, spacing=spacing or default.spacing)
    prepared = picai.preprocess(studies, settings, jobs=jobs, skip_faulty=skip_faulty)
    if nnunet_raw is not None:
        check_free_space(
            Path(nnunet_raw).resolve(), len(prepared) * math.prod(settings.shape) * 4 * len(picai.CHANNELS)
        )
        with output_folder(Path(nnunet_raw), overwrite) as folder:
            write_nnunet_raw(prepared, folder, jobs)
    return prepared


def _write(studies: new_studies.NewStudies, grid: picai.Preprocessing, out: Path, overwrite: bool, jobs: int) -> None:
    with output_folder(out, overwrite) as scratch:
        for_each(lambda case: studies.write(case, grid, scratch), list(studies.scans), "preprocessing", jobs)
        studies.check_some_done()
