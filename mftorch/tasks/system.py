"""An environment, driven in encoded states and action indices."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit

from mftorch.data.samples import Samples
from mftorch.data.transitions import LARGEST, numbers
from mftorch.errors import InputError, MftorchWarning
from mftorch.tasks.actions import ActionCodec
from mftorch.tasks.batch_env import as_batch
from mftorch.tasks.observations import ObservationCodec

EnvLike = str | gym.Env | Callable[[], gym.Env]
Policy = Callable[[np.ndarray], np.ndarray]  # (N, D) states to (N, A) probabilities
Result = tuple[np.ndarray, float, bool, bool]  # of a step: the next state, the reward, terminated and truncated

ENDLESS = 10_000  # an episode with no declared limit is cut after this many steps


class Step(NamedTuple):
    """One row of Samples."""

    state: np.ndarray
    action: int
    reward: float
    next_state: np.ndarray
    terminated: float
    last: bool
    behaviour: np.ndarray


def stacked(steps: list[Step]) -> Samples:
    """The steps as Samples. The final one ends its episode, even if that was interrupted."""
    samples = Samples(*(np.array(column) for column in zip(*steps, strict=True)))
    samples.last[-1] = True
    return samples


def make_env(env: EnvLike, role: str) -> gym.Env:
    """The environment itself, never a copy: copying resets some environments and is impossible for others."""
    if isinstance(env, str):
        try:
            return gym.make(env)
        except (gym.error.Error, ImportError) as error:
            raise InputError(f"Cannot make {role} '{env}': {error}") from None
    made = env() if callable(env) and not isinstance(env, gym.Env) else env
    if not isinstance(made, gym.Env):
        raise InputError(f"{role} must be a Gymnasium id, an environment or a factory, not {type(made).__name__}.")
    return made


def draw(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(N,) one action from each row of (N, A) probabilities."""
    cumulative = np.array(probabilities.T, float, order="C")
    for before, row in pairwise(cumulative):  # NumPy's own sums are slow along a short axis
        row += before
    return (cumulative <= rng.random(len(probabilities)) * cumulative[-1]).sum(0)


def draw_one(probabilities: np.ndarray, rng: np.random.Generator) -> int:
    """`draw` for one (A,) row, at a fifth of the cost."""
    cumulative = list(accumulate(probabilities.tolist()))
    return bisect_right(cumulative, rng.random() * cumulative[-1])


def _by_episode(parts: list[Samples], owners: list[np.ndarray]) -> Samples:
    """Steps that were taken side by side, one episode after another. `owners` numbers each row's episode."""
    owner = np.concatenate(owners)
    lengths = np.bincount(owner)
    ends, times = lengths.cumsum(), np.repeat(np.arange(len(owners)), [len(part) for part in owners])
    order, last = np.empty(len(owner), int), np.zeros(len(owner), bool)
    order[(ends - lengths)[owner] + times], last[ends - 1] = np.arange(len(owner)), True
    return replace(Samples.join(parts)[order], last=last)


def _only_number(value: Any) -> float:
    array = np.asarray(value, dtype=float)
    return array.item() if array.size == 1 else np.nan


class System:
    """`role` names the environment in messages."""

    def __init__(
        self, env: gym.Env, role: str, observations: ObservationCodec, actions: ActionCodec, horizon: int | None = None
    ):
        self.env, self.role, self.observations, self.actions = env, role, observations, actions
        self.batch = as_batch(env)
        limits = [horizon, self.batch.horizon if self.batch else None]
        while isinstance(env, gym.Wrapper):
            limits.append(env._max_episode_steps if isinstance(env, TimeLimit) else None)
            env = env.env
        self.horizon = min(filter(None, limits), default=None)

    def reset(self, rng: np.random.Generator) -> np.ndarray:
        observation, _ = self.env.reset(seed=int(rng.integers(2**31)))
        return self.state(observation, "its reset")

    def state(self, observation: Any, when: str) -> np.ndarray:
        try:
            return self.observations.encode_one(observation)
        except InputError as error:
            raise InputError(f"{self.role} returned an unusable observation at {when}. {error}") from None

    def step(self, action: int, when: str) -> Result:
        result = self.env.step(self.actions.decode(action))
        if len(result) != 5:
            raise InputError(f"{self.role} returned {len(result)} values from step; Gymnasium's interface has 5.")
        observation, reward, terminated, truncated, _ = result
        value = float(reward) if isinstance(reward, float | int) else _only_number(reward)
        if not abs(value) < LARGEST:
            raise InputError(f"{self.role} returned the reward {reward} at {when}; expected a finite number.")
        return self.state(observation, when), value, bool(terminated), bool(truncated)

    def episode(self, policy: Policy, rng: np.random.Generator, most: float = np.inf, done: int = 0) -> Iterator[Step]:
        """One episode of at most `most` steps, a step at a time. `done` steps came before it."""
        state = self.reset(rng)
        most = min(most, self.horizon or ENDLESS)
        for count in range(1, int(most) + 1):
            behaviour = policy(state[None])[0]
            action = draw_one(behaviour, rng)
            step = self.record(state, action, behaviour, self.step(action, f"step {done + count}"), count, most)
            yield step
            if step.last:
                return
            state = step.next_state

    def record(
        self, state: np.ndarray, action: int, behaviour: np.ndarray, result: Result, count: int, most: float
    ) -> Step:
        """Step number `count` of an episode that is cut after `most`."""
        next_state, reward, terminated, truncated = result
        ended = terminated or truncated
        if count == ENDLESS and self.horizon is None and not ended:
            message = f"{self.role} did not end an episode within {ENDLESS:,} steps, so it was cut. Set Task's horizon."
            warnings.warn(message, MftorchWarning, 3)
        return Step(state, action, reward, next_state, float(terminated), ended or count == most, behaviour)

    def episodes(self, policy: Policy, count: int, rng: np.random.Generator, test: bool = False) -> Samples:
        """`count` whole episodes, side by side where the environment can. `test` uses its scoring starts."""
        if self.batch is None:
            return stacked([step for _ in range(count) for step in self.episode(policy, rng)])
        states = (self.batch.test_starts if test else self.batch.starts)(count, rng)
        parts: list[Samples] = []
        owners, running = [], np.arange(count)
        while len(running) and len(parts) < (self.horizon or ENDLESS):
            part = self.step_batch(states, draw(policy(states), rng), rng)
            parts.append(part)
            owners.append(running)
            states = part.next_states
            if part.terminated.any():
                states, running = states[part.terminated == 0], running[part.terminated == 0]
        return _by_episode(parts, owners)

    def step_batch(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Samples:
        assert self.batch is not None
        next_states, rewards, terminated = self.batch.transition(states.copy(), self.actions.values[actions], rng)
        rewards = numbers(rewards, f"the rewards of {self.role}")
        return Samples.independent(
            states, actions, rewards, numbers(next_states, f"the states of {self.role}"), terminated
        )

    def close(self) -> None:
        self.env.close()
