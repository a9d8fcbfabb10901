"""A cheap environment that can start from any state."""

from functools import cached_property
from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.tasks.adapters import Setter, setter_suffices, state_setter
from mftorch.tasks.system import Policy, Result, System

_CHECK_EPISODES, _CHECK_STEPS = 3, 4


class Simulator(System):
    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.batch.starts(count, rng) if self.batch else np.array([self.reset(rng) for _ in range(count)])

    def check(self, policy: Policy) -> int:
        """Prove that a requested state is really set, and return the steps that this took."""
        if self.batch:
            return 0
        rng = np.random.default_rng(0)
        steps = [step for _ in range(_CHECK_EPISODES) for step in self.episode(policy, rng, _CHECK_STEPS)]
        for step in steps:
            self._reset_to(step.state, self.observations.decode(step.state), int(rng.integers(2**31)))
        return len(steps)

    def sample(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Samples:
        """One step from each state."""
        if self.batch:
            return self.step_batch(states, actions, rng)
        results = self.steps_from(states, actions, int(rng.integers(2**31)))
        next_states, rewards, terminated, _ = map(np.array, zip(*results, strict=True))
        return Samples.independent(states, actions, rewards, next_states, terminated)

    def steps_from(self, states: np.ndarray, actions: np.ndarray, seed: int) -> list[Result]:
        """`sample`, one step after another, with the environment seeded once."""
        shortcut, inner = self._setter if setter_suffices(self.env) else None, self.env.unwrapped
        results: list[Result] = []
        for state, wanted, action in zip(states, self.observations.decode_all(states), actions.tolist(), strict=True):
            if results and shortcut:
                shortcut(inner, wanted)
            else:
                self._reset_to(state, wanted, None if results else seed)
            results.append(self.step(action, "a step from a chosen state"))
        return results

    @cached_property
    def _setter(self) -> Setter | None:
        return state_setter(self.env)

    def _reset_to(self, state: np.ndarray, wanted: Any, seed: int | None) -> None:
        """`wanted` is the observation of `state`."""
        observation, _ = self.env.reset(seed=seed, options={"state": wanted})
        if self._setter:
            return self._setter(self.env.unwrapped, wanted)
        reached = self.state(observation, "its reset")
        if reached.tobytes() == state.tobytes():
            return
        if (np.abs(self.observations.layout.difference(reached, state)) > 1e-4 + 1e-6 * np.abs(state)).any():
            raise InputError(
                f"{self.role} ignores the requested state: reset(options={{'state': {wanted}}}) "
                f"returned {observation}. Its reset must start from options['state'] and return that observation."
            )
