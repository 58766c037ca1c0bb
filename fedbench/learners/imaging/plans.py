"""The one architecture that all silos share."""

from dataclasses import dataclass

import numpy as np

from fedbench.utils.errors import FedbenchError

Triple = tuple[int, ...]
"""A pair, for flat images."""


@dataclass(frozen=True)
class Plan:
    """What nnU-Net calls a configuration. Axes are (z, y, x), and the last three fields have an entry per stage."""

    patch: Triple
    batch_size: int
    features: tuple[int, ...]
    kernels: tuple[Triple, ...]
    strides: tuple[Triple, ...]

    def __post_init__(self) -> None:
        if not len(self.features) == len(self.kernels) == len(self.strides) >= 3:
            raise FedbenchError(
                "A plan needs features, kernels and strides for each of at least three stages. "
                "nnU-Net plans that many for images of 16 pixels a side or more, without their empty border."
            )
        if (self.patch % (shrink := np.prod(self.strides, axis=0))).any():
            raise FedbenchError(f"The patch {self.patch} must be a multiple of all strides, {tuple(shrink.tolist())}.")


PAPER_PLAN = Plan(
    patch=(20, 256, 256),
    batch_size=3,
    features=(32, 64, 128, 256, 320, 320, 320),
    kernels=((1, 3, 3),) * 2 + ((3, 3, 3),) * 5,
    strides=((1, 1, 1), (1, 2, 2), (1, 2, 2), (2, 2, 2), (2, 2, 2), (1, 2, 2), (1, 2, 2)),
)
"""The plan of Moradi et al. (2025)."""

SMALL_PLAN = Plan(
    patch=(8, 32, 32),
    batch_size=2,
    features=(16, 16, 32),
    kernels=((1, 3, 3), (3, 3, 3), (3, 3, 3)),
    strides=((1, 1, 1), (1, 2, 2), (2, 2, 2)),
)
"""For a CPU."""
