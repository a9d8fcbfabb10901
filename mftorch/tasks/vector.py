"""A Gymnasium vector environment as a simulator."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from mftorch.tasks.masks import KEY


class FirstCopy(gym.Env):
    """The first of a vector environment's copies, for the few episodes that are played one at a time.

    The solver steps all of them, through `vector`.
    """

    def __init__(self, vector: VectorEnv):
        self.vector, self.metadata = vector, vector.metadata
        self.observation_space, self.action_space = vector.single_observation_space, vector.single_action_space
        self.mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.resets_at_once = self.mode is AutoresetMode.SAME_STEP
        self.resets_singly = isinstance(vector.unwrapped, SyncVectorEnv | AsyncVectorEnv)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        observations, info = self.vector.reset(seed=seed, options=options)
        return self.each(observations)[0], self.infos(info)[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        (_, *first), *_ = self.step_all(np.array([action] * self.vector.num_envs))
        return tuple(first)

    def step_all(self, actions: np.ndarray) -> list[tuple[Any, ...]]:
        """For each copy, what it shows now, and then the five results of its step."""
        observations, rewards, terminated, truncated, info = self.vector.step(actions)
        shown, ended = self.each(observations), terminated | truncated
        reached = [info["final_obs"][n] if ended[n] and "final_obs" in info else one for n, one in enumerate(shown)]
        if self.mode is AutoresetMode.DISABLED and ended.any():
            self.vector.reset(options={"reset_mask": ended})
        return list(zip(shown, reached, rewards.tolist(), terminated, truncated, self.infos(info), strict=True))

    def each(self, observations: Any) -> list[Any]:
        return list(iterate(self.vector.observation_space, observations))

    def infos(self, info: dict[str, Any]) -> list[dict[str, Any]]:
        given = info.get(f"_{KEY}", [KEY in info] * self.vector.num_envs)
        return [{KEY: info[KEY][number]} if present else {} for number, present in enumerate(given)]

    def close(self) -> None:
        self.vector.close()
