"""What an imaging benchmark's kept work is named after."""

import dataclasses
from pathlib import Path
from typing import Any

from fedbench import keys
from fedbench.core import Budget
from fedbench.datasets.picai import Preprocessing
from fedbench.engine.methods import Method
from fedbench.files import write_text
from fedbench.learners.imaging import MonaiUNet, NnUNet, Recipe
from fedbench.learners.imaging.plans import Plan

keys.freeze(Preprocessing, "Preprocessing", "shape", "spacing")
keys.freeze(NnUNet, "NnUNet", "plan", "recipe", "loss", "mirror")
keys.freeze(MonaiUNet, "MonaiUNet", "plan", "recipe")
keys.freeze(Plan, "Plan", "patch", "batch_size", "features", "kernels", "strides")
keys.freeze(
    Recipe,
    "Recipe",
    *("schedule", "epoch_steps", "momentum", "weight_decay", "max_gradient_norm", "positive_share", "mixed_precision"),
    never=("workers",),
)


ARITHMETIC = "arithmetic.txt"


def for_arithmetic(folder: Path, arithmetic: str) -> Path:
    """An arm's folder, unless it was begun under another arithmetic. Version 0.1 recorded none, so its work goes on."""
    record = folder / ARITHMETIC
    if not record.exists() or record.read_text("utf-8").strip() == arithmetic:
        return folder
    return folder.with_name(f"{folder.name}-{keys.digest(arithmetic)[:8]}")


def claim(folder: Path, arithmetic: str) -> None:
    write_text(folder / ARITHMETIC, arithmetic + "\n")


def threshold_key(version: int, data: str, grid: Preprocessing | None) -> str:
    return keys.digest(version, data, grid)[:16]


def training_keys(
    version: int, method: Method, learner: Any, data: str, grid: Preprocessing | None, budget: Budget, seed: int
) -> tuple[str, str]:
    """The key of an arm's folder, and the one that version 0.1 gave it, which spelled `mu=1` and `mu=1.0` apart."""
    # Weeks of training must be found again after an upgrade, so neither fedbench's version nor its own files count.
    code = None if method.ships_with_fedbench else method.code_key
    own = {field.name for field in dataclasses.fields(method.strategy)}

    def key(written: dict[str, str]) -> str:
        strategy = keys.Spelled(keys.spell(method.strategy, **written))
        shared = keys.Spelled(keys.spell(budget, **{name: written[name] for name in written.keys() - own}))
        return keys.digest((version, code, strategy, learner), data, grid, shared, seed)[:16]

    return key({}), key({name: repr(value) for name, value in method.as_given.items()})
