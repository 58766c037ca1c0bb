"""3-D segmentation networks as learners. nnU-Net and MONAI are imported only when a model is built."""

from fedbench.learners.imaging.cases import Cases
from fedbench.learners.imaging.learners import MonaiUNet, NnUNet
from fedbench.learners.imaging.plans import PAPER_PLAN, SMALL_PLAN, Plan
from fedbench.learners.imaging.recipe import TrainerSettings

__all__ = ["PAPER_PLAN", "SMALL_PLAN", "Cases", "MonaiUNet", "NnUNet", "Plan", "TrainerSettings"]
