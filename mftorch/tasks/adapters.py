"""Setting the state of Gymnasium's classic-control and toy-text environments, which ignore that option."""

from collections.abc import Callable
from math import atan2
from typing import Any

import gymnasium as gym
import numpy as np

from mftorch.tasks.batch_env import beneath_plain_wrappers

Setter = Callable[[Any, Any], None]


def _plain(env: Any, observation: Any) -> None:
    env.state = np.array(observation, dtype=float)


def _cartpole(env: Any, observation: Any) -> None:
    # Once it has counted a fall, it pays nothing for the next.
    env.state, env.steps_beyond_terminated = np.array(observation, dtype=float), None


def _pendulum(env: Any, observation: Any) -> None:
    cosine, sine, speed = observation.tolist()
    env.state = np.array([atan2(sine, cosine), speed])


def _acrobot(env: Any, observation: Any) -> None:
    cosine1, sine1, cosine2, sine2, *speeds = observation.tolist()
    env.state = np.array([atan2(sine1, cosine1), atan2(sine2, cosine2), *speeds])


def _cell(env: Any, observation: Any) -> None:
    env.s = int(observation)


# Matched by name, because importing these modules would load their rendering code.
_SETTERS: dict[str, Setter] = {
    "CartPoleEnv": _cartpole,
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


def setter_suffices(env: gym.Env) -> bool:
    """Whether setting the state leaves nothing for a reset to do: no code of the user's, and no hidden state."""
    inner = beneath_plain_wrappers(env)
    return (
        type(inner).__module__.startswith("gymnasium.envs.")
        and type(inner).__name__ in _SETTERS
        and not vars(inner).keys() & {"reset", "step"}
        and not getattr(inner, "fickle_passenger", False)
    )
