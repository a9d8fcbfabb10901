"""An environment, driven in encoded states and actions."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from mftorch.data.samples import Samples
from mftorch.data.transitions import LARGEST, numbers
from mftorch.errors import InputError, MftorchWarning
from mftorch.tasks.actions import ActionCodec
from mftorch.tasks.batch_env import as_batch
from mftorch.tasks.masks import KEY, ReportedMasks
from mftorch.tasks.observations import ObservationCodec
from mftorch.tasks.vector import FirstCopy
from mftorch.tasks.wrappers import refuse_running_statistics, time_limit

type EnvLike = str | gym.Env | VectorEnv | Callable[[], gym.Env | VectorEnv]
type Policy = Callable[[np.ndarray], np.ndarray]  # (N, D) states to N behaviours, which the actions' codec draws from
type Result = tuple[np.ndarray, float, bool, bool]  # of a step: the next state, the reward, terminated and truncated

ENDLESS = 10_000  # an episode with no declared limit is cut after this many steps
LONGEST = 120_000  # or after this many while it is scored; a year of five-minute steps fits


class Stateful(ABC):
    """A policy that remembers its episodes. Its behaviours are certain, so it knows which actions were taken."""

    @abstractmethod
    def begin(self, count: int, rng: np.random.Generator) -> None:
        """`count` new episodes start side by side."""

    @abstractmethod
    def __call__(self, states: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def keep(self, going: np.ndarray) -> None:
        """Only these of the episodes under way go on."""


class Step(NamedTuple):
    """One row of Samples."""

    state: np.ndarray
    action: Any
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
            extra = next((name for name in ("mujoco", "box2d") if name in str(error).lower()), None)
            advice = f" In mftorch's folder, pip install '.[{extra}]' installs it." if extra else ""
            raise InputError(f"Cannot make {role} '{env}': {error}{advice}") from None
    made = env() if callable(env) and not isinstance(env, gym.Env) else env
    if isinstance(made, VectorEnv):
        if role == "high":
            raise InputError("high is a vector environment, whose steps could not be counted. Give a single one.")
        return FirstCopy(made)
    if not isinstance(made, gym.Env):
        raise InputError(f"{role} must be a Gymnasium id, an environment or a factory, not {type(made).__name__}.")
    return made


def reset_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


def by_episode(parts: list[Samples], owners: list[np.ndarray]) -> Samples:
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
    """`role` names the environment in messages. `masks` takes the action masks that it reports."""

    real = True

    def __init__(
        self,
        env: gym.Env,
        role: str,
        observations: ObservationCodec,
        actions: ActionCodec,
        horizon: int | None = None,
        masks: ReportedMasks | None = None,
    ):
        self.env, self.role, self.observations, self.actions, self.masks = env, role, observations, actions, masks
        self.batch = as_batch(env)
        self.horizon = min(
            filter(None, [horizon, self.batch.horizon if self.batch else None, time_limit(env)]), default=None
        )
        self.endless = False  # an episode has outlasted even the patience of scoring
        self.attempts = 0  # calls of `step`, those that failed included
        refuse_running_statistics(env, role)

    def reset(self, rng: np.random.Generator) -> np.ndarray:
        return self.restart(reset_seed(rng))

    def restart(self, seed: int | None, **options: Any) -> np.ndarray:
        try:
            result = self.env.reset(seed=seed, **options)
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            raise InputError(
                f"{self.role} needs Gymnasium's reset(self, *, seed=None, options=None): {error}"
            ) from None
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)):
            raise InputError(f"{self.role} must return (observation, info) from reset, as Gymnasium's interface does.")
        return self.state(result[0], "its reset", result[1])

    def state(self, observation: Any, when: str, info: Any = None) -> np.ndarray:
        try:
            state = self.observations.encode_one(observation)
        except InputError as error:
            raise InputError(f"{self.role} returned an unusable observation at {when}. {error}") from None
        if info and self.masks is not None and KEY in info:
            self.masks.note(state, info[KEY], self.real)
        return state

    def step(self, action: Any, when: str) -> Result:
        return self.send(self.actions.decode(action), when)

    def send(self, action: Any, when: str) -> Result:
        """`step`, for an action as the environment takes it."""
        self.attempts += 1
        return self.result(self.env.step(action), when)

    def result(self, returned: Sequence[Any], when: str) -> Result:
        if len(returned) != 5:
            raise InputError(f"{self.role} returned {len(returned)} values from step; Gymnasium's interface has 5.")
        observation, reward, terminated, truncated, info = returned
        value = float(reward) if isinstance(reward, float | int) else _only_number(reward)
        if not abs(value) < LARGEST:
            raise InputError(f"{self.role} returned the reward {reward} at {when}; expected a finite number.")
        return self.state(observation, when, info), value, bool(terminated), bool(truncated)

    def episode(
        self, policy: Policy, rng: np.random.Generator, most: float = np.inf, done: int = 0, test: bool = False
    ) -> Iterator[Step]:
        """One episode of at most `most` steps, a step at a time. `done` steps came before it.

        A score must be that of the whole episode, so a `test` waits far longer for an end that was not declared.
        """
        state = self.reset(rng)
        if isinstance(policy, Stateful):
            policy.begin(1, rng)
        most = min(most, self.horizon or (LONGEST if test and not self.endless else ENDLESS))
        for count in range(1, int(most) + 1):
            behaviour = policy(state[None])[0]
            action = self.actions.draw_one(behaviour, rng)
            step = self.record(state, action, behaviour, self.step(action, f"step {done + count}"), count, most)
            yield step
            if step.last:
                return
            state = step.next_state

    def record(
        self, state: np.ndarray, action: Any, behaviour: np.ndarray, result: Result, count: int, most: float
    ) -> Step:
        """Step number `count` of an episode that is cut after `most`."""
        next_state, reward, terminated, truncated = result
        ended = terminated or truncated
        if count == most >= ENDLESS and self.horizon is None and not ended:
            self.endless |= count >= LONGEST
            message = f"{self.role} did not end an episode within {count:,} steps, so it was cut. Set Task's horizon."
            warnings.warn(message, MftorchWarning, 3)
        return Step(state, action, reward, next_state, float(terminated), ended or count == most, behaviour)

    def episodes(
        self, policy: Policy, count: int, rng: np.random.Generator, test: bool = False, most: float = np.inf
    ) -> Samples:
        """`count` whole episodes, side by side where the environment can. `test` uses its scoring starts."""
        if self.batch is None:
            return stacked([step for _ in range(count) for step in self.episode(policy, rng, most, test=test)])
        states = (self.batch.test_starts if test else self.batch.starts)(count, rng)
        parts: list[Samples] = []
        owners, running = [], np.arange(count)
        if isinstance(policy, Stateful):
            policy.begin(count, rng)
        while len(running) and len(parts) < min(most, self.horizon or ENDLESS):
            part = self.step_batch(states, self.actions.draw(policy(states), rng), rng)
            parts.append(part)
            owners.append(running)
            states = part.next_states
            if part.terminated.any():
                states, running = states[part.terminated == 0], running[part.terminated == 0]
                if isinstance(policy, Stateful):
                    policy.keep(part.terminated == 0)
        return by_episode(parts, owners)

    def step_batch(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Samples:
        assert self.batch is not None
        next_states, rewards, terminated = self.batch.transition(states.copy(), self.actions.decode_all(actions), rng)
        rewards = numbers(rewards, f"the rewards of {self.role}")
        return Samples.independent(
            states, actions, rewards, numbers(next_states, f"the states of {self.role}"), terminated
        )

    def close(self) -> None:
        self.env.close()
