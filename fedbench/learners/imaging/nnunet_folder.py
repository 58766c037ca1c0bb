"""nnU-Net's folder of a trained model: `plans.json`, `dataset.json` and `fold_K/checkpoint_final.pth`."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedbench.learners.imaging.model import SegmentationModel, flatten
from fedbench.learners.imaging.nnunet_parts import TRAINERS, NnUNetParts
from fedbench.learners.imaging.nnunet_plans import CONFIGURATION, DATASET, Blueprint, plan_in, plans_json
from fedbench.learners.imaging.recipe import TrainerSettings
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import atomic_file, read_json, write_json

FORMAT, OWN_IMAGES = 1, 2
"""A model on PI-CAI's grid, and one of a user's own images, which nnU-Net itself preprocesses."""
CHECKPOINT = "checkpoint_final.pth"


def write_model(
    folder: Path, folds: Iterable[tuple[Any, Tensor]], spacing: Sequence[float] | None, notes: Mapping[str, Any]
) -> None:
    """`folds` are nnU-Net models with their weights. `notes` go into `dataset.json`, where nnU-Net ignores them.

    `spacing` is that of a fixed grid. A user's own images have theirs in the plan.
    """
    for fold, (model, weights) in enumerate(folds):
        parts = model.parts
        state = model.network_with(weights).state_dict(keep_vars=True)
        # The state lists most tensors twice, and those must stay one in the file.
        copies = {id(one): one.detach().to("cpu", memory_format=torch.contiguous_format) for one in state.values()}
        checkpoint = {
            "network_weights": {name: copies[id(one)] for name, one in state.items()},
            "trainer_name": TRAINERS[parts.loss].__name__,
            "init_args": {"configuration": parts.blueprint.configuration, "fold": fold},
            "inference_allowed_mirroring_axes": parts.mirror_axes if parts.mirror else None,
        }
        with atomic_file(folder / f"fold_{fold}" / CHECKPOINT) as scratch, scratch.open("wb") as file:
            torch.save(checkpoint, file)
    blueprint = parts.blueprint
    write_json(
        folder / "plans.json",
        plans_json(parts.plan, spacing, blueprint.own["batch_dice"]) if spacing else blueprint.plans,
    )
    own = {"format": FORMAT if spacing else OWN_IMAGES, "mirror": parts.mirror, "folds": fold + 1, **notes}
    write_json(folder / "dataset.json", {**blueprint.dataset, "fedbench": own})


@dataclass(frozen=True, eq=False)
class SavedModel:
    model: SegmentationModel
    folds: Sequence[Tensor]
    """Each fold's weights."""
    spacing: tuple[float, ...]
    notes: Mapping[str, Any]


def read_model(folder: Path) -> SavedModel:
    """Checkpoints are read as tensors only, so a stranger's model executes nothing."""
    if not (folder / "plans.json").is_file() or not (folder / "dataset.json").is_file():
        raise FedbenchError(
            f"{folder} is not a model: it lacks plans.json or dataset.json. "
            "`fedbench train --out DIR` writes one as DIR/models/ARM."
        )
    try:
        dataset, plans = (read_json(folder / name) for name in ("dataset.json", "plans.json"))
        if (notes := dataset["fedbench"])["format"] not in (FORMAT, OWN_IMAGES):
            raise FedbenchError(f"{folder} has format {notes['format']}, which this fedbench cannot read. Upgrade it.")
        if notes["format"] == FORMAT:
            configuration = plans["configurations"][CONFIGURATION]
            blueprint = Blueprint(plans_json(plan_in(configuration)), DATASET)
        else:
            blueprint = Blueprint(plans, dataset, next(iter(plans["configurations"])))
            configuration = blueprint.own
        parts = NnUNetParts(blueprint, "ce", bool(notes["mirror"]), None)
        folds, spacing = range(notes["folds"]), tuple(configuration["spacing"])
    except (KeyError, TypeError, ValueError) as error:
        raise FedbenchError(
            f"fedbench did not write {folder}, or it was edited ({error!r}). Use nnUNetv2_predict for other models."
        ) from error
    network = parts.network()

    def weights(path: Path) -> Tensor:
        try:
            network.load_state_dict(torch.load(path, "cpu", weights_only=True)["network_weights"])
        except (RuntimeError, OSError, EOFError, KeyError, pickle.UnpicklingError) as error:
            raise FedbenchError(f"{path} is missing or damaged, or does not fit plans.json.") from error
        return flatten(list(network.parameters()))

    stored = [weights(folder / f"fold_{fold}" / CHECKPOINT) for fold in folds]
    if notes["format"] == FORMAT:
        return SavedModel(SegmentationModel(parts, TrainerSettings()), stored, spacing, notes)
    # As nnU-Net's own predictor computes: in float32 on a CPU.
    recipe = TrainerSettings(mixed_precision=torch.cuda.is_available())
    return SavedModel(SegmentationModel(parts, recipe, blueprint.contours), stored, spacing, notes)
