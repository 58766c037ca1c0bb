"""The one way that fedbench compiles a kernel.

A first run waits for the compiler, so the kernels that every run needs avoid what it is slow at. `a[:] = b` takes it
seconds, each NumPy function a few tenths, and a kernel is compiled again for each literal that is passed to it.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile on first use and keep the machine code on disk. Division by zero gives inf or NaN, as in NumPy."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def vectorized_kernel(function: Function) -> Function:
    """Compile as `kernel` does, but let sums be reordered, so that loops can use SIMD.

    NaN and inf keep their meaning.
    """
    return cast(Function, numba.njit(fastmath={"reassoc", "contract", "nsz"}, **_OPTIONS)(function))
