"""The environment's own action values, as indices from 0 and back."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mftorch.data.transitions import numbers
from mftorch.errors import InputError

Levels = int | Sequence[float] | Sequence[Sequence[float]]

MAX_ACTIONS = 512


class ActionCodec:
    """Lists the actions of a discrete space, or of a Box through a grid of levels.

    `levels` is a number of evenly spaced levels, a list of levels, or one such list a dimension.
    """

    def __init__(self, space: Space, levels: Levels | None = None):
        self.space = space
        axes = _axes(space, levels)
        self.levels = axes if isinstance(space, spaces.Box) else None
        if (count := prod(map(len, axes))) > MAX_ACTIONS:
            raise InputError(f"There are {count:,} actions; the limit is {MAX_ACTIONS}.")
        self._table = np.array(list(product(*axes)), float)
        self.values = self._table.astype(space.dtype).reshape(count, *(space.shape or ()))
        self.labels = [", ".join(f"{value:g}" for value in row) for row in self._table]
        self._start = int(space.start) if isinstance(space, spaces.Discrete) else None

    def __len__(self) -> int:
        return len(self.values)

    @property
    def coordinates(self) -> np.ndarray:
        """(A, K) where each action lies: levels keep their distances, and labels are all equally far apart."""
        if not isinstance(self.space, spaces.Box):
            return np.hstack([column[:, None] == np.unique(column) for column in self._table.T]).astype(float)
        spread = self._table.std(0)
        return (self._table - self._table.mean(0)) / np.where(spread > 0, spread, 1)

    def decode(self, index: int) -> Any:
        return np.array(self.values[index]) if self._start is None else self._start + int(index)

    def encode(self, actions: Any) -> np.ndarray:
        """(N,) the index of each action, which must be one of `values`."""
        from scipy.spatial import KDTree  # slow to import, and only logs need it

        given = numbers(actions, "actions")
        if given.size != len(given) * self._table.shape[1]:
            raise InputError(f"The actions have shape {given.shape}, which does not fit the space {self.space}.")
        given = given.reshape(len(given), self._table.shape[1])
        distance, index = KDTree(self._table).query(given)
        wrong = distance > (1e-5 * np.abs(self._table).max() if isinstance(self.space, spaces.Box) else 0)
        if wrong.any():
            shown = "; ".join(self.labels[:12]) + ("; ..." if len(self) > 12 else "")
            value = ", ".join(f"{v:g}" for v in given[wrong][0])
            raise InputError(f"The action {value} in row {wrong.argmax()} is not one of the task's actions ({shown}).")
        return index


def _axes(space: Space, levels: Levels | None) -> list[Any]:
    if isinstance(space, spaces.Box):
        return _grid(space, levels)
    if levels is not None:
        raise InputError(f"action_levels is for Box actions, but the action space is {space}.")
    if isinstance(space, spaces.Discrete):
        return [range(space.start, space.start + space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return [range(start, start + n) for start, n in zip(space.start.flat, space.nvec.flat, strict=True)]
    if isinstance(space, spaces.MultiBinary):
        return [range(2)] * prod(space.shape)
    raise InputError(f"Actions of type {type(space).__name__} are not supported.")


def _grid(space: spaces.Box, levels: Any) -> list[list[float]]:
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    if levels is None:
        raise InputError(
            f"The actions are continuous ({space}). Declare a grid with action_levels: "
            "a number of evenly spaced levels, or a list such as [-2, 0, 2]."
        )
    if isinstance(levels, int):
        if levels < 2 or not space.is_bounded():
            raise InputError("action_levels as a number must be at least 2, and needs a bounded action space.")
        levels = np.linspace(low, high, levels).T
    elif len(levels) and np.isscalar(levels[0]):
        levels = [levels] * len(low)
    if len(levels) != len(low):
        raise InputError(f"action_levels has {len(levels)} lists, but {space} has {len(low)} dimensions.")
    axes = [numbers(axis, "action_levels") for axis in levels]
    for axis, lowest, highest in zip(axes, low, high, strict=True):
        cast = axis.astype(space.dtype)
        if not len(axis) or len(set(cast)) < len(axis) or cast.min() < lowest or cast.max() > highest:
            raise InputError(f"action_levels {axis.tolist()} must be distinct values from {lowest:g} to {highest:g}.")
    return [axis.tolist() for axis in axes]
