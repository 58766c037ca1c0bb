"""Preparing an MRI dataset for training."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedbench import datasets
from fedbench.datasets import picai
from fedbench.datasets.fetch import check_free_space
from fedbench.datasets.picai.nnunet_raw import write_nnunet_raw
from fedbench.datasets.picai.studies import check_folds
from fedbench.errors import FedbenchError, unknown_name
from fedbench.outputs import check_output, output_folder

MRI_DATASETS = ("picai", "picai-phantom")


def preprocess(
    name: str,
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
) -> picai.Prepared:
    """Fill the cache with a dataset's preprocessed studies, and with `nnunet_raw` write them for nnU-Net too.

    `folds` keeps the validation cases of those folds, and `available` the studies whose images are here.
    `shape` and `spacing` are (z, y, x), and default to the dataset's.
    """
    if name not in MRI_DATASETS:
        raise unknown_name("MRI dataset", name, MRI_DATASETS)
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
