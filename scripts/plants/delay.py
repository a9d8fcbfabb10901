"""A paper dryer with a dead time, its PID, and a predictor that knows its equations and its whole state."""

from collections import deque
from functools import partial
from math import exp, log
from typing import Any

import gymnasium as gym
import numpy as np

from scripts.plants.cases import Case

_STEPS, _HOLD, _SET_POINTS, _DRIEST, _WETTEST = 100, 25, (5.0, 9.0), 4.0, 11.5
_UNDRIED, _NOMINAL, _PERSISTENCE = 14.0, 0.5, 0.99


class Dryer(gym.Env):
    """A steam valve heats the drums that dry a sheet of paper, whose moisture in percent follows a set-point.

    The steam arrives `dead_time` steps late, and the drums lag behind it. The load drifts, and is not measured.
    """

    metadata = {"observation_names": ["moisture", "set_point"]}

    def __init__(self, gain: float = 1.5, lag: float = 4.0, dead_time: int = 5):
        self.gain, self.kept, self.dead_time = gain, exp(-1 / lag), dead_time
        self.action_space = gym.spaces.Box(0, 1, (1,))
        self.observation_space = gym.spaces.Box(0, 20, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.line, self.load = deque([_NOMINAL] * self.dead_time), self.np_random.normal(0, 0.03)
        self.heat, self.steps = self.gain * _NOMINAL - self.load, 0
        self.set_point = self.np_random.uniform(*_SET_POINTS)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.line.append(min(max(float(action[0]), 0.0), 1.0))
        self.heat = self.heated(self.heat, self.line.popleft(), self.load)
        reward = -abs(_UNDRIED * exp(-self.heat) - self.set_point)
        self.load = _PERSISTENCE * self.load + self.np_random.normal(0, 0.003)
        if self.np_random.random() < 1 / _HOLD:
            self.set_point = self.np_random.uniform(*_SET_POINTS)
        self.steps += 1
        return self._observe(), reward, False, self.steps >= _STEPS, {}

    def heated(self, heat: float, valve: float, load: float) -> float:
        return self.kept * heat + (1 - self.kept) * (self.gain * valve - load)

    def _observe(self) -> np.ndarray:
        return np.float32([_UNDRIED * exp(-self.heat) + self.np_random.normal(0, 0.005), self.set_point])


def _within_limits(observation: np.ndarray) -> bool:
    return bool(_DRIEST < observation[0] < _WETTEST)


class DryerPID:
    """With the derivative of the measurement, and no winding up against the valve's ends."""

    # The best mean return that Nelder-Mead found on 200 real episodes, with none across a limit.
    GAINS = (0.504, 0.073, 0.0116, 0.147)

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.integral = 0.0
        self.previous: float | None = None

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        (moisture, set_point), (bias, proportional, rate, derivative) = observation.tolist(), self.GAINS
        error, rise = moisture - set_point, 0.0 if self.previous is None else moisture - self.previous
        wanted = bias + proportional * error + self.integral + rate * error + derivative * rise
        sent = min(max(wanted, 0.0), 1.0)
        self.integral, self.previous = self.integral + rate * error * (sent == wanted), moisture
        return np.float32([sent])


class Predictor:
    """Runs the true equations through the steam on its way, then reaches the set-point as soon as the valve allows."""

    def __init__(self, plant: Any):
        self.plant = plant.unwrapped

    def reset(self) -> None:
        pass

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        plant = self.plant
        heat, load = plant.heat, plant.load
        for valve in (*plant.line, 0.0):
            heat, load = plant.heated(heat, valve, load), _PERSISTENCE * load
        wanted = (log(_UNDRIED / plant.set_point) - heat) / ((1 - plant.kept) * plant.gain)
        return np.float32([min(max(wanted, 0.0), 1.0)])


def case() -> Case:
    low = partial(Dryer, gain=1.2, lag=5.0, dead_time=4)
    return Case(Dryer, low, DryerPID, _within_limits, 8, np.float32([_NOMINAL]), reference=Predictor)
