"""Running a benchmark on the CPU and on a GPU. `CUDA_VISIBLE_DEVICES=0 pytest tests/cuda -rP` prints the gaps."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import fedbench

GPU = "cuda"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU, named in CUDA_VISIBLE_DEVICES")
BRIEF = {"repeats": 1, "references": False, "free_riders": 0}


def allocations():
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


def losses(benchmark, device, method="fedavg", **options):
    """Each arm's and silo's loss, which unlike a rank moves smoothly with the weights."""
    before, benchmark = allocations(), replace(benchmark, metrics=(benchmark.outcome.criterion,))
    scores = fedbench.run(benchmark, method, device=device, **BRIEF | options).scores
    assert (allocations() > before) == (device == GPU)
    found = scores["value"].dropna().to_numpy()
    assert len(found) > 1
    return found


def assert_as_on_the_cpu(benchmark, tolerance, method="fedavg", **options):
    """The GPU also gives its own result twice, to the last digit."""
    expected, found, again = (losses(benchmark, device, method, **options) for device in ("cpu", GPU, GPU))
    print(
        f"gaps: {np.abs(found / expected - 1).max():.1e} to the CPU, {np.abs(found / again - 1).max():.1e} to a rerun"
    )
    np.testing.assert_allclose(found, expected, rtol=tolerance)
    np.testing.assert_array_equal(found, again)


def command_without_gpu(*arguments):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "fedbench", *map(str, arguments)]
    done = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
