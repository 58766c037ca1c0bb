"""The stock nnunetv2, in this process: no fork of it, no folders of its own and no environment variables."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.loss.nnUNetTrainerCELoss import nnUNetTrainerCELoss
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import Tensor, nn

from fedbench.batching import one_thread
from fedbench.learners.imaging.batches import Batch
from fedbench.learners.imaging.cases import CHANNELS, CLASSES, Cases
from fedbench.learners.imaging.nnunet_plans import CONFIGURATION, DATASET, plans_json
from fedbench.learners.imaging.plans import Plan

TRAINERS: dict[str, Any] = {"dice+ce": nnUNetTrainer, "ce": nnUNetTrainerCELoss}
MIRROR_AXES = (0, 1, 2)
FOREGROUND_SHARE = 0.33


class _Trainer(nnUNetTrainer):
    """Lends the trainer's builders. Its own constructor would print, and open logs under `nnUNet_results`."""

    def __init__(self, plan: Plan) -> None:
        self.plans_manager = PlansManager(plans_json(plan))
        self.configuration_manager = self.plans_manager.get_configuration(CONFIGURATION)
        self.label_manager = self.plans_manager.get_label_manager(DATASET)
        self.enable_deep_supervision, self.is_ddp = True, False

    def _do_i_compile(self) -> bool:
        return False

    def print_to_log_file(self, *arguments: Any, **options: Any) -> None:
        pass


@dataclass(frozen=True)
class _Dataset:
    """`Cases`, as nnU-Net's loader reads them."""

    cases: Cases

    @property
    def identifiers(self) -> list[str]:
        return list(self.cases.names)

    def load_case(self, name: str) -> tuple[np.ndarray, np.ndarray, None, dict[str, Any]]:
        volume = self.cases.read(name)
        mask = volume.mask[None]
        lesion_voxels = np.transpose(np.unravel_index(np.flatnonzero(mask > 0), mask.shape))
        return volume.image, mask, None, {"class_locations": {1: lesion_voxels}}


@dataclass(frozen=True)
class _Sampler:
    loader: nnUNetDataLoader

    def __call__(self) -> Batch:
        # The loader's `generate_train_batch` gives the same, but first searches all loaded libraries for thread pools.
        with torch.no_grad(), one_thread():
            patches = [self._patch(position, name) for position, name in enumerate(self.loader.get_indices())]
        masks = zip(*(patch["segmentation"] for patch in patches), strict=True)
        return torch.stack([patch["image"] for patch in patches]), [torch.stack(scale) for scale in masks]

    def _patch(self, position: int, name: str) -> dict[str, Any]:
        loader = self.loader
        image, mask, _, properties = loader._data.load_case(name)
        corners = loader.get_bbox(image.shape[1:], loader.get_do_oversample(position), properties["class_locations"])
        box = np.transpose(corners).tolist()
        image, mask = crop_and_pad_nd(image, box, 0), crop_and_pad_nd(mask, box, -1, cast_cropped_to=np.int16)
        return loader.transforms(image=torch.from_numpy(image), segmentation=torch.from_numpy(mask))


class _Placed(nn.Module):
    """Hides a network's layers from the predictor, which would move them all to their device again for each study."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.forward = network.forward


class NnUNetParts:
    def __init__(self, plan: Plan, loss: str, mirror: bool, positive_share: float | None) -> None:
        self.plan, self.loss, self.mirror, self.positive_share = plan, loss, mirror, positive_share
        self._trainer = _Trainer(plan)
        self._criterion = TRAINERS[loss]._build_loss(self._trainer)

    def network(self) -> nn.Module:
        trainer = self._trainer
        return trainer.build_network_architecture(
            trainer.plans_manager, trainer.configuration_manager, CHANNELS, CLASSES
        )

    def heads(self, network: Any) -> nn.Module:
        return network.decoder.seg_layers

    def criterion(self, network: Any, images: Tensor, masks: list[Tensor]) -> Tensor:
        network.decoder.deep_supervision = True
        # On a GPU, autocast takes the softmax in float32. On a CPU it does not.
        return self._criterion([logits.float() for logits in network(images)], masks)

    def sampler(self, cases: Cases, batch_size: int) -> Callable[[], Batch]:
        trainer, patch = self._trainer, list(self.plan.patch)
        rotation, in_plane, crop, mirror_axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        scales = trainer._get_deep_supervision_scales()
        transforms = trainer.get_training_transforms(patch, rotation, scales, mirror_axes, in_plane)
        for step in transforms.transforms:
            # The blur would time two algorithms and keep the faster, so that a rerun could round differently.
            if isinstance(blur := getattr(step, "transform", None), GaussianBlurTransform):
                blur.benchmark = False
        sampling = (trainer.label_manager, FOREGROUND_SHARE, cases.chances(self.positive_share))
        return _Sampler(nnUNetDataLoader(_Dataset(cases), batch_size, crop, patch, *sampling, transforms=transforms))

    def logits(self, network: Any, image: Tensor, device: torch.device) -> Tensor:
        trainer, network.decoder.deep_supervision = self._trainer, False
        with contextlib.redirect_stdout(io.StringIO()):
            predictor = nnUNetPredictor(use_mirroring=self.mirror, device=device, allow_tqdm=False)
        predictor.manual_initialization(
            _Placed(network), trainer.plans_manager, trainer.configuration_manager, None, DATASET, "", MIRROR_AXES
        )
        return predictor.predict_sliding_window_return_logits(image)
