"""The disk and the time that training will take, known before it starts and before any image is there."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fedbench.core import Budget, Training
from fedbench.datasets.scans.studies import Preprocessing
from fedbench.engine.arms import Arm
from fedbench.learners.imaging import Cases, MonaiUNet, NnUNet, Plan
from fedbench.learners.imaging.cases import CHANNELS
from fedbench.strategies.fedavg import FedAvg
from fedbench.utils.randomness import Random

PROBE_SECONDS = 1.0
PROBE_STEPS = 5
"""For each augmentation worker, so that their start counts for little."""
MAX_CPU_PROBE_VOXELS = 100_000


class Estimate(NamedTuple):
    seconds: float
    longest_job_seconds: float
    bytes: int
    hardware: str

    def __str__(self) -> str:
        size = f"{self.bytes / 1e9:,.0f} GB" if self.bytes >= 1e9 else f"{math.ceil(self.bytes / 1e6)} MB"
        return f"about {duration(self.seconds)} of training on this machine ({self.hardware}), and {size} of disk"


def duration(seconds: float) -> str:
    for unit, length in (("years", 365 * 86400), ("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def estimate(learner: NnUNet | MonaiUNet, budget: Budget, grid: Preprocessing | None, jobs: Sequence[Arm]) -> Estimate:
    """`jobs` has an arm once for each fold to train. A few steps on noise are timed; validation is not counted."""

    def noise_of(channels: int, shape: tuple[int, ...]) -> Cases:
        image = np.random.default_rng(0).standard_normal((channels, *(1, *shape)[-3:]), np.float32)
        return Cases.unlabelled(image, grid.spacing if grid else (1.0,) * 3)

    model = learner.model(FedAvg(), learner.survey(noise_of(CHANNELS, grid.shape)) if grid else None, 1)
    noise = noise_of(model.parts.channels, grid.shape if grid else model.parts.plan.patch)
    plan = dataclasses.replace(model.parts.plan, batch_size=budget.batch_size or model.parts.plan.batch_size)
    probe = plan if model.hardware.device.type == "cuda" else _shrunk(plan)
    model = dataclasses.replace(learner, plan=probe).model(FedAvg(), None, 1)
    random = Random(torch.tensor(0), ("estimate",))
    weights = model.initial_weights(random)

    def seconds_for(steps: int) -> float:
        start = time.perf_counter()
        model.train(weights, noise, Training(steps, probe.batch_size, budget.rate, 0, 1, random, {}))
        return time.perf_counter() - start

    seconds_for(1)  # The first step is slow, as the convolutions are set up.
    steps = max(PROBE_STEPS * model.hardware.workers, min(budget.steps, math.ceil(PROBE_SECONDS / seconds_for(1))))
    silo_seconds = seconds_for(steps) / steps * _voxels(plan) / _voxels(probe) * budget.rounds * budget.steps
    silos = [len(arm.members) for arm in jobs]
    # A journal entry may hold a reply, momentum, and as much again for a method's own state.
    journal, unpruned = 4 * max(silos) * budget.rounds, max(map(jobs.count, jobs)) * budget.rounds
    copies = journal + unpruned + 2 * len(jobs)
    return Estimate(silo_seconds * sum(silos), silo_seconds * max(silos), copies * weights.nbytes, str(model.hardware))


def _voxels(plan: Plan) -> int:
    return plan.batch_size * math.prod(plan.patch)


def _shrunk(plan: Plan) -> Plan:
    """Return a plan of the same network on less data. One full step of the paper's plan would take a CPU minutes."""
    if _voxels(plan) <= MAX_CPU_PROBE_VOXELS:
        return plan
    pairs = zip(plan.patch[1:], np.prod(plan.strides, axis=0).tolist()[1:], strict=True)
    return dataclasses.replace(
        plan, patch=(plan.patch[0], *(min(size, max(stride, 64)) for size, stride in pairs)), batch_size=1
    )
