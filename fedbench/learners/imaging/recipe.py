"""How a network is optimized, and on what hardware."""

import math
import os
from dataclasses import dataclass, field

import torch

from fedbench.core import Training
from fedbench.errors import FedbenchError, unknown_name
from fedbench.learners.imaging.plans import Plan

SCHEDULES = ("restart", "continuous")
POLY_EXPONENT = 0.9
MAX_WORKERS = 12


@dataclass(frozen=True)
class Recipe:
    """SGD with Nesterov momentum and a polynomial decay by epoch. The defaults are nnU-Net's."""

    schedule: str = "continuous"
    """`continuous` is one decay over all rounds. `restart` begins the decay and the momentum anew in each round."""
    epoch_steps: int = 250
    momentum: float = 0.99
    weight_decay: float = 3e-5
    max_gradient_norm: float = 12.0
    positive_share: float | None = None
    """The share of patches that come from cases with a lesion. None draws all cases alike, as nnU-Net does."""
    mixed_precision: bool = True
    """float16 on a GPU, and bfloat16 on a CPU that has instructions for it."""
    workers: int | None = field(default=None, repr=False)
    """Processes that augment. None is up to 12 with a GPU, and 0 without. It changes no result, nor a job's folder."""

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES:
            raise unknown_name("schedule", self.schedule, SCHEDULES)
        shares = [self.momentum] if self.positive_share is None else [self.momentum, self.positive_share]
        if self.epoch_steps < 1 or not all(0 < share < 1 for share in shares):
            raise FedbenchError("epoch_steps must be at least 1, and momentum and positive_share between 0 and 1.")

    def continues(self, training: Training) -> bool:
        """Steps past the last round, as in fine-tuning, get a decay of their own: the common one has reached 0."""
        return self.schedule == "continuous" and training.round < training.rounds

    def rate(self, training: Training, step: int) -> float:
        before, rounds = (training.round, training.rounds) if self.continues(training) else (0, 1)
        epoch = (before * training.steps + step) // self.epoch_steps
        return training.rate * (1 - epoch / math.ceil(rounds * training.steps / self.epoch_steps)) ** POLY_EXPONENT


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    low_precision: torch.dtype | None
    workers: int

    @staticmethod
    def find(recipe: Recipe, plan: Plan) -> "Hardware":
        """The first GPU that CUDA_VISIBLE_DEVICES shows, or else the CPU."""
        if torch.cuda.is_available():
            workers = min(MAX_WORKERS, os.cpu_count() or 1) if recipe.workers is None else recipe.workers
            return Hardware(torch.device("cuda"), torch.float16 if recipe.mixed_precision else None, workers)
        # Emulated bfloat16 is slower than float32. And in torch 2.13, a bfloat16 convolution over a feature map that is
        # two slices deep gets garbage for its weights' gradient.
        deep_enough = plan.patch[0] // math.prod(stride[0] for stride in plan.strides) > 2
        native = recipe.mixed_precision and deep_enough and torch.cpu._is_avx512_bf16_supported()
        return Hardware(torch.device("cpu"), torch.bfloat16 if native else None, recipe.workers or 0)

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last_3d if self.low_precision == torch.bfloat16 else torch.contiguous_format

    def autocast(self) -> torch.autocast:
        """Wrap single steps in it: it caches the cast weights until it is left."""
        return torch.autocast(self.device.type, self.low_precision, enabled=self.low_precision is not None)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name() if self.device.type == "cuda" else "CPU"
        return f"{name}, {str(self.low_precision or torch.float32).removeprefix('torch.')}"
