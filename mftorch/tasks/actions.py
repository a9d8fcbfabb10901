"""The environment's own action values, as the learners hold them and back."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise, product
from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space, spaces

from mftorch.data.transitions import numbers
from mftorch.errors import InputError

if TYPE_CHECKING:
    from mftorch.tasks.continuous import ContinuousActions

type Levels = int | Sequence[float] | Sequence[Sequence[float]]

MAX_ACTIONS = 512


class ActionCodec(ABC):
    """Encodes actions, and draws them from a behaviour: one row of numbers that says how a policy acts in a state."""

    continuous = inferred = False
    space: Space
    size: int  # the numbers in one of the environment's actions
    labels: list[str]  # of each listed action, or of each part of a continuous one
    values: np.ndarray  # every listed action, as the environment takes it
    levels: list[list[float]] | None = None  # the grid over a Box

    @abstractmethod
    def __len__(self) -> int:
        """The number of listed actions."""

    @property
    def box(self) -> "ContinuousActions":
        """Itself, for code that only continuous actions reach."""
        raise TypeError(f"The actions {self} are listed.")

    @property
    @abstractmethod
    def facts(self) -> Any:
        """Plain values that are equal for codecs whose encoded actions mean the same."""

    @abstractmethod
    def decode(self, action: Any) -> Any: ...

    @abstractmethod
    def decode_all(self, actions: np.ndarray) -> np.ndarray: ...

    def decode_each(self, actions: np.ndarray) -> Iterable[Any]:
        return map(self.decode, actions.tolist())

    @abstractmethod
    def encode(self, actions: Any) -> np.ndarray: ...

    def nearest(self, actions: Any) -> tuple[np.ndarray, np.ndarray]:
        """As `encode`, but an action may lie between the levels of a grid. Also (N, K) how far it is above its own."""
        encoded = self.encode(actions)
        return encoded, np.zeros((len(encoded), self.size))

    @abstractmethod
    def coordinates(self, actions: np.ndarray) -> np.ndarray:
        """(N, K) the encoded actions as a model's inputs."""

    @abstractmethod
    def certain(self, actions: np.ndarray) -> np.ndarray:
        """The behaviour that takes exactly these actions."""

    @abstractmethod
    def uniform(self, count: int) -> np.ndarray:
        """The behaviour that knows nothing, for `count` states."""

    @abstractmethod
    def draw(self, behaviour: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One action from each row."""

    @abstractmethod
    def draw_one(self, behaviour: np.ndarray, rng: np.random.Generator) -> Any: ...

    @abstractmethod
    def alternatives(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, C, ...) for each of `count` states, C actions that stand for all."""

    def _rows(self, actions: Any) -> np.ndarray:
        given = numbers(actions, "actions")
        if not given.ndim or given.size != len(given) * self.size:
            raise InputError(f"The actions have shape {given.shape}, which does not fit the space {self.space}.")
        return given.reshape(len(given), self.size)


class ListedActions(ActionCodec):
    """The actions of a discrete space, or of a Box through a grid. An encoded action is its index from 0, and a
    behaviour holds the probability of each.

    `levels` is a number of evenly spaced levels, a list of levels, or one such list a dimension.
    """

    def __init__(self, space: Space, levels: Levels | None = None):
        self.space = space
        axes = _axes(space, levels)
        self.levels = [list(axis) for axis in axes] if isinstance(space, spaces.Box) else None
        if (count := prod(map(len, axes))) > MAX_ACTIONS:
            raise InputError(f"There are {count:,} actions; the limit is {MAX_ACTIONS}.")
        self._table = table = np.array(list(product(*axes)), float)
        self.size = table.shape[1]
        self.values = table.astype(space.dtype).reshape(count, *(space.shape or ()))
        self.labels = [", ".join(f"{value:g}" for value in row) for row in table]
        self._start = int(space.start) if isinstance(space, spaces.Discrete) else None
        self._choices = np.eye(count)
        # Levels keep their distances, and labels are all equally far apart.
        if self.levels is None:
            self._places = np.hstack([column[:, None] == np.unique(column) for column in table.T]).astype(float)
        else:
            self._places = (table - table.mean(0)) / np.where(table.std(0) > 0, table.std(0), 1)

    def __len__(self) -> int:
        return len(self.values)

    def __str__(self) -> str:
        return "; ".join(self.labels[:12]) + ("; ..." if len(self) > 12 else "")

    @property
    def facts(self) -> Any:
        return self.values.tolist()

    def decode(self, action: Any) -> Any:
        return np.array(self.values[action]) if self._start is None else self._start + int(action)

    def decode_all(self, actions: np.ndarray) -> np.ndarray:
        return self.values[actions]

    def encode(self, actions: Any) -> np.ndarray:
        """(N,) the index of each action, which must be one of `values`."""
        index, gaps = self.nearest(actions)
        self._refuse(actions, gaps.any(1), f"one of the task's actions ({self})")
        return index

    def nearest(self, actions: Any) -> tuple[np.ndarray, np.ndarray]:
        from scipy.spatial import KDTree  # slow to import, and only logs need it

        given, space = self._rows(actions), self.space
        index = KDTree(self._table).query(given)[1]
        gaps = given - self._table[index]
        if not isinstance(space, spaces.Box):
            self._refuse(actions, gaps.any(1), f"one of the task's actions ({self})")
            return index, gaps
        slack = 1e-5 * np.abs(self._table).max(0)
        gaps[np.abs(gaps) <= slack] = 0
        outside = (given < space.low.ravel() - slack) | (given > space.high.ravel() + slack)
        outside |= (given != given.round()) & np.issubdtype(space.dtype, np.integer)
        self._refuse(actions, (outside & (gaps != 0)).any(1), f"within the action space, {space}")
        return index, gaps

    def _refuse(self, actions: Any, wrong: Any, what: str) -> None:
        if wrong.any():
            value = ", ".join(f"{v:g}" for v in self._rows(actions)[wrong][0])
            raise InputError(f"The action {value} in row {wrong.argmax()} is not {what}.")

    def coordinates(self, actions: np.ndarray) -> np.ndarray:
        return self._places[actions]

    def certain(self, actions: np.ndarray) -> np.ndarray:
        return self._choices.take(actions, 0)

    def uniform(self, count: int) -> np.ndarray:
        return np.full((count, len(self)), 1 / len(self))

    def draw(self, behaviour: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return draw(behaviour, rng)

    def draw_one(self, behaviour: np.ndarray, rng: np.random.Generator) -> int:
        cumulative = list(accumulate(behaviour.tolist()))
        return bisect_right(cumulative, rng.random() * cumulative[-1])

    def alternatives(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.tile(np.arange(len(self)), (count, 1))


def draw(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(N,) one index from each row of (N, A) probabilities."""
    cumulative = np.array(probabilities.T, float, order="C")
    for before, row in pairwise(cumulative):  # NumPy's own sums are slow along a short axis
        row += before
    return (cumulative <= rng.random(len(probabilities)) * cumulative[-1]).sum(0)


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


def _grid(space: spaces.Box, levels: Any) -> list[Any]:
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    whole = np.issubdtype(space.dtype, np.integer)
    if levels is None:
        return [range(int(lowest), int(highest) + 1) for lowest, highest in zip(low, high, strict=True)]
    if isinstance(levels, Integral):
        if int(levels) < 2 or not space.is_bounded():
            raise InputError("action_levels as a number must be at least 2, and needs a bounded action space.")
        levels = np.linspace(low, high, int(levels)).T
        levels = levels.round() if whole else levels
    elif len(levels) and np.isscalar(levels[0]):
        levels = [levels] * len(low)
    if len(levels) != len(low):
        raise InputError(f"action_levels has {len(levels)} lists, but {space} has {len(low)} dimensions.")
    axes = [numbers(axis, "action_levels") for axis in levels]
    for axis, lowest, highest in zip(axes, low, high, strict=True):
        cast = axis.astype(space.dtype)
        if whole and (cast != axis).any():
            raise InputError(f"action_levels {axis.tolist()} must be whole numbers, as the actions of {space} are.")
        if not len(axis) or len(set(cast)) < len(axis) or cast.min() < lowest or cast.max() > highest:
            raise InputError(f"action_levels {axis.tolist()} must be distinct values from {lowest:g} to {highest:g}.")
    return [axis.tolist() for axis in axes]
