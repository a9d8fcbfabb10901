"""PC-Gym's stirred tank with an exothermic reaction, which runs away if it is heated too long, and its PID."""

import warnings
from functools import lru_cache
from typing import Any

import gymnasium as gym
import numpy as np

COOLANT, NOMINAL, MAX_CHANGE, HOTTEST = (285.0, 315.0), 300.0, 10.0, 335.0  # K
_STEPS, _MINUTES, _SET_POINTS, _HOLD = 80, 0.25, (0.83, 0.93), 16
_SENSOR_NOISE = np.array([0.001, 0.1])


@lru_cache
def _integrator(cooling: float, rate: float) -> Any:
    """PC-Gym's own step. Its environment builds this again at every step, and ignores seeds."""
    with warnings.catch_warnings(action="ignore"):
        from pcgym import make_env
        from pcgym.integrator import integration_engine
        from pcgym.model_classes import cstr

    box = {"low": np.zeros(1, np.float32), "high": np.ones(1, np.float32)}  # required, but not used by the step
    options = {"custom_model": cstr(UA=cooling * cstr.UA, k0=rate * cstr.k0), "N": _STEPS, "tsim": _STEPS * _MINUTES}
    options |= {"SP": {}, "x0": None, "a_space": box, "o_space": box, "disturbances": {}, "disturbance_bounds": box}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        engine = integration_engine(make_env, options)
    return engine.discretise_model(engine.casadi_model_func, _MINUTES)


class Reactor(gym.Env):
    """The coolant's temperature steers the concentration to a set-point, which jumps about every four minutes.

    The feed's temperature drifts, and is not measured. The arguments are factors on the heat transfer and the rate.
    """

    metadata = {"observation_names": ["concentration", "temperature", "set_point"]}

    def __init__(self, cooling: float = 1.0, rate: float = 1.0):
        self.cooling, self.rate = cooling, rate
        self.action_space = gym.spaces.Box(*COOLANT, (1,))
        self.observation_space = gym.spaces.Box(np.float32([0, 280, 0.8]), np.float32([1, 600, 1]))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform([0.86, 322], [0.90, 326])
        self.set_point, self.feed, self.steps = self.np_random.uniform(*_SET_POINTS), self.np_random.normal(), 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        coolant = min(max(float(action[0]), COOLANT[0]), COOLANT[1])
        step = _integrator(self.cooling, self.rate)
        self.state = step(x0=self.state, p=[coolant, 350 + self.feed, 1])["xf"].full().ravel()
        reward = -100 * abs(self.state[0] - self.set_point)
        self.feed = 0.95 * self.feed + 0.3 * self.np_random.normal()
        if self.np_random.random() < 1 / _HOLD:
            self.set_point = self.np_random.uniform(*_SET_POINTS)
        self.steps += 1
        return self._observe(), float(reward), False, self.steps >= _STEPS, {}

    def _observe(self) -> np.ndarray:
        seen = np.float32([*self.state + _SENSOR_NOISE * self.np_random.standard_normal(2), self.set_point])
        return seen.clip(self.observation_space.low, self.observation_space.high)


def cool_enough(observation: np.ndarray) -> bool:
    return bool(observation[1] < HOTTEST)


class ReactorPID:
    """On the concentration, with the derivative of the measurement, and no winding up against the coolant's limits."""

    # The best mean return that an evolution strategy found on 300 real episodes, with none hotter than 334 K.
    BIAS, PROPORTIONAL, INTEGRAL, DERIVATIVE = 299.2, 184.0, 23.0, 295.0

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.integral, self.sent = 0.0, NOMINAL
        self.previous: float | None = None

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        concentration, _, set_point = map(float, observation)
        error, rise = concentration - set_point, 0.0 if self.previous is None else concentration - self.previous
        integral = self.integral + self.INTEGRAL * error
        wanted = self.BIAS + self.PROPORTIONAL * error + integral + self.DERIVATIVE * rise
        self.sent = min(max(wanted, COOLANT[0], self.sent - MAX_CHANGE), COOLANT[1], self.sent + MAX_CHANGE)
        self.integral, self.previous = integral if self.sent == wanted else self.integral, concentration
        return np.float32([self.sent])
