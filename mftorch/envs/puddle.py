"""The puddle worlds of Tirinzoni et al. (2018), and a variant with a drift."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from mftorch.data.arrays import beside, namespace
from mftorch.tasks.batch_env import BatchEnv, Outcome

# x, y and variance of each puddle
_COMMON = ((1, 10, 0.8), (1, 8, 0.8), (6, 6, 0.8), (6, 4, 0.8))
TARGET_PUDDLES = ((1, 4, 0.7), *_COMMON)
SOURCES: tuple[dict[str, Any], ...] = (
    {"puddles": _COMMON},
    {"puddles": ((2, 2, 0.8), (4, 6, 0.8), (1, 8, 0.8), (2, 4, 0.8), (8.5, 7, 0.8), (8.5, 5, 0.8))},
    {"puddles": ((8, 2, 0.7), *_COMMON), "goal": (7, 10)},
)
_MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])


class PuddleWorld(BatchEnv):
    """Walk from (0, 0) to the goal in a 10 by 10 square. Puddles cost reward and, if `slowing`, speed.

    With `free_goal`, a step from within the goal costs nothing, as in the authors' world. No episode takes one, but a
    source with another goal has samples there, and their ideal weights depend on it.
    """

    metadata = {"render_modes": [], "observation_names": ("x", "y")}
    horizon, takes_tensors = 50, True

    def __init__(
        self,
        puddles: Sequence[Sequence[float]] = TARGET_PUDDLES,
        goal: Sequence[float] = (5, 10),
        slowing: bool = True,
        drift: float = 0.0,
        free_goal: bool = False,
    ):
        self.puddles, self.goal = np.array(puddles, float).reshape(-1, 3), np.array(goal, float)
        self.slowing, self.drift, self.free_goal = slowing, drift, free_goal
        self.observation_space = spaces.Box(0, 10, (2,), np.float64)
        self.action_space = spaces.Discrete(len(_MOVES))

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.zeros((count, 2))

    def depth(self, states: np.ndarray) -> np.ndarray:
        """(N,) the sum of the puddles' Gaussian densities."""
        x, y, variance = beside(states, self.puddles.T[..., None])
        squared = (states[:, 0] - x) ** 2 + (states[:, 1] - y) ** 2
        return (namespace(states).exp(-squared / (2 * variance)) / (2 * np.pi * variance)).sum(0)

    def transition(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        depth = self.depth(states)
        length = 1 / (1 + 5 * depth[:, None]) if self.slowing else 1
        moved = (
            states
            + length * beside(states, _MOVES)[actions]
            + beside(states, (self.drift, 0))
            + rng.normal(0, 0.2, states.shape)
        )
        moved = moved.clip(0, 10)
        rewards = -1 - 100 * depth + self.free_goal * self._at_goal(states) + rng.normal(0, 0.1, len(states))
        return moved, rewards, self._at_goal(moved)

    def _at_goal(self, states: np.ndarray) -> np.ndarray:
        return namespace(states).hypot(*(states - beside(states, self.goal)).T) < 1.41
