"""Lets compiled kernels run under `torch.func.vmap`, which is how the engine batches repeats."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

import numpy as np
import torch

# The public route, autograd.Function.vmap, costs about ten times as much per call, and a run makes tens of thousands
# of calls. This is the only file that touches these internals, and the tests compare it with a plain loop.
from torch._C import _functorch as functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack, temporarily_restore_interpreter_stack

from fedbench.utils.errors import FedbenchError

_NO_GRADIENT = (
    "torch cannot take a gradient through silo.train, silo.solve or the prediction of a whole scan. It can through "
    "silo.loss, silo.derivatives and a table's silo.model.predict. Call .detach() on what is meant to be a constant."
)


def batched(kernel: Callable[..., Any], *constants: Any) -> Callable[..., Any]:
    """Turn a NumPy kernel over many repeats into a torch function of one repeat.

    The kernel gets each tensor as a contiguous array with a leading repeat axis, of length 1 for a tensor that all
    repeats share, and other arguments as they are. It returns an array, or a tuple of arrays, with that axis.
    `constants` come before the arguments of every call, and are converted only once.
    """
    fixed = _unwrapped(constants, [], None, [])

    def call(*arguments: Any) -> Any:
        unwrapped, level, followed = _unwrapped(arguments, *fixed)
        result = kernel(*unwrapped)
        if isinstance(result, tuple):
            return tuple(_wrap(array, level, followed) for array in result)
        return _wrap(result, level, followed)

    return call if constants else functools.wraps(kernel, updated=())(call)


def _unwrapped(
    arguments: tuple[Any, ...], earlier: list[Any], level: int | None, followed: list[torch.Tensor]
) -> tuple[list[Any], int | None, list[torch.Tensor]]:
    """A kernel's arguments after the `earlier` ones, the level of their batch, and those that torch is following."""
    unwrapped = list(earlier)
    # Under `torch.func.grad` even a constant's `detach` would be wrapped, and have no storage.
    with torch._C._DisableFuncTorch():
        for argument in arguments:
            if not isinstance(argument, torch.Tensor):
                unwrapped.append(argument)
            elif functorch.is_batchedtensor(argument):
                level, axis = functorch.maybe_get_level(argument), functorch.maybe_get_bdim(argument)
                array = functorch.get_unwrapped(argument).numpy()
                unwrapped.append(np.ascontiguousarray(np.moveaxis(array, axis, 0) if axis else array))
            elif functorch.is_gradtrackingtensor(argument):
                raise FedbenchError(_NO_GRADIENT)
            else:
                if argument.requires_grad:
                    followed = [*followed, argument]
                unwrapped.append(np.ascontiguousarray(argument.detach().numpy()[None]))
    return unwrapped, level, followed


def as_batch(array: np.ndarray, repeat: torch.Tensor) -> torch.Tensor:
    """An array with a leading repeat axis, as a tensor of one repeat that is batched as `repeat` is."""
    is_batched = functorch.is_batchedtensor(repeat) and len(array) > 1
    return _wrap(array, functorch.maybe_get_level(repeat) if is_batched else None, [])


def of_all_repeats(tensor: torch.Tensor) -> np.ndarray:
    """Return a batched tensor as an array with a leading repeat axis.

    A tensor that all repeats share gets an axis of length 1.
    """
    if not functorch.is_batchedtensor(tensor):
        return np.ascontiguousarray(tensor.detach().numpy()[None])
    array = functorch.get_unwrapped(tensor).detach().numpy()
    axis = functorch.maybe_get_bdim(tensor)
    return np.ascontiguousarray(np.moveaxis(array, axis, 0) if axis else array)


def is_batching() -> bool:
    return any(one.key() == functorch.TransformType.Vmap for one in functorch.get_interpreter_stack() or ())


def unbatched(tensor: torch.Tensor, repeat: torch.Tensor) -> torch.Tensor:
    """`of_all_repeats` as a tensor on any device, with as many repeats as `repeat` has."""
    if functorch.is_batchedtensor(tensor):
        return functorch.get_unwrapped(tensor).movedim(functorch.maybe_get_bdim(tensor), 0)
    repeats = len(functorch.get_unwrapped(repeat)) if functorch.is_batchedtensor(repeat) else 1
    return tensor.expand(repeats, *tensor.shape)


def rebatched(tensor: torch.Tensor, repeat: torch.Tensor) -> torch.Tensor:
    """Return a tensor with a leading repeat axis as one that is batched as `repeat` is.

    It shares the tensor's memory.
    """
    if functorch.is_batchedtensor(repeat):
        return functorch._add_batch_dim(tensor, 0, functorch.maybe_get_level(repeat))
    return tensor[0]


def outside_batching() -> AbstractContextManager[Any]:
    """Return a context for code that touches no batched tensor and draws from torch's own generator."""
    return temporarily_clear_interpreter_stack()


def back_in_batching(left: Any) -> AbstractContextManager[None]:
    """Return a context that undoes `outside_batching() as left` for a while."""
    return temporarily_restore_interpreter_stack(left)


def in_every_repeat(flag: torch.Tensor) -> bool:
    """Return whether the flag holds in all batched repeats, so that they leave a loop together.

    Going on for longer must not change a repeat's result.
    """
    return bool((functorch.get_unwrapped(flag) if functorch.is_batchedtensor(flag) else flag).all())


def with_ties_kept(outputs: torch.Tensor) -> torch.Tensor:
    """Rounded to 36 bits. torch's last bits depend on a row's place in a tensor, which would rank equal patients."""
    spread = outputs.detach() * (2.0**17 + 1)
    return outputs + ((spread - (spread - outputs.detach())) - outputs.detach()).nan_to_num(0.0)


def differentiated(weights: torch.Tensor) -> bool:
    """Whether torch is following a computation to take its derivative. It cannot follow one through a kernel."""
    transforms = functorch.get_interpreter_stack() or ()
    return weights.requires_grad or any(one.key() != functorch.TransformType.Vmap for one in transforms)


def gradient_of(
    function: Callable[[torch.Tensor], tuple[torch.Tensor, Any]], weights: torch.Tensor
) -> tuple[torch.Tensor, Any]:
    """Return the gradient of the function's first result, and its second result."""
    if is_batching():
        return torch.func.grad(function, has_aux=True)(weights)
    # Plain autograd is quicker, and takes networks that torch.func does not.
    with torch.enable_grad():
        value, other = function(leaf := weights.detach().requires_grad_())
    return torch.autograd.grad(value, leaf)[0], other


class _Opaque(torch.autograd.Function):
    """A node between a kernel's result and the arguments that torch is following, so that no gradient is silently 0."""

    @staticmethod
    def forward(context: Any, result: torch.Tensor, *followed: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise FedbenchError(_NO_GRADIENT)


def without_gradient(function: Callable[[torch.Tensor], torch.Tensor], weights: torch.Tensor) -> torch.Tensor:
    """`function(weights)`, where it cuts torch's graph. Asking for its gradient is then an error."""
    if functorch.is_gradtrackingtensor(weights):
        raise FedbenchError(_NO_GRADIENT)
    result = function(weights.detach() if weights.requires_grad else weights)
    return _Opaque.apply(result, weights) if weights.requires_grad else result


class _Given(torch.autograd.Function):
    @staticmethod
    def forward(function: Callable[[torch.Tensor], Any], weights: torch.Tensor) -> Any:
        return function(weights.detach())

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.mark_non_differentiable(output[1])
        context.save_for_backward(output[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, outer: torch.Tensor, _: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, outer * context.saved_tensors[0]


def with_gradient(
    function: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]], weights: torch.Tensor
) -> torch.Tensor:
    """The number that `function(weights)` returns beside its own gradient, in a form that torch can differentiate."""
    return _Given.apply(function, weights)[0]


def _wrap(array: np.ndarray, level: int | None, followed: list[torch.Tensor]) -> torch.Tensor:
    # Under `torch.func.grad` a new tensor would be wrapped, and its batch must lie inside that wrapper.
    with torch._C._DisableFuncTorch():
        tensor = torch.from_numpy(array[0, ...] if level is None else array)
    tensor = _Opaque.apply(tensor, *followed) if followed else tensor
    return tensor if level is None else functorch._add_batch_dim(tensor, 0, level)


def one_thread() -> AbstractContextManager[None]:
    """Threads only slow small tensors down, and their number can change the order of a sum."""
    return with_threads(1)


@contextmanager
def with_threads(count: int) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
