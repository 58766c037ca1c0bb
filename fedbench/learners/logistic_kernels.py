"""Compiled logistic regression. A design is (weights, rows): a row of ones, then one row per column.

The public kernels follow `batched`: `array[r % len(array)]` reads repeat r of an array that may be shared.
"""

import math

import numpy as np

from fedbench.utils.batching import batched
from fedbench.utils.jit import kernel, vectorized_kernel

# Rows are handled in blocks that stay in the first-level cache. A product of this many numbers up to 2 is finite.
BLOCK = 384
LOGIT, RESIDUAL, CURVATURE = range(3)
NEWTON_ITERATIONS = 200
# The squared Newton decrement below which one more step is exact to rounding, as the convergence is quadratic.
CONVERGED = 1e-9
WIDE = 32
"""From this many weights on, a SIMD loop over them repays its start."""


@kernel
def _gather(table: np.ndarray, index: np.ndarray, design: np.ndarray) -> None:
    for i in range(len(index)):
        row = np.uintp(index[i])
        design[0, i] = 1.0
        for column in range(table.shape[1]):
            design[column + 1, i] = table[row, column]


@batched
@kernel
def design_of(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    design = np.empty((max(len(table), len(index)), table.shape[2] + 1, index.shape[1]))
    for r in range(len(design)):
        _gather(table[r % len(table)], index[r % len(index)], design[r])
    return design


@batched
@kernel
def column_sums(table: np.ndarray, index: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """(3, columns): the known values' count, sum, and sum of sizes. A value is unknown where its flag's column is 1."""
    sums = np.empty((max(len(table), len(index)), 3, table.shape[2]))
    sums[:] = 0.0
    for r in range(len(sums)):
        for row in index[r % len(index)]:
            values = table[r % len(table), row]
            for j in range(len(values)):
                if flags[j] < 0 or values[flags[j]] == 0:
                    sums[r, 0, j] += 1
                    sums[r, 1, j] += values[j]
                    sums[r, 2, j] += abs(values[j])
    return sums


@batched
@kernel
def deviations_of(
    table: np.ndarray, index: np.ndarray, means: np.ndarray, factors: np.ndarray, flags: np.ndarray, furthest: float
) -> np.ndarray:
    """The design of the columns' deviations from their means, times their factors. An unknown value has none."""
    design = np.empty((max(len(table), len(index), len(means), len(factors)), table.shape[2] + 1, index.shape[1]))
    for r in range(len(design)):
        x, mean, factor = design[r], means[r % len(means)], factors[r % len(factors)]
        _gather(table[r % len(table)], index[r % len(index)], x)
        # A flag follows its number, so it is read before it is changed.
        for j in range(len(flags)):
            for i in range(x.shape[1]):
                known = flags[j] < 0 or x[flags[j] + 1, i] == 0
                x[j + 1, i] = min(max((x[j + 1, i] - mean[j]) * factor[j], -furthest), furthest) if known else 0.0
    return design


@batched
@kernel
def logits_of(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sums run in one fixed order, so that equal rows get equal logits and count as ties."""
    logits = np.empty((max(len(design), len(weights)), design.shape[2]))
    logits[:] = 0.0
    for r in range(len(logits)):
        x, w = r % len(design), r % len(weights)
        for j in range(design.shape[1]):
            weight = weights[w, j]
            for i in range(design.shape[2]):
                logits[r, i] += weight * design[x, j, i]
    return logits


@vectorized_kernel
def exp_of_negative(magnitude: float) -> float:
    """exp(-magnitude) to about 1e-15. Unlike the C library's, it can be inlined into a SIMD loop."""
    x = -magnitude if magnitude < 700.0 else -700.0
    twos = np.floor(x * 1.4426950408889634 + 0.5)
    r = x - twos * 0.6931471805599453
    high = 1 / 5040 + r * (1 / 40320 + r * (1 / 362880 + r * (1 / 3628800 + r * (1 / 39916800 + r / 479001600))))
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * high))))))
    return series * np.int64((np.int64(twos) + 1023) << 52).view(np.float64)


@vectorized_kernel
def _accumulate(
    x: np.ndarray, y: np.ndarray, w: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, work: np.ndarray
) -> float:
    """The summed log loss. Fills in its gradient and the lower triangle of its Hessian.

    Columns are taken three at a time, which reuses each loaded value. Unsigned positions spare numba's check for
    negative ones, which would rule out SIMD, and indexing in place spares the cost of making slices.
    """
    width, size = x.shape
    last, loss = width - 1, 0.0
    gradient[:] = 0.0
    hessian[:] = 0.0
    for first in range(0, size, BLOCK):
        start, count = np.uintp(first), np.uintp(min(BLOCK, size - first))
        for i in range(count):
            work[LOGIT, i] = 0.0
        for j in range(0, width, 3):
            j1, j2 = min(j + 1, last), min(j + 2, last)
            w0, w1, w2 = w[j], w[j1] if j + 1 < width else 0.0, w[j2] if j + 2 < width else 0.0
            for i in range(count):
                work[LOGIT, i] += w0 * x[j, start + i] + w1 * x[j1, start + i] + w2 * x[j2, start + i]
        hinge, product = 0.0, 1.0
        for i in range(count):
            z, label = work[LOGIT, i], y[start + i]
            small = exp_of_negative(abs(z))
            large = 1.0 / (1.0 + small)
            work[RESIDUAL, i] = (large if z > 0 else small * large) - label
            work[CURVATURE, i] = small * large * large
            hinge += (z if z > 0 else 0.0) - label * z
            product *= 1.0 + small
        loss += hinge + math.log(product)
        for j in range(0, width, 3):
            j1, j2 = min(j + 1, last), min(j + 2, last)
            g0 = g1 = g2 = 0.0
            for i in range(count):
                r = work[RESIDUAL, i]
                g0, g1, g2 = g0 + r * x[j, start + i], g1 + r * x[j1, start + i], g2 + r * x[j2, start + i]
            gradient[j] += g0
            gradient[j1] += g1 if j + 1 < width else 0.0
            gradient[j2] += g2 if j + 2 < width else 0.0
        _add_curvature(x, start, count, work, hessian)
    return loss


@vectorized_kernel
def _add_curvature(x: np.ndarray, start: np.uintp, count: np.uintp, work: np.ndarray, hessian: np.ndarray) -> None:
    last = len(x) - 1
    for j in range(0, len(x), 3):
        j1, j2 = min(j + 1, last), min(j + 2, last)
        for k in range(0, j + 1, 3):
            k1, k2 = min(k + 1, last), min(k + 2, last)
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = 0.0
            for i in range(count):
                at, c = start + i, work[CURVATURE, i]
                a0, a1, a2 = c * x[j, at], c * x[j1, at], c * x[j2, at]
                b0, b1, b2 = x[k, at], x[k1, at], x[k2, at]
                s00, s01, s02 = s00 + a0 * b0, s01 + a0 * b1, s02 + a0 * b2
                s10, s11, s12 = s10 + a1 * b0, s11 + a1 * b1, s12 + a1 * b2
                s20, s21, s22 = s20 + a2 * b0, s21 + a2 * b1, s22 + a2 * b2
            sums = (s00, s01, s02, s10, s11, s12, s20, s21, s22)
            for tile in range(9):
                row, column = j + tile // 3, k + tile % 3
                if column <= row <= last:
                    hessian[row, column] += sums[tile]


@vectorized_kernel
def _row_times(matrix: np.ndarray, row: int, vector: np.ndarray, count: int) -> float:
    """The dot product of their first `count` values."""
    total = 0.0
    for m in range(np.uintp(count)):
        total += matrix[row, m] * vector[m]
    return total


@kernel
def _solve_in_place(matrix: np.ndarray, vector: np.ndarray) -> None:
    """Overwrites `vector` with the solution, and the lower triangle of `matrix` with its Cholesky factor."""
    size = len(vector)
    for j in range(size):
        # Rounding can leave a nearly singular matrix without a positive pivot; the line search absorbs the error.
        floor = 1e-15 * matrix[j, j] + 1e-300
        own = matrix[j]
        for k in range(j + 1):
            total = matrix[j, k]
            if k >= WIDE:
                total -= _row_times(matrix, k, own, k)
            else:
                for m in range(k):
                    total -= matrix[j, m] * matrix[k, m]
            matrix[j, k] = total / matrix[k, k] if k < j else math.sqrt(max(total, floor))
        for m in range(j):
            vector[j] -= matrix[j, m] * vector[m]
        vector[j] /= matrix[j, j]
    for j in range(size - 1, -1, -1):
        for m in range(j + 1, size):
            vector[j] -= matrix[m, j] * vector[m]
        vector[j] /= matrix[j, j]


@kernel
def _newton(x: np.ndarray, y: np.ndarray, mean: np.ndarray, precision: np.ndarray, w: np.ndarray) -> None:
    """Minimizes the summed log loss plus a Gaussian prior, halving any step that makes it worse."""
    width = len(w)
    gradient, step, hessian, work = np.empty(width), np.empty(width), np.empty((width, width)), np.empty((3, BLOCK))
    for j in range(width):
        w[j], step[j] = mean[j], 0.0
    positives = 0.0
    for i in range(len(y)):
        positives += y[i]
    if precision[0, 0] == 0 and (positives == 0 or positives == len(y)):
        # One class has no finite optimum, so the intercept is the log odds with half a patient added to each class.
        w[0] = math.log((positives + 0.5) / (len(y) - positives + 0.5))
        return
    best = np.inf
    for _ in range(NEWTON_ITERATIONS):
        loss = _accumulate(x, y, w, gradient, hessian, work)
        for j in range(width):
            pull = 0.0
            for k in range(width):
                pull += precision[j, k] * (w[k] - mean[k])
                hessian[j, k] += precision[j, k]
            gradient[j] += pull
            loss += 0.5 * pull * (w[j] - mean[j])
        if not loss <= best + 1e-9:
            for j in range(width):
                step[j] *= 0.5
                w[j] += step[j]
            continue
        best = loss
        for j in range(width):
            step[j] = gradient[j]
        _solve_in_place(hessian, step)
        decrement, at_zero = 0.0, True
        for j in range(width):
            decrement += step[j] * gradient[j]
            at_zero &= w[j] == 0
        # Curvature is greatest at zero weights, so a full step from there falls short.
        stretch = 1.5 if decrement > 1 and at_zero else 1.0
        for j in range(width):
            step[j] *= stretch
            w[j] -= step[j]
        if decrement < CONVERGED:
            return
    w[:] = np.nan


@batched
@kernel
def fit(
    table: np.ndarray, index: np.ndarray, labels: np.ndarray, mean: np.ndarray, precision: np.ndarray
) -> np.ndarray:
    """Exact weights. Rows are gathered one repeat at a time, so that they never leave the cache."""
    repeats = max(len(table), len(index), len(labels), len(mean), len(precision))
    weights = np.empty((repeats, table.shape[2] + 1))
    x, y = np.empty((table.shape[2] + 1, index.shape[1])), np.empty(index.shape[1])
    for r in range(repeats):
        _gather(table[r % len(table)], index[r % len(index)], x)
        own = labels[r % len(labels)]
        for i in range(len(y)):
            y[i] = own[i]
        _newton(x, y, mean[r % len(mean)], precision[r % len(precision)], weights[r])
    return weights


@batched
@kernel
def fit_design(design: np.ndarray, y: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """`fit`, on a design that is already made."""
    weights = np.empty((max(len(design), len(y), len(mean), len(precision)), design.shape[1]))
    for r in range(len(weights)):
        _newton(design[r % len(design)], y[r % len(y)], mean[r % len(mean)], precision[r % len(precision)], weights[r])
    return weights


@batched
@kernel
def derivatives(design: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The summed log loss, its gradient and its Hessian."""
    repeats, width = max(len(design), len(y), len(weights)), design.shape[1]
    loss, gradient, hessian = np.empty(repeats), np.empty((repeats, width)), np.empty((repeats, width, width))
    work = np.empty((3, BLOCK))
    for r in range(repeats):
        x, w = design[r % len(design)], weights[r % len(weights)]
        loss[r] = _accumulate(x, y[r % len(y)], w, gradient[r], hessian[r], work)
        for j in range(width):
            for k in range(j):
                hessian[r, k, j] = hessian[r, j, k]
    return loss, gradient, hessian
