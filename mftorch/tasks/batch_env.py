"""Environments that step many states at once."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

type Outcome = tuple[np.ndarray, np.ndarray, np.ndarray]


class BatchEnv(gym.Env):
    """A Gymnasium environment whose equations are written once, for N states.

    Subclasses give `starts` and `transition`; `reset` and `step` are those two with N = 1.
    A class whose `transition` also works on tensors sets `takes_tensors`, and is then scored on the GPU.
    """

    horizon: int
    takes_tensors = False
    _state: np.ndarray
    _steps: int

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, D) initial states."""
        raise NotImplementedError

    def transition(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        """Next states (N, D), rewards (N,) and terminated flags (N,), for the environment's own actions."""
        raise NotImplementedError

    def test_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, D) the states from which a policy is scored."""
        return self.starts(count, rng)

    def observation(self, state: np.ndarray) -> Any:
        """What the environment shows of one (D,) state. Override it where the space is not a flat Box."""
        return state.copy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        chosen = (options or {}).get("state")
        self._state = self.starts(1, self.np_random) if chosen is None else np.array(chosen, float).reshape(1, -1)
        self._steps = 0
        return self.observation(self._state[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._state, rewards, terminated = self.transition(self._state, np.array([action]), self.np_random)
        self._steps += 1
        return self.observation(self._state[0]), float(rewards[0]), bool(terminated[0]), self._steps >= self.horizon, {}


def beneath_plain_wrappers(env: gym.Env) -> gym.Env:
    """`env` without the wrappers that leave states, actions and rewards as they are."""
    while isinstance(env, gym.Wrapper) and type(env) in (OrderEnforcing, PassiveEnvChecker, TimeLimit):
        env = env.env
    return env


def as_batch(env: gym.Env) -> BatchEnv | None:
    """The BatchEnv inside `env`, if stepping it directly skips none of the user's code."""
    inner = beneath_plain_wrappers(env)
    return inner if isinstance(inner, BatchEnv) and inherits(inner, BatchEnv, "step", "reset") else None


def inherits(instance: object, kind: type, *methods: str) -> bool:
    """Whether these methods are still those of `kind`: neither overridden nor replaced on the instance."""
    return all(getattr(getattr(instance, name), "__func__", None) is getattr(kind, name) for name in methods)
