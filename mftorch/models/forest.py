"""Extremely randomised regression trees as plain arrays, which a checkpoint can hold and compiled code can walk."""

from typing import NamedTuple

import numpy as np
from numba import njit

from mftorch.errors import InputError
from mftorch.paper_settings import TreesSettings


class Nodes(NamedTuple):
    """One entry a node. Children are numbered within their tree, and a leaf's are negative."""

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    value: np.ndarray


class Forest:
    """The nodes of several trees, one tree after another. `sizes` counts the nodes of each."""

    def __init__(self, nodes: Nodes, sizes: np.ndarray):
        self.nodes, self.sizes = nodes, sizes

    @classmethod
    def grown(
        cls,
        inputs: np.ndarray,
        goals: np.ndarray,
        weights: np.ndarray,
        settings: TreesSettings,
        rng: np.random.Generator,
    ) -> "Forest":
        """Trees on (N, P) float32 `inputs` with positive `weights`, by the rule of Geurts et al. (2006).

        scikit-learn has the same rule, but is several times slower on the thousands of small trees that a fit needs.
        """
        limits = max(settings.min_split, 2 * settings.min_leaf), settings.min_leaf, settings.min_variance
        *nodes, sizes = _grow(np.ascontiguousarray(inputs.T), goals, weights, settings.trees, *limits, rng)
        return cls(Nodes(*(part[: sizes.sum()].copy() for part in nodes)), sizes)

    def checked(self, columns: int) -> "Forest":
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


@njit(cache=True, error_model="numpy")
def _grow(
    columns: np.ndarray,
    goals: np.ndarray,
    weights: np.ndarray,
    trees: int,
    min_split: int,
    min_leaf: int,
    min_variance: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, ...]:
    """A node draws one threshold in each column, and takes the one that leaves the least weighted squared error."""
    count = len(goals)
    room = trees * (2 * count - 1)
    left, right, feature = np.empty(room, np.int32), np.empty(room, np.int32), np.empty(room, np.int32)
    threshold, value, sizes = np.empty(room), np.empty(room), np.empty(trees, np.int64)
    # Each node owns a stretch of `rows`. Unsigned indices spare the compiled code its test for negative ones.
    rows, spare = np.empty(count, np.uint32), np.empty(count, np.uint32)
    firsts, ends, root = np.empty(2 * count, np.uint32), np.empty(2 * count, np.uint32), 0
    for tree in range(trees):
        for place in range(count):
            rows[place] = place
        firsts[0], ends[0], node, size = 0, count, 0, 1
        while node < size:
            at, first, end = root + node, firsts[node], ends[node]
            node += 1
            # Goals are measured from one of their own, so that equal goals have a variance of exactly 0.
            origin, weight, total, squares = goals[rows[first]], 0.0, 0.0, 0.0
            for place in range(first, end):
                own, goal = weights[rows[place]], goals[rows[place]] - origin
                weight, total, squares = weight + own, total + own * goal, squares + own * goal * goal
            mean = total / weight
            left[at], right[at], feature[at], threshold[at], value[at] = -1, -1, -1, 0, origin + mean
            if end - first < min_split or squares / weight - mean * mean <= min_variance:
                continue
            best, ties = -1.0, 0
            for column in range(len(columns)):
                low, high = np.float32(np.inf), np.float32(-np.inf)
                for place in range(first, end):
                    low, high = min(low, columns[column, rows[place]]), max(high, columns[column, rows[place]])
                cut = low + rng.random() * (np.float64(high) - low)
                below, weight_below, weight_above, total_below, total_above = 0, 0.0, 0.0, 0.0, 0.0
                for place in range(first, end):
                    row = rows[place]
                    side, goal = columns[column, row] <= cut, goals[row] - origin
                    lower, upper = weights[row] * side, weights[row] * (not side)
                    below, weight_below, weight_above = below + side, weight_below + lower, weight_above + upper
                    total_below, total_above = total_below + lower * goal, total_above + upper * goal
                if min(below, end - first - below) >= min_leaf:
                    gain = total_below**2 / weight_below + total_above**2 / weight_above
                    ties = 1 if gain > best else ties + (gain == best)
                    if gain > best or (gain == best and rng.random() * ties < 1):
                        best, feature[at], threshold[at] = gain, column, cut
            if ties:
                chosen, cut, middle, above = np.uint32(feature[at]), threshold[at], first, np.uint32(0)
                for place in range(first, end):
                    row = rows[place]
                    side = columns[chosen, row] <= cut
                    rows[middle] = spare[above] = row
                    middle, above = np.uint32(middle + side), np.uint32(above + (not side))
                for place in range(above):
                    rows[middle + place] = spare[place]
                left[at], firsts[size], ends[size] = size, first, middle
                right[at], firsts[size + 1], ends[size + 1] = size + 1, middle, end
                size += 2
        sizes[tree], root = size, root + size
    return left, right, feature, threshold, value, sizes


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
        tree = slice(root, root + size)
        reached = _descend(left[tree], right[tree], feature[tree], threshold[tree], states)
        for row in range(len(states)):
            node, first, end, waiting = root + reached[row], 0, len(levels), 0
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


@njit(cache=True)
def _descend(
    left: np.ndarray, right: np.ndarray, feature: np.ndarray, threshold: np.ndarray, states: np.ndarray
) -> np.ndarray:
    """(N,) the first node on each state's path that is a leaf or splits on the level.

    All states go down one step at a time, which leaves the processor no branch to guess.
    """
    reached, moving = np.empty(len(states), np.uint32), np.empty(len(states), np.uint32)
    for start in range(len(states)):
        reached[start], moving[start] = 0, start
    passes = np.empty(len(left), np.bool_)
    for node in range(len(left)):
        passes[node] = (left[node] >= 0) & (feature[node] < states.shape[1])
    count = len(states) * passes[0]
    while count:
        kept = 0
        for place in range(count):
            row = moving[place]
            at = reached[row]
            below = states[row, np.uint32(feature[at])] <= threshold[at]
            reached[row] = child = np.uint32(right[at] + below * (left[at] - right[at]))
            moving[np.uint64(kept)] = row
            kept += passes[child]
        count = kept
    return reached
