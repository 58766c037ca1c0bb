"""The two imaging learners. Both are plain values, which can be sent to other processes."""

import json
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedbench.core import Learner, Strategy
from fedbench.learners.imaging.cases import Cases
from fedbench.learners.imaging.fingerprint import fingerprint
from fedbench.learners.imaging.model import SegmentationModel
from fedbench.learners.imaging.plans import SMALL_PLAN, Plan
from fedbench.learners.imaging.recipe import TrainerSettings
from fedbench.utils.errors import require, unknown_name

LOSSES = ("dice+ce", "ce")


class _OnDevice(Learner):
    @property
    def home(self) -> torch.device | None:
        """The device on which a federation keeps its weights, if not the CPU."""
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


@dataclass(frozen=True)
class NnUNet(_OnDevice):
    """nnunetv2's network, loss, patch sampling, augmentation and sliding-window predictor."""

    plan: Plan | None = None
    """None lets nnU-Net's planner make one from the silos' merged fingerprints."""
    recipe: TrainerSettings = field(default_factory=TrainerSettings)
    loss: str = "dice+ce"
    mirror: bool = True
    """Predict the mean of all eight mirrorings, as nnU-Net does."""
    batch_dice: bool | None = True
    """Whether the Dice loss is over a whole batch. None leaves it to the planner."""
    blueprint: str | None = None
    """For a user's own images: a `Blueprint` as text. A `plan` then only changes its patch and batch."""
    contours: bool = False
    """Predict every label's logit, in the place of one for lesions."""
    flips: bool = True
    """Mirror the training patches at random, as nnU-Net does. A network cannot then tell left from right."""

    def __post_init__(self) -> None:
        if self.loss not in LOSSES:
            raise unknown_name("loss", self.loss, LOSSES)

    def needs_survey(self, strategy: Strategy) -> int:
        return int(self.plan is None and self.blueprint is None)

    def survey(self, rows: Cases, *earlier: Tensor) -> Tensor:
        return fingerprint(rows)

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> SegmentationModel:
        require("nnunetv2", "nnunet")
        from fedbench.learners.imaging.nnunet_parts import NnUNetParts
        from fedbench.learners.imaging.nnunet_plans import DATASET, Blueprint, plan_from, plans_json

        if self.blueprint:
            blueprint = Blueprint(**json.loads(self.blueprint))
            blueprint = blueprint.resized(self.plan) if self.plan else blueprint
        else:
            plan, planners = (self.plan, False) if self.plan else plan_from(survey)
            batch_dice = planners if self.batch_dice is None else self.batch_dice and self.loss != "ce"
            blueprint = Blueprint(plans_json(plan, batch_dice=batch_dice), DATASET)
        parts = NnUNetParts(blueprint, self.loss, self.mirror, self.recipe.positive_share, self.flips)
        return SegmentationModel(parts, self.recipe, blueprint.contours if self.contours else None)


@dataclass(frozen=True)
class MonaiUNet(_OnDevice):
    """MONAI's residual U-Net with Dice + cross-entropy, on flipped patches. It does not need nnU-Net."""

    plan: Plan = SMALL_PLAN
    """The plan, whose kernels are not used: all are 3 x 3 x 3."""
    recipe: TrainerSettings = field(default_factory=TrainerSettings)

    def needs_survey(self, strategy: Strategy) -> int:
        return 0

    def survey(self, rows: Cases, *earlier: Tensor) -> Tensor:
        return fingerprint(rows)

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> SegmentationModel:
        require("monai", "imaging")
        from fedbench.learners.imaging.monai_parts import MonaiParts

        return SegmentationModel(MonaiParts(self.plan, self.recipe.positive_share), self.recipe)
