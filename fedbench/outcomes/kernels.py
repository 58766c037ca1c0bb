"""What the outcomes' compiled kernels share.

A kernel takes a (repeats, width, patients) design, the (repeats, patients, ...) targets, (repeats, outputs · width)
weights, and whether the Hessian is wanted. The design and the targets may have one repeat, which all then share. The
weights are the first output's, then the second's, and so on.
"""

import numpy as np

from fedbench.utils.jit import kernel


@kernel
def zeros_for(weights: np.ndarray, curved: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each repeat's loss, gradient and Hessian. One that is not wanted is empty."""
    repeats, size = weights.shape
    side = size if curved else 0
    return np.zeros(repeats), np.zeros((repeats, size)), np.zeros((repeats, side, side))


@kernel
def gram(design: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """The sum over patients of each one's factor times the outer product of their row."""
    return np.dot(design * factors, design.T)
