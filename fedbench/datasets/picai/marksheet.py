"""Studies as PI-CAI's marksheet, folds and masks describe them."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedbench.datasets.scans.studies import Study
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import read_json

MARKSHEET = "clinical_information/marksheet.csv"
EXPERT_MASKS = "csPCa_lesion_delineations/human_expert/resampled"


def read_studies(
    labels: Path, splits: Path, mask_folders: Sequence[str], scans: Mapping[str, tuple[Path, ...]]
) -> tuple[Study, ...]:
    """The marksheet's cases. Each takes its mask from the first of `mask_folders`, under `labels`, that has one."""
    fold_of = {case: fold for fold, split in enumerate(read_json(splits)) for case in split["val"]}
    masks = {path.name: path for folder in reversed(mask_folders) for path in (labels / folder).glob("*.nii.gz")}
    studies = []
    with (labels / MARKSHEET).open(encoding="utf-8", newline="") as marksheet:
        for row in csv.DictReader(marksheet):
            case = f"{row['patient_id']}_{row['study_id']}"
            if (mask := masks.get(f"{case}.nii.gz")) is None:
                raise FedbenchError(f"{case} has no mask under {labels}.")
            positive = row["case_csPCa"] == "YES"
            studies.append(
                Study(case, row["patient_id"], row["center"], positive, fold_of[case], mask, scans.get(case, ()))
            )
    return tuple(sorted(studies, key=lambda study: study.case))
