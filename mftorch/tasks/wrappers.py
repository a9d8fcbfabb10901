"""What an environment's wrappers mean for learning."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit

from mftorch.errors import InputError
from mftorch.tasks.continuous import is_bounded
from mftorch.tasks.vector import FirstCopy


def layers(env: Any) -> Iterator[Any]:
    """The environment, then each that it wraps."""
    while env is not None:
        yield env
        if isinstance(env, FirstCopy):
            env = env.vector
        elif isinstance(env, SyncVectorEnv):
            env = env.envs[0]
        else:
            env = env.env if isinstance(env, gym.Wrapper | VectorWrapper) else None


def time_limit(env: gym.Env) -> int | None:
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)]
    if isinstance(env, FirstCopy) and env.vector.spec is not None:
        limits.append(env.vector.spec.max_episode_steps or 0)
    return min(filter(None, limits), default=None)


def action_space(env: gym.Env) -> gym.Space:
    """ClipAction shows actions without bounds. The bounds to which it clips them are the ones to learn within."""
    return next((layer.env.action_space for layer in layers(env) if _hides_bounds(layer)), env.action_space)


def _hides_bounds(layer: Any) -> bool:
    return isinstance(layer, gym.wrappers.ClipAction) and is_bounded(layer.env.action_space)  # type: ignore[arg-type]


def refuse_running_statistics(env: gym.Env, role: str) -> None:
    """They change what a state or a reward means while it is being learned, and are lost when a policy is loaded."""
    for layer in layers(env):
        if getattr(layer, "update_running_mean", False) is True:
            raise InputError(
                f"{role} is wrapped in {type(layer).__name__}, whose statistics drift during learning and are not "
                "saved with the policy. Remove the wrapper: mftorch standardises observations and rewards itself."
            )
