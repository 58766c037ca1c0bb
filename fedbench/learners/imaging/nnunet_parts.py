"""The stock nnunetv2, in this process: no fork of it, no folders of its own and no environment variables."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Mapping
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

from fedbench.learners.imaging.augmentation import Augmentation
from fedbench.learners.imaging.batches import Batch, Crops
from fedbench.learners.imaging.cases import Cases
from fedbench.learners.imaging.nnunet_plans import Blueprint, plan_in
from fedbench.utils.batching import one_thread

TRAINERS: dict[str, Any] = {"dice+ce": nnUNetTrainer, "ce": nnUNetTrainerCELoss}
FOREGROUND_SHARE = 0.33


class _Trainer(nnUNetTrainer):
    """Lends the trainer's builders. Its own constructor would print, and open logs under `nnUNet_results`."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.plans_manager = PlansManager(blueprint.plans)
        self.configuration_manager = self.plans_manager.get_configuration(blueprint.configuration)
        self.label_manager = self.plans_manager.get_label_manager(blueprint.dataset)
        self.enable_deep_supervision, self.is_ddp = True, False

    def _do_i_compile(self) -> bool:
        return False

    def print_to_log_file(self, *arguments: Any, **options: Any) -> None:
        pass


@dataclass(frozen=True)
class _Dataset:
    """`Cases`, as nnU-Net's loader reads them."""

    cases: Cases
    labels: tuple[int, ...]

    @property
    def identifiers(self) -> list[str]:
        return list(self.cases.names)

    def load_case(self, name: str) -> tuple[np.ndarray, np.ndarray, None, dict[str, Any]]:
        volume = self.cases.read(name)
        mask = volume.mask[None]
        return volume.image, mask, None, {"class_locations": _Places(mask, self.labels)}


class _Places(Mapping[int, np.ndarray]):
    """Each label's voxels. They are searched for only in the patches that are centred on one."""

    def __init__(self, mask: np.ndarray, labels: tuple[int, ...]) -> None:
        self._labels = labels
        self._of = functools.cache(
            lambda label: np.transpose(np.unravel_index(np.flatnonzero(mask == label), mask.shape))
        )

    def __getitem__(self, label: int) -> np.ndarray:
        return self._of(label)

    def __iter__(self) -> Iterator[int]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)


@dataclass(frozen=True)
class _Sampler:
    loader: nnUNetDataLoader

    def __call__(self) -> Batch | Crops:
        # The loader's `generate_train_batch` gives the same, but first searches all loaded libraries for thread pools.
        with torch.no_grad(), one_thread():
            patches = [self._patch(position, name) for position, name in enumerate(self.loader.get_indices())]
        if self.loader.transforms is None:
            images, labels = (torch.stack([patch[key] for patch in patches]) for key in ("image", "segmentation"))
            return Crops(images, labels, int(np.random.randint(2**31)))
        masks = zip(*(patch["segmentation"] for patch in patches), strict=True)
        return torch.stack([patch["image"] for patch in patches]), [torch.stack(scale) for scale in masks]

    def _patch(self, position: int, name: str) -> dict[str, Any]:
        loader = self.loader
        image, mask, _, properties = loader._data.load_case(name)
        corners = loader.get_bbox(image.shape[1:], loader.get_do_oversample(position), properties["class_locations"])
        box = np.transpose(corners).tolist()
        image, mask = crop_and_pad_nd(image, box, 0), crop_and_pad_nd(mask, box, -1, cast_cropped_to=np.int16)
        flat = 0 if loader.patch_size_was_2d else slice(None)
        patch = {"image": torch.from_numpy(image[:, flat]), "segmentation": torch.from_numpy(mask[:, flat])}
        return loader.transforms(**patch) if loader.transforms else patch


class _Placed(nn.Module):
    """Hides a network's layers from the predictor, which would move them all to their device again for each study."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.forward = network.forward


class NnUNetParts:
    def __init__(
        self, blueprint: Blueprint, loss: str, mirror: bool, positive_share: float | None, flips: bool = True
    ) -> None:
        self.blueprint, self.loss, self.mirror, self.positive_share = blueprint, loss, mirror, positive_share
        self.plan, self.channels = plan_in(blueprint.own), len(blueprint.dataset["channel_names"])
        self.flips = flips
        self.mirror_axes = tuple(range(len(self.plan.patch)))
        self._trainer = _Trainer(blueprint)
        self._criterion = TRAINERS[loss]._build_loss(self._trainer)

    def network(self) -> nn.Module:
        trainer = self._trainer
        return trainer.build_network_architecture(
            trainer.plans_manager, trainer.configuration_manager, self.channels, len(self.blueprint.dataset["labels"])
        )

    def heads(self, network: Any) -> nn.Module:
        return network.decoder.seg_layers

    def criterion(self, network: Any, images: Tensor, masks: list[Tensor]) -> Tensor:
        network.decoder.deep_supervision = True
        # On a GPU, autocast takes the softmax in float32. On a CPU it does not.
        return self._criterion([logits.float() for logits in network(images)], masks)

    @functools.cached_property
    def augmentation(self) -> Augmentation:
        rotation, in_plane, *_ = self._trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        scales, masked = self._trainer._get_deep_supervision_scales(), self.blueprint.own["use_mask_for_norm"]
        return Augmentation(self.plan.patch, rotation[1], in_plane, scales, masked, self.flips)

    def sampler(self, cases: Cases, batch_size: int, crops: bool = False) -> Callable[[], Batch | Crops]:
        trainer, patch = self._trainer, list(self.plan.patch)
        rotation, in_plane, crop, mirror_axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        scales, masked = trainer._get_deep_supervision_scales(), self.blueprint.own["use_mask_for_norm"]
        flipped = mirror_axes if self.flips else None
        transforms = trainer.get_training_transforms(patch, rotation, scales, flipped, in_plane, masked)
        for step in transforms.transforms:
            # The blur would time two algorithms and keep the faster, so that a rerun could round differently.
            if isinstance(blur := getattr(step, "transform", None), GaussianBlurTransform):
                blur.benchmark = False
        sampling = (trainer.label_manager, FOREGROUND_SHARE, cases.chances(self.positive_share))
        dataset = _Dataset(cases, tuple(trainer.label_manager.foreground_labels))
        loader = nnUNetDataLoader(dataset, batch_size, crop, patch, *sampling, transforms=None if crops else transforms)
        return _Sampler(loader)

    def logits(self, network: Any, image: Tensor, device: torch.device) -> Tensor:
        trainer, network.decoder.deep_supervision = self._trainer, False
        with contextlib.redirect_stdout(io.StringIO()):
            predictor = nnUNetPredictor(use_mirroring=self.mirror, device=device, allow_tqdm=False)
        managers = (trainer.plans_manager, trainer.configuration_manager)
        predictor.manual_initialization(_Placed(network), *managers, None, self.blueprint.dataset, "", self.mirror_axes)
        return predictor.predict_sliding_window_return_logits(image)
