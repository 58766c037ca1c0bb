"""A silo's rows, for a segmentation network."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

CHANNELS = 3
CLASSES = 2
MAX_HELD_BYTES = 2**26


class ImageAndMask(Protocol):
    @property
    def image(self) -> np.ndarray:
        """(channels, z, y, x) float32."""

    @property
    def mask(self) -> np.ndarray:
        """(z, y, x), 1 in lesions."""


class _Unlabelled(NamedTuple):
    image: np.ndarray
    mask: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Cases:
    """The volumes called `names`. They stay in memory if all fit in `MAX_HELD_BYTES`, or else are read at each use."""

    _load: Callable[[str], ImageAndMask]
    names: tuple[str, ...]
    spacing: tuple[float, ...]
    """(z, y, x), in mm."""
    _held: dict[str, ImageAndMask] = field(default_factory=dict, init=False)

    @staticmethod
    def unlabelled(image: np.ndarray, spacing: tuple[float, ...]) -> "Cases":
        """One study to predict, with neither its name nor its mask."""
        return Cases(
            {"study": _Unlabelled(image, np.zeros(image.shape[1:], np.uint8))}.__getitem__, ("study",), spacing
        )

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[ImageAndMask]:
        return map(self.read, self.names)

    def chances(self, positive_share: float | None) -> np.ndarray | None:
        """Each case's chance to be drawn, so that those with a lesion make up that share. None if all are alike."""
        if positive_share is None or (positive := self._positive).all() or not positive.any():
            return None
        return np.where(positive, positive_share / positive.sum(), (1 - positive_share) / (~positive).sum())

    @cached_property
    def _positive(self) -> np.ndarray:
        return np.array([volume.mask.any() for volume in self])

    def read(self, name: str) -> ImageAndMask:
        if name in self._held:
            return self._held[name]
        if name not in self.names:
            raise KeyError(name)
        volume = self._load(name)
        if volume.image.nbytes * len(self) <= MAX_HELD_BYTES:
            self._held[name] = volume
        return volume
