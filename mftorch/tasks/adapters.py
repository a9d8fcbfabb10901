"""Setting the state of Gymnasium's classic-control and toy-text environments, which ignore that option."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

Setter = Callable[[Any, Any], None]


def _plain(env: Any, observation: Any) -> None:
    env.state = np.array(observation, dtype=float)


def _pendulum(env: Any, observation: Any) -> None:
    cosine, sine, speed = observation
    env.state = np.array([np.arctan2(sine, cosine), speed], dtype=float)


def _acrobot(env: Any, observation: Any) -> None:
    env.state = np.r_[np.arctan2(observation[[1, 3]], observation[[0, 2]]), observation[4:]].astype(float)


def _cell(env: Any, observation: Any) -> None:
    env.s = int(observation)


# Matched by name, because importing these modules would load their rendering code.
_SETTERS: dict[str, Setter] = {
    "CartPoleEnv": _plain,
    "MountainCarEnv": _plain,
    "Continuous_MountainCarEnv": _plain,
    "PendulumEnv": _pendulum,
    "AcrobotEnv": _acrobot,
    "FrozenLakeEnv": _cell,
    "CliffWalkingEnv": _cell,
    "TaxiEnv": _cell,
}


def state_setter(env: gym.Env) -> Setter | None:
    """A function of the unwrapped environment and an observation, to call after a reset."""
    space = env.observation_space
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.ObservationWrapper):
            return None
        env = env.env
    known = (kind.__name__ for kind in type(env).__mro__ if kind.__module__.startswith("gymnasium.envs."))
    setter = next((_SETTERS[name] for name in known if name in _SETTERS), None)
    return setter if space == env.observation_space else None
