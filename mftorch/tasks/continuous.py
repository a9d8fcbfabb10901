"""Box actions without a grid."""

from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces

from mftorch.errors import InputError
from mftorch.tasks.actions import ActionCodec

MAX_DIMENSIONS = 20
_WIDEST = 1e15  # wider bounds are formal ones, such as the largest float32
_BLIND_SPREAD = 0.7  # in half ranges. Clipped to the bounds, it is about as wide as a uniform draw.


class ContinuousActions(ActionCodec):
    """An encoded action is a row of K float64 numbers in the environment's own units.

    A behaviour is a row of K means and K standard deviations, and a draw from it is clipped to the bounds.
    """

    continuous = True
    inferred = False  # the bounds are only the range of the first logs, which later ones may exceed

    def __init__(self, space: spaces.Box):
        self.space, self.size = space, prod(space.shape)
        if not 0 < self.size <= MAX_DIMENSIONS:
            raise InputError(f"An action has {self.size:,} numbers; the limit is {MAX_DIMENSIONS}.")
        if not is_bounded(space):
            raise InputError(
                f"The actions ({space}) have no bounds, so there is no telling how large a sensible one is. "
                "Give the task a bounded action_space, or a grid with action_levels."
            )
        self.low, self.high = space.low.ravel().astype(float), space.high.ravel().astype(float)
        self.centre, self.reach = (self.high + self.low) / 2, (self.high - self.low) / 2
        self.labels = ["action"] if self.size == 1 else [f"action_{part}" for part in range(self.size)]

    def __len__(self) -> int:
        raise InputError(f"This needs a list of actions, and {self.space} is continuous. Give action_levels.")

    def __str__(self) -> str:
        return f"continuous from {self.low.tolist()} to {self.high.tolist()}"

    @property
    def box(self) -> ContinuousActions:
        return self

    @property
    def facts(self) -> Any:
        return {"low": self.low.tolist(), "high": self.high.tolist(), "shape": list(self.space.shape or ())}

    def decode(self, action: Any) -> Any:
        return self.decode_all(action[None])[0, ...]

    def decode_all(self, actions: np.ndarray) -> np.ndarray:
        return self._cast(actions).reshape(len(actions), *(self.space.shape or ()))

    def decode_each(self, actions: np.ndarray) -> Iterable[Any]:
        return self.decode_all(actions) if self.space.shape else map(self.decode, actions)

    def encode(self, actions: Any) -> np.ndarray:
        given = self._rows(actions)
        slack = 1e-5 * np.maximum(np.abs(self.low), np.abs(self.high))
        if self.inferred:
            return given
        if (outside := (given < self.low - slack) | (given > self.high + slack)).any():
            row, part = np.argwhere(outside)[0]
            bounds = f"from {self.low[part]:g} to {self.high[part]:g}"
            raise InputError(f"The {self.labels[part]} {given[row, part]:g} in row {row} is not {bounds}.")
        return given.clip(self.low, self.high)

    def coordinates(self, actions: np.ndarray) -> np.ndarray:
        """(N, K) from -1 to 1."""
        return (actions - self.centre) / np.where(self.reach > 0, self.reach, 1)

    def at(self, coordinates: np.ndarray) -> np.ndarray:
        """The (N, K) actions nearest to these coordinates that the environment can be sent."""
        return self.held(self.centre + self.reach * coordinates)

    def around(self, actions: np.ndarray, spread: np.ndarray | float) -> np.ndarray:
        """The behaviour that adds noise of `spread` half ranges to the actions."""
        return np.hstack([actions, np.broadcast_to(spread * self.reach, actions.shape)])

    def certain(self, actions: np.ndarray) -> np.ndarray:
        return self.around(actions, 0.0)

    def uniform(self, count: int) -> np.ndarray:
        return self.around(np.tile(self.centre, (count, 1)), _BLIND_SPREAD)

    def draw(self, behaviour: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, spread = behaviour[:, : self.size], behaviour[:, self.size :]
        return self.held(mean + spread * rng.standard_normal(mean.shape))

    def draw_one(self, behaviour: np.ndarray, rng: np.random.Generator) -> Any:
        return self.draw(behaviour[None], rng)[0]

    def alternatives(self, count: int, rng: np.random.Generator) -> np.ndarray:
        opposed = rng.uniform(-1, 1, (count, 3, self.size))
        return self.at(np.concatenate([opposed, -opposed], 1))

    def held(self, actions: np.ndarray) -> np.ndarray:
        """Clipped, and rounded to the space's type, so that a record holds exactly what was sent."""
        return self._cast(np.minimum(np.maximum(actions, self.low), self.high)).astype(float)

    def _cast(self, actions: np.ndarray) -> np.ndarray:
        dtype: Any = self.space.dtype
        return (actions if dtype.kind == "f" else actions.round()).astype(dtype)


def is_bounded(space: spaces.Box) -> bool:
    return bool((np.abs(np.r_[space.low.ravel(), space.high.ravel()]) < _WIDEST).all())
