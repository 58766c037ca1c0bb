"""Imaging checkpoints under `training-v1`, each arm's folder of which is moved once into today's root.

An arm's folder is named after a hash of its settings, so it can be told only when those settings are asked for.
The old root is removed with its last arm, and no old name is tried after that.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedbench.utils import keys
from fedbench.utils.files import remove

OLD_ROOT = "training-v1"
BATCH_DICE = "batch-dice"
"""Marks an arm that was begun with a Dice loss over the batch, before the planner was asked about that."""
STALE = "validate-again"
"""Marks a fold whose rounds were validated by a Dice that skipped the labels which an image lacks."""


def adopt(folder: Path, key_parts: tuple[Any, ...], as_given: Mapping[str, Any], *, chosen_by_dice: bool) -> None:
    """Move the arm's work from the old root to `folder`, with the folders beside it of other arithmetics.

    `key_parts` are its code's key, strategy, learner, data's digest, grid, budget and seed.
    """
    if not (old := folder.parent.with_name(OLD_ROOT)).is_dir():
        return
    arm = folder.name.rpartition("-")[0]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / ".adopting.lock"):
        names = {f"{arm}-{key}": batch_dice for key, batch_dice in _old_keys(key_parts, as_given).items()}
        name = next((name for name in names if any(old.glob(f"{name}*"))), None)
        # The arm's own folder moves last, so that a move that was cut short is taken up again.
        for source in sorted(old.glob(f"{name}*"), reverse=True) if name and not folder.exists() else ():
            if names[str(name)]:
                (source / BATCH_DICE).touch()
            for fold in source.glob("fold-*") if chosen_by_dice else ():
                (fold / "held-out.json").unlink(missing_ok=True)
                (fold / STALE).touch()
            source.rename(folder.with_name(folder.name + source.name.removeprefix(str(name))))
        # Its loose files are the threshold's predictions, which take no training.
        if not any(path.is_dir() for path in old.glob("*")):
            remove(old)


def _old_keys(key_parts: tuple[Any, ...], as_given: Mapping[str, Any]) -> dict[str, bool]:
    """Return the keys that the arm may have, each with whether it means `BATCH_DICE`.

    The first release spelled a number as it was passed, so `mu=1` and `mu=1.0` had two keys.
    """
    code, strategy, learner, data, grid, budget, seed = key_parts
    own, found = {field.name for field in dataclasses.fields(strategy)}, dict[str, bool]()
    learners = {False: learner}
    if getattr(learner, "batch_dice", True) is None:
        learners[True] = dataclasses.replace(learner, batch_dice=True)
    for batch_dice, one in learners.items():
        for written in ({}, {name: repr(value) for name, value in as_given.items()}):
            method = keys.Spelled(keys.spell(strategy, **written))
            shared = keys.Spelled(keys.spell(budget, **{name: written[name] for name in written.keys() - own}))
            found[keys.digest((1, code, method, one), data, grid, shared, seed)[:16]] = batch_dice
    return found
