"""A mass on a spring, shaken by noise, and its exact LQR. The state is measured exactly, so nothing does better."""

from typing import Any

import gymnasium as gym
import numpy as np
from scipy.linalg import expm, solve_discrete_are

_STEPS, _SECONDS, _MOST_FORCE, _FARTHEST = 60, 0.2, 5.0, 2.0
_STATE_COST, _FORCE_COST, _NOISE = np.diag([1.0, 0.1]), 0.2, np.array([0.02, 0.1])


class Spring(gym.Env):
    metadata = {"observation_names": ["position", "velocity"]}

    def __init__(self, mass: float = 1.0, stiffness: float = 1.0, damping: float = 0.2):
        held = expm(_SECONDS * np.array([[0, 1, 0], [-stiffness / mass, -damping / mass, 1 / mass], [0, 0, 0]]))
        self.free, self.forced = held[:2, :2], held[:2, 2:]
        self.action_space = gym.spaces.Box(-_MOST_FORCE, _MOST_FORCE, (1,))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.uniform(-1, 1, 2), 0
        return self.state.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        force = min(max(float(action[0]), -_MOST_FORCE), _MOST_FORCE)
        cost = self.state @ _STATE_COST @ self.state + _FORCE_COST * force**2
        self.state = self.free @ self.state + self.forced[:, 0] * force + _NOISE * self.np_random.standard_normal(2)
        self.steps += 1
        return self.state.astype(np.float32), -float(cost), False, self.steps >= _STEPS, {}


def near_enough(observation: np.ndarray) -> bool:
    return bool(abs(observation[0]) < _FARTHEST)


class LQR:
    """The stationary solution of the real spring's Riccati equation."""

    def __init__(self) -> None:
        free, forced = (spring := Spring()).free, spring.forced
        cost = solve_discrete_are(free, forced, _STATE_COST, _FORCE_COST)
        self.gain = forced.T @ cost @ free / (_FORCE_COST + forced.T @ cost @ forced)

    def reset(self) -> None:
        pass

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        return (-self.gain @ observation).clip(-_MOST_FORCE, _MOST_FORCE).astype(np.float32)
