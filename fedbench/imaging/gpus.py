"""Spreading jobs over a machine's GPUs. A lock for each says that it is taken, also by another command."""

import itertools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import joblib
import torch
from filelock import FileLock, Timeout

from fedbench.datasets.fetch import cache_folder
from fedbench.engine.options import Options
from fedbench.utils import keys
from fedbench.utils.files import writable


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def jobs_for(options: Options) -> int:
    """One for each GPU, unless more are asked for."""
    return max(gpu_count(), 1) if options.jobs == 1 else joblib.effective_n_jobs(options.jobs)


def threads_for(options: Options) -> int:
    """Return the number of threads of each job. Workers share the cores."""
    jobs = jobs_for(options)
    return torch.get_num_threads() if jobs == 1 else max(min(torch.get_num_threads(), joblib.cpu_count() // jobs), 1)


@contextmanager
def on_a_free_gpu() -> Iterator[None]:
    """Takes the first that runs no job. If all do, it takes the first that runs only one, and so on."""
    if (count := gpu_count()) < 2:
        yield
        return
    # The same number is another GPU under another CUDA_VISIBLE_DEVICES, or on another machine with this cache.
    shown = keys.digest(platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"))[:8]
    for slot in itertools.count():
        try:
            held = FileLock(writable(cache_folder()) / f".gpu-{shown}-{slot}.lock").acquire(blocking=False)
        except Timeout:
            continue
        with held, torch.cuda.device(slot % count):
            yield
        return
