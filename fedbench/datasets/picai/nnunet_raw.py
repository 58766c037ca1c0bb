"""Preprocessed studies in nnU-Net's raw layout, a dataset for each centre."""

from pathlib import Path

from fedbench.datasets.scans.named_files import CHANNELS
from fedbench.datasets.scans.preprocessing import Prepared, for_each
from fedbench.datasets.scans.studies import FOLDS, Study
from fedbench.datasets.scans.volumes import write_volume
from fedbench.utils.files import write_json

FIRST_DATASET_ID = 501


def write_nnunet_raw(prepared: Prepared, folder: Path, jobs: int = 1) -> dict[str, Path]:
    """Fill `folder`, for use as `nnUNet_raw`, and return each centre's dataset folder."""
    studies, card = prepared.studies, prepared.studies.card
    suffix = "_synthetic" if card.synthetic else ""
    roots = {
        silo: folder / f"Dataset{number}_{silo}{suffix}"
        for number, silo in enumerate(card.silos, FIRST_DATASET_ID)
        if silo in studies
    }

    def write(study: Study) -> None:
        volume, root = prepared[study.case], roots[study.silo]
        arrays = {f"imagesTr/{study.case}_{number:04}": channel for number, channel in enumerate(volume.image)}
        for name, array in {**arrays, f"labelsTr/{study.case}": volume.mask}.items():
            write_volume(root / f"{name}.nii.gz", array, volume.grid, synthetic=card.synthetic)

    def cases(silo: str, fold: int) -> dict[str, list[str]]:
        return {part: [s.case for s in studies.select(silo, fold=fold, part=part)] for part in ("train", "val")}

    for_each(write, studies.studies, "writing for nnU-Net", jobs)
    for silo, root in roots.items():
        description = {
            "name": root.name,
            "description": f"{card.title}: {silo}",
            "reference": studies.origin,
            "licence": card.terms,
            "channel_names": {str(number): channel.upper() for number, channel in enumerate(CHANNELS)},
            "labels": {"background": 0, "lesion": 1},
            "numTraining": len(studies[silo]),
            "file_ending": ".nii.gz",
        }
        write_json(root / "dataset.json", description)
        write_json(root / "splits_final.json", [cases(silo, fold) for fold in range(FOLDS)])
    return roots
