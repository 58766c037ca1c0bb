"""Lets compiled kernels run under `torch.func.vmap`, which is how the runner batches repeats."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# The public route, autograd.Function.vmap, costs about ten times as much per call, and a run makes tens of thousands
# of calls. This is the only file that touches these internals, and the tests compare it with a plain loop.
from torch._C import _functorch as functorch


def batched(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a NumPy kernel over many repeats into a torch function of one repeat.

    The kernel gets each tensor as a contiguous array with a leading repeat axis, of length 1 for a tensor that all
    repeats share, and other arguments as they are. It returns an array, or a tuple of arrays, with that axis.
    """

    @functools.wraps(kernel, updated=())
    def call(*arguments: Any) -> Any:
        level = None
        unwrapped = []
        for argument in arguments:
            if not isinstance(argument, torch.Tensor):
                unwrapped.append(argument)
            elif functorch.is_batchedtensor(argument):
                level = functorch.maybe_get_level(argument)
                array = functorch.get_unwrapped(argument).numpy()
                axis = functorch.maybe_get_bdim(argument)
                unwrapped.append(np.ascontiguousarray(np.moveaxis(array, axis, 0) if axis else array))
            else:
                unwrapped.append(np.ascontiguousarray(argument.detach().numpy()[None]))
        result = kernel(*unwrapped)
        if isinstance(result, tuple):
            return tuple(_wrap(array, level) for array in result)
        return _wrap(result, level)

    return call


def _wrap(array: np.ndarray, level: int | None) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor[0] if level is None else functorch._add_batch_dim(tensor, 0, level)


@contextmanager
def one_thread() -> Iterator[None]:
    """Threads only slow small tensors down, and their number can change the order of a sum."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
