"""The two imaging learners. Both are plain values, which can be sent to other processes."""

from dataclasses import dataclass, field

from torch import Tensor

from fedbench.core import Strategy
from fedbench.errors import require, unknown_name
from fedbench.learners.imaging.cases import Cases
from fedbench.learners.imaging.fingerprint import fingerprint
from fedbench.learners.imaging.model import SegmentationModel
from fedbench.learners.imaging.plans import SMALL_PLAN, Plan
from fedbench.learners.imaging.recipe import Recipe

LOSSES = ("dice+ce", "ce")


@dataclass(frozen=True)
class NnUNet:
    """nnunetv2's network, loss, patch sampling, augmentation and sliding-window predictor."""

    plan: Plan | None = None
    """None lets nnU-Net's planner make one from the silos' merged fingerprints."""
    recipe: Recipe = field(default_factory=Recipe)
    loss: str = "dice+ce"
    mirror: bool = True
    """Predict the mean of all eight mirrorings, as nnU-Net does."""

    def __post_init__(self) -> None:
        if self.loss not in LOSSES:
            raise unknown_name("loss", self.loss, LOSSES)

    def needs_survey(self, strategy: Strategy) -> int:
        return int(self.plan is None)

    def survey(self, rows: Cases, *earlier: Tensor) -> Tensor:
        return fingerprint(rows)

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> SegmentationModel:
        require("nnunetv2", "nnunet")
        from fedbench.learners.imaging.nnunet_parts import NnUNetParts
        from fedbench.learners.imaging.nnunet_plans import plan_from

        plan = self.plan or plan_from(survey)
        return SegmentationModel(NnUNetParts(plan, self.loss, self.mirror, self.recipe.positive_share), self.recipe)


@dataclass(frozen=True)
class MonaiUNet:
    """MONAI's residual U-Net with Dice + cross-entropy, on flipped patches. It does not need nnU-Net."""

    plan: Plan = SMALL_PLAN
    """Its kernels are not used: all are 3 x 3 x 3."""
    recipe: Recipe = field(default_factory=Recipe)

    def needs_survey(self, strategy: Strategy) -> int:
        return 0

    def survey(self, rows: Cases, *earlier: Tensor) -> Tensor:
        return fingerprint(rows)

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> SegmentationModel:
        require("monai", "imaging")
        from fedbench.learners.imaging.monai_parts import MonaiParts

        return SegmentationModel(MonaiParts(self.plan, self.recipe.positive_share), self.recipe)
