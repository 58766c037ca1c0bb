"""Segmenting white blood cells with a small MONAI U-Net, across two sources of images."""

from functools import partial

import torch
from torch.utils.data import TensorDataset

from fedbench.core import Budget
from fedbench.datasets import blood_cells
from fedbench.engine.samples.benchmark import SEEDS, Form, SampleBenchmark
from fedbench.engine.samples.data import SampleData
from fedbench.engine.samples.outcome import DatasetOutcome
from fedbench.errors import require
from fedbench.learners.networks.architecture import Architecture
from fedbench.metrics.intervals import over_seeds
from fedbench.outcomes.masks import Masks


def small_unet(inputs: int, outputs: int) -> torch.nn.Module:
    unet = require("monai.networks.nets", "imaging").UNet
    return unet(2, inputs, outputs, channels=(8, 16, 32, 64), strides=(2, 2, 2), norm="batch")


def _sets(silo: str) -> tuple[TensorDataset, ...]:
    pixels, masks, is_test = map(torch.from_numpy, blood_cells.load()[silo])
    return tuple(TensorDataset(pixels[rows].contiguous() / 255, masks[rows]) for rows in (~is_test, is_test))


_OUTCOME = DatasetOutcome(Masks(blood_cells.CLASSES))
BLOOD_CELLS = SampleBenchmark(
    name="blood-cells",
    version=1,
    title="White blood cells, 2 sources of images (not hospitals)",
    data=SampleData({silo: partial(_sets, silo) for silo in blood_cells.CARD.silos}),
    form=Form((3, blood_cells.SIDE, blood_cells.SIDE), True, len(blood_cells.CLASSES)),
    architecture=Architecture(small_unet, "The U-Net of blood-cells"),
    outcome=_OUTCOME,
    metrics=tuple(_OUTCOME.metrics),
    budget=Budget(rounds=20, steps=16, rate=0.005, batch_size=8, server_rate=0.05, trials=1),
    uncertainty=over_seeds(SEEDS),
    built_in=True,
)
