"""A deployed site's DP-SGD, whose noise and samples come from the site's operating system."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedbench.core import GradientStrategy, Noise, Training
from fedbench.runtimes.link import SURVEY, Reply, Request
from fedbench.runtimes.refusal import Refusal
from fedbench.runtimes.site import Site
from fedbench.utils.randomness import Random

_LARGEST = 1e50


class _SystemRandom(Random):
    """A source of new draws, from the operating system's cryptographic generator.

    There is no seed to keep or to reuse.
    """

    def about(self, *purpose: str | int) -> Random:
        return self

    def uniform(self, *shape: int) -> Tensor:
        words = np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64)
        return torch.from_numpy(((words >> np.uint64(12)) + 0.5) * 2.0**-52).reshape(shape)

    def normal(self, *shape: int) -> Tensor:
        # One draw can take few enough floating-point values to be guessed from a noised sum. Like Opacus's secure
        # mode, this adds four.
        return super().normal(4, *shape).sum(0) / 2


SECRET: Random = _SystemRandom(torch.tensor(0), ())


@dataclass(kw_only=True)
class SecretSite(Site):
    noise: Noise
    spend: Callable[[int], None]
    """Pays for this federation's training of that number, or refuses it."""

    def handle(self, request: Request) -> Reply:
        if request.step == SURVEY or request.setup.survey is not None:
            raise Refusal("With epsilon set, a site takes part in no survey.")
        return super().handle(request)

    def noised(self, private: GradientStrategy, weights: Tensor, training: Training) -> Training:
        def adjust(current: Tensor, gradient: Tensor) -> Tensor:
            return _moderate(gradient if training.adjust is None else training.adjust(current, gradient))

        _moderate(weights)
        self.spend(self.memory.trainings)
        return replace(training, noise=self.noise, random=SECRET, adjust=adjust)


def _moderate(values: Tensor) -> Tensor:
    """Weights that overflow on one patient's row would turn the whole sum into NaN, which no noise hides."""
    if not (values.abs() < _LARGEST).all():
        raise Refusal(f"With epsilon set, weights and their steps must be numbers below {_LARGEST:g}.")
    return values
