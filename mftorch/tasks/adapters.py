"""Setting the state of Gymnasium's own environments, which ignore that option of a reset."""

from collections.abc import Callable
from math import atan2
from typing import Any

import gymnasium as gym
import numpy as np

from mftorch.tasks.batch_env import beneath_plain_wrappers

type Setter = Callable[[Any, Any], None]

_SPEED_LIMIT = 10  # some of the MuJoCo tasks clip the speeds that they show
_CLIPPING = {"HopperEnv": slice(-6, None), "Walker2dEnv": slice(-9, None), "InvertedDoublePendulumEnv": slice(5, 8)}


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


def _joints(hidden: int) -> Setter:
    """For an observation that begins with the positions and the speeds. It may leave out the first `hidden`
    positions, which say where on the floor the body is."""

    def setter(env: Any, observation: Any) -> None:
        skipped = hidden * getattr(env, "_exclude_current_positions_from_observation", False)
        joints = np.concatenate([np.zeros(skipped), observation])
        env.set_state(joints[: env.model.nq], joints[env.model.nq : env.model.nq + env.model.nv])

    return setter


def _double_pendulum(env: Any, observation: Any) -> None:
    env.set_state(np.r_[observation[0], np.arctan2(observation[1:3], observation[3:5])], observation[5:8])


def _reacher(env: Any, observation: Any) -> None:
    env.set_state(np.r_[np.arctan2(observation[2:4], observation[:2]), observation[4:6]], np.r_[observation[6:8], 0, 0])


# Matched by name, because importing these modules would load their rendering code. Pusher hides its object's speed.
_SETTERS: dict[str, Setter] = {
    "CartPoleEnv": _cartpole,
    "MountainCarEnv": _plain,
    "Continuous_MountainCarEnv": _plain,
    "PendulumEnv": _pendulum,
    "AcrobotEnv": _acrobot,
    "FrozenLakeEnv": _cell,
    "CliffWalkingEnv": _cell,
    "TaxiEnv": _cell,
    "InvertedPendulumEnv": _joints(0),
    "InvertedDoublePendulumEnv": _double_pendulum,
    "ReacherEnv": _reacher,
    **dict.fromkeys(("HopperEnv", "Walker2dEnv", "HalfCheetahEnv"), _joints(1)),
    **dict.fromkeys(("SwimmerEnv", "AntEnv", "HumanoidEnv", "HumanoidStandupEnv"), _joints(2)),
}


def _kind(env: gym.Env) -> str | None:
    known = (kind.__name__ for kind in type(env.unwrapped).__mro__ if kind.__module__.startswith("gymnasium.envs."))
    return next((name for name in known if name in _SETTERS), None)


def state_setter(env: gym.Env) -> Setter | None:
    """A function of the unwrapped environment and an observation, to call after a reset.

    It is only a candidate: a wrapper or a subclass may show other units, so the simulator's check has to prove it.
    """
    kind, inner = _kind(env), env.unwrapped
    if kind is None or env.observation_space != inner.observation_space or getattr(inner, "fickle_passenger", False):
        return None
    return _SETTERS[kind]


def setter_suffices(env: gym.Env) -> bool:
    """Whether setting the state leaves nothing for a reset to do, because there is no code of the user's."""
    inner = beneath_plain_wrappers(env)
    own = type(inner).__module__.startswith("gymnasium.envs.") and type(inner).__name__ in _SETTERS
    return own and not vars(inner).keys() & {"reset", "step"}


def clipped_speeds(env: gym.Env) -> slice | None:
    """The columns of the observation that show the speeds, if it clips them."""
    return _CLIPPING.get(_kind(env) or "") if state_setter(env) else None


def clips(env: gym.Env) -> bool:
    return clipped_speeds(env) is not None


def as_shown(states: np.ndarray, speeds: slice | None) -> np.ndarray:
    if speeds is not None:
        states = states.copy()
        states[:, speeds] = states[:, speeds].clip(-_SPEED_LIMIT, _SPEED_LIMIT)
    return states


def shown_in_full(env: gym.Env, states: np.ndarray) -> np.ndarray:
    """(N,) false where the observation has clipped a speed, so that the state cannot be told from it."""
    return (np.abs(states) != _SPEED_LIMIT).all(1) | (not clips(env))
