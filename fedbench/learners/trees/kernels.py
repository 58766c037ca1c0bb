"""Compiled trees. A tree is (nodes, 3 + outputs), in which node n has the children 2n + 1 and 2n + 2.

A node holds the column that it splits on, the last bin that goes left, whether unknown values go left, and then what it
adds to each output. One that does not split sends all rows left.
"""

import numpy as np

from fedbench.learners.trees.bins import BINS
from fedbench.utils.batching import batched
from fedbench.utils.jit import kernel

COLUMN, LAST_LEFT, UNKNOWN_LEFT, VALUES = range(4)
# Gains this close count as equal and the first split wins, so that the order of a sum cannot change a tree.
_TIE = 1e-9
_LEAST_CURVATURE = 1.0


@kernel
def _node_of(tree: np.ndarray, bins: np.ndarray, row: int, levels: int) -> int:
    node = 0
    for _ in range(levels):
        found = bins[row, int(tree[node, COLUMN])]
        left = tree[node, UNKNOWN_LEFT] > 0 if found == BINS else found <= tree[node, LAST_LEFT]
        node = 2 * node + 2 - left
    return node


@batched
@kernel
def outputs_of(forests: np.ndarray, bins: np.ndarray) -> np.ndarray:
    depth = round(np.log2(forests.shape[2] + 1)) - 1
    outputs = np.zeros((max(len(forests), len(bins)), bins.shape[1], forests.shape[3] - VALUES))
    for r in range(len(outputs)):
        own = bins[r % len(bins)]
        for tree in forests[r % len(forests)]:
            for row in range(len(own)):
                leaf = _node_of(tree, own, row, depth)
                for output in range(outputs.shape[2]):
                    outputs[r, row, output] += tree[leaf, VALUES + output]
    return outputs


@batched
@kernel
def histograms(trees: np.ndarray, level: int, slopes: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """(nodes, columns, bins, 2 · outputs), from (rows, 2 · outputs) slopes: the gradients, then the curvatures."""
    rows, columns = bins.shape[1:]
    sums = np.zeros((max(len(trees), len(slopes), len(bins)), 2**level, columns, BINS + 1, slopes.shape[2]))
    for r in range(len(sums)):
        tree, own, slope = trees[r % len(trees)], bins[r % len(bins)], slopes[r % len(slopes)]
        for row in range(rows):
            node = _node_of(tree, own, row, level) - (2**level - 1)
            for part in range(slope.shape[1]):
                share = slope[row, part] / rows
                for column in range(columns):
                    sums[r, node, column, own[row, column], part] += share
    return sums


@batched
@kernel
def grown(trees: np.ndarray, level: int, sums: np.ndarray, penalty: float, shrinkage: float) -> np.ndarray:
    """The root takes a whole Newton step, which finds the base rate. Only what a node adds to that is shrunk."""
    outputs = trees.shape[2] - VALUES
    result = np.empty((max(len(trees), len(sums)), *trees.shape[1:]))
    for r in range(len(result)):
        tree = result[r]
        tree[:] = trees[r % len(trees)]
        for position, own in enumerate(sums[r % len(sums)]):
            node, total = 2**level - 1 + position, own[0].sum(0)
            if level == 0:
                tree[0, VALUES:] = -total[:outputs] / (total[outputs:] + 1e-9)
            base = tree[0, VALUES:]
            left = _best_split(own, total, base, penalty, tree[node])
            for child, side in ((2 * node + 1, left), (2 * node + 2, total - left)):
                step = -(side[:outputs] + base * side[outputs:]) / (side[outputs:] + penalty)
                tree[child, VALUES:] = base + shrinkage * step
    return result


@kernel
def _is_empty(sums: np.ndarray, column: int, position: int) -> bool:
    filled = 0
    for part in range(sums.shape[2]):
        filled += sums[column, position, part] != 0
    return filled == 0


@kernel
def _best_split(sums: np.ndarray, total: np.ndarray, base: np.ndarray, penalty: float, node: np.ndarray) -> np.ndarray:
    """Writes it into `node`, and returns the sums of its left side."""
    outputs, chosen, left = len(base), total.copy(), np.empty_like(total)
    best = (np.square(total[:outputs] + base * total[outputs:]) / (total[outputs:] + penalty)).sum()
    for column in range(len(sums)):
        has_unknown = sums[column, BINS, outputs:].sum() > 0
        for unknown_left in range(1 + has_unknown):
            left[:] = unknown_left * sums[column, BINS]
            for last in range(BINS):
                # An empty bin repeats the split before it. Most are empty in a column of few levels.
                if last and _is_empty(sums, column, last):
                    continue
                gain, on_left, on_right = 0.0, 0.0, 0.0
                for k in range(outputs):
                    left[k] += sums[column, last, k]
                    left[outputs + k] += sums[column, last, outputs + k]
                    bent, rest = left[outputs + k], total[outputs + k] - left[outputs + k]
                    gain += (left[k] + base[k] * bent) ** 2 / (bent + penalty)
                    gain += (total[k] - left[k] + base[k] * rest) ** 2 / (rest + penalty)
                    on_left, on_right = on_left + bent, on_right + rest
                if gain > best * (1 + _TIE) and min(on_left, on_right) > _LEAST_CURVATURE * (1 - _TIE):
                    best, chosen[:] = gain, left
                    node[COLUMN], node[LAST_LEFT] = column, last
                    # With none in training, an unknown value follows the larger side.
                    node[UNKNOWN_LEFT] = unknown_left if has_unknown else on_left > on_right * (1 + _TIE)
    return chosen
