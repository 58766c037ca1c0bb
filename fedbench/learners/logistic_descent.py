"""Compiled gradient steps of logistic regression, on the designs of `logistic_kernels`."""

import numpy as np

from fedbench.learners.logistic_kernels import BLOCK, WIDE
from fedbench.utils.batching import batched
from fedbench.utils.jit import kernel, vectorized_kernel

# The most rows that one turn of a SIMD loop takes. Rows left over are done one by one, at several times the cost.
_LANES = 32


@vectorized_kernel
def _sigmoid(logit: float) -> float:
    """To about 1e-15. exp is Padé's [6/6] fraction, which shares its one division with the sigmoid."""
    x = -abs(logit) if abs(logit) < 700.0 else -700.0
    twos = np.floor(x * 1.4426950408889634 + 0.5)
    r = x - twos * 0.6931471805599453
    square = r * r
    even = 1 + square * (5 / 44 + square * (1 / 792 + square * (1 / 665280)))
    odd = r * (1 / 2 + square * (1 / 66 + square * (1 / 15840)))
    small, large = (even + odd) * np.int64((np.int64(twos) + 1023) << 52).view(np.float64), even - odd
    return (large if logit > 0 else small) / (small + large)


@vectorized_kernel
def _gradient(x: np.ndarray, y: np.ndarray, w: np.ndarray, gradient: np.ndarray, work: np.ndarray) -> None:
    """Of the summed log loss. It is laid out as `logistic_kernels._accumulate`, for the same reasons."""
    width, size = x.shape
    last = width - 1
    gradient[:] = 0.0
    for first in range(0, size, BLOCK):
        start, count = np.uintp(first), np.uintp(min(BLOCK, size - first))
        for i in range(count):
            work[i] = 0.0
        for j in range(0, width, 3):
            j1, j2 = min(j + 1, last), min(j + 2, last)
            w0, w1, w2 = w[j], w[j1] if j + 1 < width else 0.0, w[j2] if j + 2 < width else 0.0
            for i in range(count):
                work[i] += w0 * x[j, start + i] + w1 * x[j1, start + i] + w2 * x[j2, start + i]
        for i in range(count):
            work[i] = _sigmoid(work[i]) - y[start + i]
        for j in range(0, width, 3):
            j1, j2 = min(j + 1, last), min(j + 2, last)
            g0 = g1 = g2 = 0.0
            for i in range(count):
                r = work[i]
                g0, g1, g2 = g0 + r * x[j, start + i], g1 + r * x[j1, start + i], g2 + r * x[j2, start + i]
            gradient[j] += g0
            gradient[j1] += g1 if j + 1 < width else 0.0
            gradient[j2] += g2 if j + 2 < width else 0.0


@kernel
def _aligned_zeros(rows: np.int64, columns: np.int64) -> np.ndarray:
    """A vector that straddles two cache lines takes two loads."""
    room = np.zeros(rows * columns + 8)
    start = (8 - np.int64(room.ctypes.data) // 8 % 8) % 8
    return room[start : start + rows * columns].reshape(rows, columns)


@kernel
def _copy_into(room: np.ndarray, x: np.ndarray) -> None:
    for j in range(len(x)):
        for i in range(x.shape[1]):
            room[j, i] = x[j, i]


@batched
@kernel
def descend(
    batches: np.ndarray, y: np.ndarray, start: np.ndarray, basis: np.ndarray, ridge: float, rate: float, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """SGD on the mean log loss plus ridge/2 times the squared slopes, in the coordinates `basis @ weights`.

    `batches` is (batches, weights, rows), taken in turn. Returns the last weights and the last gradient.
    """
    repeats, width, size = max(len(batches), len(y), len(start), len(basis)), start.shape[1], batches.shape[3]
    weights, gradients = np.empty((repeats, width)), np.empty((repeats, width))
    one = np.int64(1)
    raw, raw_gradient, work = np.empty(width), np.empty(width), _aligned_zeros(one, np.int64(BLOCK))[0]
    # A batch that serves several steps is worth padding. Rows of zeros add nothing to the gradient.
    padded = -(-size // _LANES) * _LANES if batches.shape[1] == 1 and steps > 1 else 0
    padded_x, padded_y = _aligned_zeros(np.int64(width), np.int64(padded)), _aligned_zeros(one, np.int64(padded))
    for r in range(repeats):
        x, labels, to_raw = batches[r % len(batches)], y[r % len(y)], basis[r % len(basis)]
        if padded:
            _copy_into(padded_x, x[0])
            _copy_into(padded_y, labels)
        w, gradient = weights[r], gradients[r]
        for j in range(width):
            w[j] = start[r % len(start), j]
        for step in range(steps):
            if width >= WIDE:
                np.dot(to_raw, w, raw)
            else:
                for j in range(width):
                    total = 0.0
                    for k in range(width):
                        total += to_raw[j, k] * w[k]
                    raw[j] = total
            if padded:
                _gradient(padded_x, padded_y[0], raw, raw_gradient, work)
            else:
                _gradient(x[step % len(x)], labels[step % len(x)], raw, raw_gradient, work)
            for j in range(width):
                raw_gradient[j] = raw_gradient[j] / size + (ridge * raw[j] if j else 0.0)
            if width >= WIDE:
                np.dot(raw_gradient, to_raw, gradient)
            else:
                gradient[:] = 0.0
                for j in range(width):
                    slope = raw_gradient[j]
                    for k in range(width):
                        gradient[k] += to_raw[j, k] * slope
            for k in range(width):
                w[k] -= rate * gradient[k]
    return weights, gradients
