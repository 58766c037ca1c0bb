"""An ensemble as one of nnU-Net's trained models."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from fedbench.datasets import card
from fedbench.engine.arms import Arm
from fedbench.imaging.benchmark import ImagingBenchmark
from fedbench.imaging.scoring import LESIONS


def save_model(
    folder: Path, benchmark: ImagingBenchmark, arm: Arm, round: int, folds: Iterable[tuple[Any, Tensor]]
) -> None:
    from fedbench.learners.imaging.nnunet_folder import write_model

    grid = benchmark.grid
    notes: dict[str, Any] = {
        "benchmark": benchmark.name,
        "data": "synthetic" if benchmark.synthetic else "real",
        "centres": arm.hospitals,
        "round": round,
    }
    if grid:
        notes |= {"terms": card(benchmark.name).terms, "shape": grid.shape}
    else:
        notes |= {"lesions": benchmark.scorer is LESIONS, "orientation": benchmark.orientation()}
    write_model(folder, folds, grid.spacing if grid else None, notes)
