"""An ensemble as one of nnU-Net's trained models."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from fedbench.datasets import card
from fedbench.engine.arms import Arm
from fedbench.engine.benchmark import Benchmark
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.imaging.scoring import LESIONS


def save_model(folder: Path, benchmark: Benchmark, arm: Arm, round: int, folds: Iterable[tuple[Any, Tensor]]) -> None:
    from fedbench.learners.imaging.nnunet_folder import write_model

    evaluator = ScanEvaluator(benchmark)
    grid = evaluator.data.grid
    notes: dict[str, Any] = {
        "benchmark": benchmark.name,
        "data": "synthetic" if benchmark.synthetic else "real",
        "centres": arm.hospitals,
        "round": round,
    }
    if grid:
        notes |= {"terms": card(benchmark.name).terms, "shape": grid.shape}
    else:
        notes |= {"lesions": evaluator.scorer is LESIONS, "orientation": evaluator.data.orientation()}
    write_model(folder, folds, grid.spacing if grid else None, notes)
