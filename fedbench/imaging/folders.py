"""What an imaging benchmark's kept work is named after."""

from pathlib import Path
from typing import Any

from fedbench.core import Budget
from fedbench.datasets.scans.studies import Preprocessing
from fedbench.engine.methods import Method
from fedbench.learners.imaging import MonaiUNet, NnUNet, TrainerSettings
from fedbench.learners.imaging.plans import Plan
from fedbench.utils import keys

keys.freeze(Preprocessing, "Preprocessing", "shape", "spacing")
keys.freeze(NnUNet, "NnUNet", "plan", "recipe", "loss", "mirror")
keys.freeze(MonaiUNet, "MonaiUNet", "plan", "recipe")
keys.freeze(Plan, "Plan", "patch", "batch_size", "features", "kernels", "strides")
keys.freeze(
    TrainerSettings,
    "Recipe",
    *("schedule", "epoch_steps", "momentum", "weight_decay", "max_gradient_norm", "positive_share", "mixed_precision"),
    never=("workers",),
)


ARITHMETIC = "arithmetic.txt"


def for_arithmetic(folder: Path, arithmetic: str) -> Path:
    """An arm's folder, unless it was begun under another arithmetic. Work that recorded none goes on under any."""
    record = folder / ARITHMETIC
    if not record.exists() or record.read_text("utf-8").strip() == arithmetic:
        return folder
    return folder.with_name(f"{folder.name}-{keys.digest(arithmetic)[:8]}")


def key_parts(
    method: Method, learner: Any, data: str, grid: Preprocessing | None, budget: Budget, seed: int
) -> tuple[Any, ...]:
    """Return all that an arm's weights depend on.

    Weeks of training must be found again after an upgrade, so no version counts, nor do fedbench's own files.
    """
    code = None if method.ships_with_fedbench else method.code_key
    return code, method.strategy, learner, data, grid, budget, seed


def training_key(parts: tuple[Any, ...]) -> str:
    return keys.digest(*parts)[:16]
