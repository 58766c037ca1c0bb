"""nnU-Net's augmentations, with its chances and ranges, in torch operations that run on any device.

A GPU takes a step in less time than a few cores take to augment its batch. Every choice is drawn on the host, and no
value is read back, so the host never waits for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional

from fedbench.learners.imaging.batches import Batch, Crops

_LINEAR = {2: "bilinear", 3: "trilinear"}


@dataclass(frozen=True)
class Augmentation:
    patch: tuple[int, ...]
    most_rotation: float
    """In radians."""
    in_plane: bool
    """Whether a volume is turned and scaled only within its slices."""
    scales: Sequence[Sequence[float]]
    """The scales of the masks that deep supervision takes."""
    masked: Sequence[bool]
    """The channels that are 0 outside the body."""
    flips: bool = True

    def __call__(self, crops: Crops, device: torch.device) -> Batch:
        random, noise = np.random.default_rng(crops.seed), torch.Generator(device).manual_seed(crops.seed)
        pairs = zip(*(part.to(device, non_blocking=True) for part in crops[:2]), strict=True)
        patches = [self._one(image, mask.float(), random, noise) for image, mask in pairs]
        images, masks = (torch.stack(parts) for parts in zip(*patches, strict=True))
        sizes = ([round(size * share) for size, share in zip(self.patch, one, strict=True)] for one in self.scales)
        return images, [functional.interpolate(masks, size, mode="nearest-exact").to(torch.int16) for size in sizes]

    def _one(
        self, image: Tensor, mask: Tensor, random: np.random.Generator, noise: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        image, mask = self._moved(image, mask, random)
        if random.random() < 0.1:
            image = image + random.uniform(0, 0.1) * torch.randn(image.shape, generator=noise, device=image.device)
        steps = ((0.2, _blurred), (0.15, _brightened), (0.15, _contrasted), (0.25, self._coarsened))
        for chance, change in (*steps, (0.1, _inverted_gamma), (0.3, _gamma)):
            if random.random() < chance:
                image = torch.stack([change(channel, random) for channel in image])
        if flipped := [axis for axis in range(1, image.ndim) if self.flips and random.random() < 0.5]:
            image, mask = image.flip(flipped), mask.flip(flipped)
        if any(self.masked):
            image = torch.stack(
                [one * (mask[0] >= 0) if held else one for one, held in zip(image, self.masked, strict=True)]
            )
        return image, mask.clamp(min=0)

    def _moved(self, image: Tensor, mask: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        turned, scaled, axes = random.random() < 0.2, random.random() < 0.2, len(self.patch)
        if not (turned or scaled):
            starts = ((size - kept) // 2 for size, kept in zip(image.shape[1:], self.patch, strict=True))
            box = (slice(None), *(slice(start, start + kept) for start, kept in zip(starts, self.patch, strict=True)))
            return image[box], mask[box]
        flat = self.in_plane or axes == 2
        angles = turned * random.uniform(-self.most_rotation, self.most_rotation, 3) * ([0, 0, 1] if flat else 1)
        zoom = (random.uniform(0.7, 1.4) if scaled else 1.0) ** np.array([1, 1, not flat])
        # A grid's axes are (x, y, z), and each runs from -1 to 1.
        matrix = (scipy.spatial.transform.Rotation.from_euler("xyz", angles).as_matrix() * zoom)[:axes, :axes]
        matrix = matrix * self.patch[::-1] / np.array(image.shape[:0:-1])[:, None]
        theta = torch.tensor(np.pad(matrix, ((0, 0), (0, 1)))[None], dtype=image.dtype).to(
            image.device, non_blocking=True
        )
        grid = functional.affine_grid(theta, [1, 1, *self.patch], align_corners=False)
        labels = functional.grid_sample(mask[None] + 1, grid, "nearest", align_corners=False)[0] - 1
        return functional.grid_sample(image[None], grid, align_corners=False)[0], labels

    def _coarsened(self, channel: Tensor, random: np.random.Generator) -> Tensor:
        if random.random() < 0.5:
            return channel
        share = random.uniform(0.5, 1)
        size = [
            whole if self.in_plane and not axis else max(round(whole * share), 1)
            for axis, whole in enumerate(self.patch)
        ]
        coarse = functional.interpolate(channel[None, None], size, mode="nearest-exact")
        return functional.interpolate(coarse, self.patch, mode=_LINEAR[channel.ndim])[0, 0]


def _around_one(random: np.random.Generator, low: float, high: float) -> float:
    return random.uniform(low, 1) if random.random() < 0.5 else random.uniform(1, high)


def _blurred(channel: Tensor, random: np.random.Generator) -> Tensor:
    for axis in range(channel.ndim) if random.random() < 0.5 else ():
        weights = np.exp(-0.5 * (np.arange(-2, 3) / random.uniform(0.5, 1)) ** 2)
        size = channel.shape[axis]
        padded = channel.index_select(axis, torch.arange(-2, size + 2, device=channel.device).clamp(0, size - 1))
        parts = [
            share * padded.narrow(axis, start, size) for start, share in enumerate((weights / weights.sum()).tolist())
        ]
        channel = sum(parts[1:], parts[0])
    return channel


def _brightened(channel: Tensor, random: np.random.Generator) -> Tensor:
    return channel * _around_one(random, 0.75, 1.25)


def _contrasted(channel: Tensor, random: np.random.Generator) -> Tensor:
    mean = channel.mean()
    return ((channel - mean) * _around_one(random, 0.75, 1.25) + mean).clamp(channel.min(), channel.max())


def _gamma(channel: Tensor, random: np.random.Generator) -> Tensor:
    """Return the channel under a random gamma, with its mean and its standard deviation kept."""
    low, high = channel.aminmax()
    bent = ((channel - low) / (high - low).clamp(min=1e-7)) ** _around_one(random, 0.7, 1.5)
    return (bent - bent.mean()) / bent.std().clamp(min=1e-7) * channel.std() + channel.mean()


def _inverted_gamma(channel: Tensor, random: np.random.Generator) -> Tensor:
    return -_gamma(-channel, random)
