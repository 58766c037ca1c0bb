"""The device that trains, and how it is used."""

import importlib.util
import math
import sys
from dataclasses import dataclass

import joblib
import torch

from fedbench.learners.imaging.plans import Plan
from fedbench.learners.imaging.recipe import TrainerSettings

MAX_WORKERS = 12
"""With fewer cores for each GPU, the GPU augments. nnU-Net's own default is as many workers."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    low_precision: torch.dtype | None
    workers: int
    channels_last: bool = False
    compiled: bool = False
    fused: bool = False
    augments: bool = False
    """Whether the device augments. Workers then only cut out the crops."""

    @staticmethod
    def find(recipe: TrainerSettings, plan: Plan | None = None) -> "Hardware":
        """Return this process's GPU, or else the CPU. What the recipe leaves open follows from the machine."""

        def chosen(name: str, default: bool) -> bool:
            return default if getattr(recipe, name) is None else getattr(recipe, name)

        if gpu := torch.cuda.is_available():
            cores = max(joblib.cpu_count() // torch.cuda.device_count(), 1)
            device, low = torch.device("cuda", torch.cuda.current_device()), torch.float16
            workers, crowded = min(MAX_WORKERS, cores), cores <= MAX_WORKERS
        else:
            # Emulated bfloat16 is slower than float32. And in torch 2.13, a bfloat16 convolution over a feature map
            # that is two slices deep gets garbage for its weights' gradient.
            deep = plan is None or plan.patch[0] // math.prod(stride[0] for stride in plan.strides) > 2
            low = torch.bfloat16 if deep and torch.cpu._is_avx512_bf16_supported() else torch.float32
            device, workers, crowded = torch.device("cpu"), 0, False
        mixed = recipe.mixed_precision and low != torch.float32
        return Hardware(
            device,
            low if mixed else None,
            workers if recipe.workers is None else recipe.workers,
            channels_last=chosen("channels_last", mixed and not gpu),
            compiled=chosen("compiled", gpu and sys.platform == "linux" and bool(importlib.util.find_spec("triton"))),
            fused=chosen("fused", gpu),
            augments=chosen("augment_on_device", crowded),
        )

    def memory_format_of(self, axes: int) -> torch.memory_format:
        if not self.channels_last:
            return torch.contiguous_format
        return torch.channels_last_3d if axes == 3 else torch.channels_last

    def autocast(self) -> torch.autocast:
        """Wrap single steps in it: it caches the cast weights until it is left."""
        return torch.autocast(self.device.type, self.low_precision, enabled=self.low_precision is not None)

    def arithmetic(self, threads: int) -> str:
        """All of it that changes trained weights by more than a rerun on a GPU would."""
        kind = "cuda" if self.device.type == "cuda" else f"{torch.backends.cpu.get_cpu_capability()}, {threads} threads"
        used = [name for name in ("channels_last", "compiled", "fused", "augments") if getattr(self, name)]
        return ", ".join([kind, self._precision, *used])

    @property
    def _precision(self) -> str:
        return str(self.low_precision or torch.float32).removeprefix("torch.")

    def __str__(self) -> str:
        return f"{torch.cuda.get_device_name(self.device) if self.device.type == 'cuda' else 'CPU'}, {self._precision}"
