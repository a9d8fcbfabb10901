"""The spare held-out plant with a dead time. Do not read on, or tune on it, while you work on the learners."""

from collections import deque
from functools import partial
from math import sqrt
from typing import Any

import gymnasium as gym
import numpy as np

from scripts.plants.cases import Case

_STEPS, _HOLD, _SET_POINTS, _EMPTIEST, _FULLEST = 100, 25, (1.2, 2.8), 0.5, 3.5
_MOST_FEED, _NOMINAL, _PERSISTENCE = 2.0, 1.0, 0.99


class Sump(gym.Env):
    """A feeder loads a belt that empties into a sump `dead_time` steps later. Its level in metres follows a set-point.

    The sump drains by gravity, and a side stream drifts, which is not measured.
    """

    metadata = {"observation_names": ["level", "set_point"]}

    def __init__(self, feeder: float = 1.0, area: float = 3.0, dead_time: int = 4):
        self.feeder, self.area, self.dead_time = feeder, area, dead_time
        self.action_space = gym.spaces.Box(0, _MOST_FEED, (1,))
        self.observation_space = gym.spaces.Box(-1, 10, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.belt, self.side = deque([_NOMINAL] * self.dead_time), self.np_random.normal(0, 0.025)
        self.level, self.steps = self.np_random.uniform(1.7, 2.3), 0
        self.set_point = self.np_random.uniform(*_SET_POINTS)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.belt.append(min(max(float(action[0]), 0.0), _MOST_FEED))
        self.level = max(self.filled(self.level, self.belt.popleft(), self.side), 0.0)
        reward = -abs(self.level - self.set_point)
        self.side = _PERSISTENCE * self.side + self.np_random.normal(0, 0.0025)
        if self.np_random.random() < 1 / _HOLD:
            self.set_point = self.np_random.uniform(*_SET_POINTS)
        self.steps += 1
        return self._observe(), reward, False, self.steps >= _STEPS, {}

    def filled(self, level: float, feed: float, side: float) -> float:
        return level + (self.feeder * feed + side - sqrt(max(level, 0.0) / 2)) / self.area

    def _observe(self) -> np.ndarray:
        return np.float32([self.level + self.np_random.normal(0, 0.002), self.set_point])


def _within_limits(observation: np.ndarray) -> bool:
    return bool(_EMPTIEST < observation[0] < _FULLEST)


class SumpPID:
    """With the derivative of the measurement, and no winding up against the feeder's limits."""

    # The best mean return that Nelder-Mead found on 200 real episodes, with none across a limit.
    GAINS = (0.998, 0.559, 0.0345, 1.0)

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.integral = 0.0
        self.previous: float | None = None

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        (level, set_point), (bias, proportional, rate, derivative) = observation.tolist(), self.GAINS
        error, fall = set_point - level, 0.0 if self.previous is None else self.previous - level
        wanted = bias + proportional * error + self.integral + rate * error + derivative * fall
        sent = min(max(wanted, 0.0), _MOST_FEED)
        self.integral, self.previous = self.integral + rate * error * (sent == wanted), level
        return np.float32([sent])


class Predictor:
    """Runs the true equations through the load on the belt, then reaches the set-point as soon as the feeder allows."""

    def __init__(self, plant: Any):
        self.plant = plant.unwrapped

    def reset(self) -> None:
        pass

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        plant = self.plant
        level, side = plant.level, plant.side
        for feed in (*plant.belt, 0.0):
            level, side = plant.filled(level, feed, side), _PERSISTENCE * side
        wanted = (plant.set_point - level) * plant.area / plant.feeder
        return np.float32([min(max(wanted, 0.0), _MOST_FEED)])


def case() -> Case:
    low = partial(Sump, feeder=0.85, area=3.8, dead_time=3)
    return Case(Sump, low, SumpPID, _within_limits, 7, np.float32([_NOMINAL]), reference=Predictor)
