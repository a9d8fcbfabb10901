"""A heated tube, as an advection-diffusion equation on a grid of any size. A coarse grid smears and delays the heat."""

from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.linalg import expm

FINE, COARSE = 40, 5
_STEPS, _SECONDS, _DIFFUSION, _TRANSFER, _WANTED = 100, 0.1, 0.002, 3.0, 1.0
_HEATERS = (0.0, 0.4), (0.4, 0.8)  # along a tube of length 1, through which the fluid moves at speed 1
_PERSISTENCE, _GUSTS = 0.95, 0.05


@cache
def _step(cells: int) -> np.ndarray:
    """Takes the cells' temperatures, the inlet's and the heaters' to the cells' next ones, by upwind differences."""
    places, spread = (np.arange(cells) + 0.5) / cells, _DIFFUSION * cells**2
    heated = _TRANSFER * np.stack([(start < places) & (places < end) for start, end in _HEATERS], 1)
    flow = (cells + spread) * np.eye(cells, k=-1) + spread * np.eye(cells, k=1)
    given = np.c_[cells * np.eye(cells, 1), heated]
    rates = np.c_[flow - np.diag(flow.sum(1) + given.sum(1)), given]
    return expm(_SECONDS * np.r_[rates, np.zeros((given.shape[1], rates.shape[1]))])[:cells]


class Tube(gym.Env):
    """Two jackets heat a fluid, whose last fifth should be at 1. The observation is each cell's temperature, and then
    the inlet's, which drifts."""

    def __init__(self, cells: int = FINE):
        self.cells = cells
        self.action_space = gym.spaces.Box(0, 1.5, (len(_HEATERS),), np.float64)
        self.observation_space = gym.spaces.Box(-2, 3, (cells + 1,), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, self.steps = np.full(self.cells + 1, self.np_random.uniform(-0.3, 0.3)), 0
        if options and "state" in options:
            self.state = np.array(options["state"], float)
        return self.state, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        inlet = np.clip(_PERSISTENCE * self.state[-1] + _GUSTS * self.np_random.normal(), -1, 1)
        self.state, self.steps = np.append(_step(self.cells) @ np.append(self.state, action), inlet), self.steps + 1
        reward = -abs(self.state[-1 - self.cells // COARSE : -1].mean() - _WANTED)
        return self.state, float(reward), False, self.steps >= _STEPS, {}


def coarsened(observation: np.ndarray) -> np.ndarray:
    return np.append(observation[:-1].reshape(COARSE, -1).mean(1), observation[-1])
