"""Arrays of scores that go to disk when they are large, so that memory does not grow with the repeats."""

import math
import mmap
import tempfile
from collections.abc import Sequence

import numpy as np

from fedbench.datasets.fetch import cache_folder
from fedbench.utils.files import writable, writing_to

_LARGEST_IN_MEMORY = 2**22


def undefined(repeats: int, targets: int, metrics: int) -> np.ndarray:
    """(repeats, targets, metrics), all NaN. Repeats run fastest, so reading one metric touches only its part."""
    shape = (metrics, targets, repeats)
    if (size := 8 * math.prod(shape)) <= _LARGEST_IN_MEMORY:
        return np.full(shape, np.nan).T
    folder = writable(cache_folder())
    with writing_to(folder), tempfile.TemporaryFile(dir=folder) as file:
        # Written, not sized, so that a full disk is an error here and no crash later.
        for _ in range(metrics * targets):
            file.write(np.full(repeats, np.nan).data)
        file.flush()
        return np.ndarray(shape, buffer=mmap.mmap(file.fileno(), size)).T


def release(array: np.ndarray) -> None:
    """Give back the memory of the pages that were touched. The file keeps their values."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        base.madvise(mmap.MADV_DONTNEED)


def spread(values: np.ndarray, some: Sequence[str], silos: Sequence[str]) -> np.ndarray:
    """Return some silos' (repeats, some, metrics) scores among those of all silos. The others' are undefined."""
    if list(some) == list(silos):
        return values
    whole = undefined(len(values), len(silos), values.shape[2])
    for column, silo in enumerate(some):
        whole[:, silos.index(silo)] = values[:, column]
    return whole
