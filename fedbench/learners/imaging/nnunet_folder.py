"""nnU-Net's folder of a trained model: `plans.json`, `dataset.json` and `fold_K/checkpoint_final.pth`."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedbench.errors import FedbenchError
from fedbench.files import atomic_file, read_json, write_json
from fedbench.learners.imaging.model import SegmentationModel, flatten
from fedbench.learners.imaging.nnunet_parts import MIRROR_AXES, TRAINERS, NnUNetParts
from fedbench.learners.imaging.nnunet_plans import CONFIGURATION, DATASET, plan_in, plans_json
from fedbench.learners.imaging.recipe import Recipe

FORMAT = 1
CHECKPOINT = "checkpoint_final.pth"


def write_model(
    folder: Path, folds: Iterable[tuple[Any, Tensor]], spacing: Sequence[float], notes: Mapping[str, Any]
) -> None:
    """`folds` are nnU-Net models with their weights. `notes` go into `dataset.json`, where nnU-Net ignores them."""
    for fold, (model, weights) in enumerate(folds):
        parts = model.parts
        network = model.network_with(weights).to("cpu", memory_format=torch.contiguous_format)
        checkpoint = {
            "network_weights": network.state_dict(),
            "trainer_name": TRAINERS[parts.loss].__name__,
            "init_args": {"configuration": CONFIGURATION, "fold": fold},
            "inference_allowed_mirroring_axes": MIRROR_AXES if parts.mirror else None,
        }
        with atomic_file(folder / f"fold_{fold}" / CHECKPOINT) as scratch, scratch.open("wb") as file:
            torch.save(checkpoint, file)
    write_json(folder / "plans.json", plans_json(parts.plan, spacing))
    own = {"format": FORMAT, "mirror": parts.mirror, "folds": fold + 1, **notes}
    write_json(folder / "dataset.json", {**DATASET, "fedbench": own})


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
        notes = read_json(folder / "dataset.json")["fedbench"]
        if notes["format"] != FORMAT:
            raise FedbenchError(f"{folder} has format {notes['format']}, and this fedbench reads {FORMAT}. Upgrade it.")
        configuration = read_json(folder / "plans.json")["configurations"][CONFIGURATION]
        parts = NnUNetParts(plan_in(configuration), "ce", bool(notes["mirror"]), None)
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
    return SavedModel(SegmentationModel(parts, Recipe()), stored, spacing, notes)
