"""Fitted regression trees as plain arrays, which a checkpoint can hold and compiled code can walk."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from mftorch.errors import InputError


class Nodes(NamedTuple):
    """One entry a node. Children are numbered within their tree, and a leaf's are negative."""

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    value: np.ndarray

    @classmethod
    def of(cls, tree: Any, min_variance: float = 0.0) -> Nodes:
        """Those of a fitted scikit-learn tree. One whose targets vary by at most `min_variance` becomes a leaf."""
        nodes = tree.tree_
        parts = nodes.children_left, nodes.children_right, nodes.feature
        links = (np.where(nodes.impurity > min_variance, part, -1).astype(np.int32) for part in parts)
        return cls._make([*links, nodes.threshold.copy(), nodes.value[:, 0, 0].copy()])


class Forest:
    """The nodes of several trees, one tree after another. `sizes` counts the nodes of each."""

    def __init__(self, nodes: Nodes, sizes: np.ndarray):
        self.nodes, self.sizes = nodes, sizes

    @classmethod
    def of(cls, trees: Sequence[Nodes]) -> Forest:
        return cls(Nodes(*map(np.concatenate, zip(*trees, strict=True))), np.array([len(tree.left) for tree in trees]))

    def checked(self, columns: int) -> Forest:
        """Compiled code checks no index, so arrays that come from a file must pass this first."""
        nodes, sizes = self.nodes, self.sizes
        if not len(sizes) or sizes.min() < 1 or any(part.shape != (sizes.sum(),) for part in nodes):
            raise InputError("Its trees are damaged: their arrays differ in length.")
        size = np.repeat(sizes, sizes)
        own = np.arange(len(size)) - np.repeat(sizes.cumsum() - sizes, sizes)
        sound = (np.minimum(nodes.left, nodes.right) > own) & (np.maximum(nodes.left, nodes.right) < size)
        if not ((nodes.left < 0) | (sound & (nodes.feature >= 0) & (nodes.feature <= columns))).all():
            raise InputError("Its trees are damaged: a node points outside its tree or its inputs.")
        return self

    def __call__(self, states: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """(N, L) the trees' mean for (N, D) states, with each of the ascending `levels` as input D. All float32."""
        return _total(*self.nodes, self.sizes, states, levels) / len(self.sizes)


@njit(cache=True)
def _total(
    left: np.ndarray,
    right: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    value: np.ndarray,
    sizes: np.ndarray,
    states: np.ndarray,
    levels: np.ndarray,
) -> np.ndarray:
    """A state descends once for all its levels. They part only at splits on the level, which lie near the leaves."""
    total, root = np.zeros((len(states), len(levels))), 0
    waiting_node, waiting_end = np.zeros(len(levels), np.int64), np.zeros(len(levels), np.int64)
    for size in sizes:
        for row in range(len(states)):
            node, first, end, waiting = root, 0, len(levels), 0
            while True:
                at = np.uint64(node)
                if left[at] < 0:
                    for level in range(first, end):
                        total[row, np.uint64(level)] += value[at]
                    if not waiting:
                        break
                    waiting -= 1
                    node, first, end = waiting_node[waiting], end, waiting_end[waiting]
                elif feature[at] < states.shape[1]:
                    node = root + (left[at] if states[row, np.uint64(feature[at])] <= threshold[at] else right[at])
                else:
                    cut = first
                    while cut < end and levels[cut] <= threshold[at]:
                        cut += 1
                    if first < cut < end:
                        waiting_node[waiting], waiting_end[waiting] = root + right[at], end
                        waiting += 1
                    node, end = (root + left[at], cut) if cut > first else (root + right[at], end)
        root += size
    return total
