"""Batches that depend only on a seed and their step, whichever process draws them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedbench.learners.imaging.hardware import Hardware
from fedbench.learners.seeding import seed_globals, seeded

Batch = tuple[Tensor, list[Tensor]]
"""Images, and their masks at each resolution that the loss looks at."""


class Crops(NamedTuple):
    """A batch before its augmentation, with room to be rotated in."""

    images: Tensor
    masks: Tensor
    seed: int


@dataclass(eq=False)
class _Steps(torch.utils.data.Dataset):
    draw: Callable[[], Batch | Crops]
    seed: int
    steps: int

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> Batch | Crops:
        seed_globals(self.seed, step)
        return self.draw()


@contextmanager
def batches(draw: Callable[[], Batch | Crops], seed: int, steps: int, hardware: Hardware) -> Iterator[Iterator[Any]]:
    """Workers end with the block. If this process is killed, torch's workers notice and end too."""
    # Inside a joblib worker, the default way to start a process is joblib's own, which torch cannot use.
    start = "fork" if sys.platform == "linux" else "spawn"
    loader = torch.utils.data.DataLoader(
        _Steps(draw, seed, steps),
        batch_size=None,
        num_workers=hardware.workers,
        pin_memory=hardware.device.type == "cuda",
        multiprocessing_context=start if hardware.workers else None,
    )
    with seeded(seed):
        iterator: Any = iter(loader)
        try:
            yield iterator
        finally:
            # torch would wait for garbage collection, which a traceback delays.
            if hardware.workers:
                iterator._shutdown_workers()
