"""A light U-Net, from MONAI."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from torch import Tensor, nn

from fedbench.learners.imaging.batches import Batch
from fedbench.learners.imaging.cases import CHANNELS, CLASSES, Cases
from fedbench.learners.imaging.plans import Plan

LESION_CENTRED_SHARE = 0.5


class MonaiParts:
    channels, augmentation = CHANNELS, None

    def __init__(self, plan: Plan, positive_share: float | None) -> None:
        self.plan, self.positive_share = plan, positive_share
        self._criterion = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)

    def network(self) -> nn.Module:
        strides: Any = self.plan.strides[1:]
        return UNet(3, CHANNELS, CLASSES, self.plan.features, strides, num_res_units=2, norm="instance")

    def heads(self, network: Any) -> nn.Module:
        return network.model[-1]

    def criterion(self, network: nn.Module, images: Tensor, masks: list[Tensor]) -> Tensor:
        return self._criterion(network(images).float(), masks[0])

    def sampler(self, cases: Cases, batch_size: int, crops: bool = False) -> Callable[[], Batch]:
        return partial(_draw, cases, cases.chances(self.positive_share), batch_size, self.plan.patch)

    def logits(self, network: nn.Module, image: Tensor, device: torch.device) -> Tensor:
        logits: Any = sliding_window_inference(image[None].to(device), self.plan.patch, 1, network, 0.5, "gaussian")
        return logits[0]


def _draw(cases: Cases, chances: np.ndarray | None, batch_size: int, patch: tuple[int, ...]) -> Batch:
    volumes = map(cases.read, np.random.choice(cases.names, batch_size, p=chances))
    patches = torch.stack([_patch(np.concatenate([volume.image, volume.mask[None]]), patch) for volume in volumes])
    return patches[:, :CHANNELS], [patches[:, CHANNELS:]]


def _patch(layers: np.ndarray, patch: tuple[int, ...]) -> Tensor:
    """A flipped crop of the channels, with the mask as the last."""
    layers = np.pad(layers, [(0, 0), *((0, gap) for gap in np.subtract(patch, layers.shape[1:]).clip(0))])
    room, lesion = np.subtract(layers.shape[1:], patch), np.argwhere(layers[-1])
    corner = np.random.randint(room + 1)
    if len(lesion) and np.random.random() < LESION_CENTRED_SHARE:
        corner = (lesion[np.random.randint(len(lesion))] - np.floor_divide(patch, 2)).clip(0, room)
    crop = layers[:, *(slice(start, start + size) for start, size in zip(corner, patch, strict=True))]
    return torch.from_numpy(crop).flip([axis for axis in (1, 2, 3) if np.random.random() < 0.5])
