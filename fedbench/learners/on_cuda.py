"""What makes a network on a CUDA GPU give one result for one seed, and the CPU's but for rounding."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.backends import cudnn

_LARGEST_DRAWN_MASK = 2**18
"""A GPU would wait too long for the CPU to draw more values."""


def placed(module: nn.Module, device: torch.device) -> nn.Module:
    """Move a network to its device, on which its weights will be views of one flat tensor."""
    for layer in module.modules() if device.type == "cuda" else ():
        if isinstance(layer, nn.RNNBase):
            # cuDNN would move the weights into a block of its own, and has no gradient in evaluation mode.
            vars(layer)["forward"] = _with_cudnn("enabled", False)(layer.forward)
        elif type(layer) is nn.Dropout:
            vars(layer)["forward"] = partial(_dropout, layer)
    return module.to(device)


def _dropout(layer: nn.Dropout, x: Tensor) -> Tensor:
    """A small mask is the one that a CPU would draw, since a CPU verifies the run."""
    if not layer.training or x.numel() > _LARGEST_DRAWN_MASK:
        return nn.Dropout.forward(layer, x)
    mask = nn.Dropout.forward(layer, torch.ones_like(x, device="cpu")).to(x.device, non_blocking=True)
    return x.mul_(mask) if layer.inplace else x * mask


@contextmanager
def repeatable(device: torch.device, seed: int) -> Iterator[None]:
    """Seed a GPU's generator, and take the kernels that add in a fixed order. torch warns of a layer that has none."""
    fixed, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    with torch.cuda.device(device), torch.random.fork_rng([device]), _with_cudnn("benchmark", False):
        torch.cuda.manual_seed(seed)
        torch.use_deterministic_algorithms(True, warn_only=warns or not fixed)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(fixed, warn_only=warns)


def without_tf32(device: str) -> AbstractContextManager[None]:
    """Convolve in float32. By default, a GPU keeps only 10 of its 23 bits there."""
    return _with_cudnn("allow_tf32", False) if torch.device(device).type == "cuda" else nullcontext()


@contextmanager
def _with_cudnn(name: str, value: bool) -> Iterator[None]:
    """`cudnn.flags` would also reset every flag that it is not given."""
    before = getattr(cudnn, name)
    setattr(cudnn, name, value)
    try:
        yield
    finally:
        setattr(cudnn, name, before)
