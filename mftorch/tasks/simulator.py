"""A cheap environment. It needs only reset and step, and may also be able to start from a chosen state."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.tasks.adapters import Setter, as_shown, clipped_speeds, setter_suffices, state_setter
from mftorch.tasks.batch_env import as_batch
from mftorch.tasks.parameters import Parameters
from mftorch.tasks.system import Result, System, make_env, reset_seed


class Simulator(System):
    """`factory` makes further copies of the environment, where it was not given as a finished one."""

    real = False

    def __init__(
        self,
        env: gym.Env,
        *shared: Any,
        factory: Callable[[], gym.Env] | None = None,
        parameters: Parameters | None = None,
    ):
        super().__init__(env, *shared)
        self.factory, self.parameters = factory, parameters
        self.draws: np.ndarray | None = None  # (K, P) values of the parameters, which the copies have in turn
        self.copies = [self]
        self._variants: list[Simulator] = []

    def variant(self, draws: np.ndarray) -> Self:
        """The simulator with other values of its parameters. It is closed with this one, if not before."""
        other = copy(self)
        other.copies, other._variants = [], []
        other.retune(draws)
        self._variants = [*(variant for variant in self._variants if variant.copies), other]
        return other

    def retune(self, draws: ArrayLike) -> None:
        self._close_copies()
        self.draws = np.asarray(draws)
        self.env = self._made(0)
        self.batch, self.copies = as_batch(self.env), [self]

    def _made(self, number: int) -> gym.Env:
        """The environment of the numbered copy."""
        if self.parameters is None or self.draws is None:
            assert self.factory is not None
            return self.factory()
        return make_env(self.parameters.maker(self.draws[number % len(self.draws)]), self.role)

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.batch.starts(count, rng) if self.batch else np.array([self.reset(rng) for _ in range(count)])

    def sample(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator, exact: bool = True) -> Samples:
        """One step from each state.

        Unless `exact`, the steps carry episodes on. The simulator may then start from the nearest state that it has,
        and gives the next states in full, where its observations would have been clipped as `shown` clips them.
        """
        if self.batch:
            return self.step_batch(states, actions, rng)
        results = self.steps_from(states, actions, reset_seed(rng), exact)
        next_states, rewards, terminated, _ = map(np.array, zip(*results, strict=True))
        return Samples.independent(states, actions, rewards, next_states, terminated)

    def steps_from(self, states: np.ndarray, actions: np.ndarray, seed: int, exact: bool = True) -> list[Result]:
        """`sample`, one step after another, with the environment seeded once."""
        shortcut, inner = self.setter if self._setter_suffices else None, self.env.unwrapped
        results: list[Result] = []
        for state, wanted, action in zip(states, self.observations.decode_all(states), actions, strict=True):
            if results and shortcut:
                shortcut(inner, wanted)
            else:
                self.restart_from(state, None if results else seed, exact, wanted)
            results.append(self.step(action, "a step from a chosen state"))
            if not exact and self._speeds:
                results[-1][0][self._speeds] = inner.data.qvel  # type: ignore[attr-defined]
        return results

    def shown(self, states: np.ndarray) -> np.ndarray:
        return as_shown(states, self._speeds)

    def clipped(self, states: np.ndarray) -> np.ndarray:
        """(N, D) the entries of observations that lie at such a limit, and so do not tell how far the state went."""
        return (self.shown(2 * states) == states) & (states != 0)

    def restart_from(self, state: np.ndarray, seed: int | None, exact: bool = True, wanted: Any = None) -> np.ndarray:
        """`wanted` is the observation of `state`. A reset that obeys that option prevails, and an adapter only steps in
        for one that does not."""
        wanted = self.observations.decode(state) if wanted is None else wanted
        reached = self.restart(seed, options={"state": wanted})
        if reached.tobytes() == state.tobytes() or self.same(reached, state):
            return reached
        if self.setter:
            self.setter(self.env.unwrapped, wanted)
            return state
        if exact:
            raise InputError(
                f"{self.role} ignores the requested state: reset(options={{'state': {wanted}}}) "
                f"returned {self.observations.decode(reached)}."
            )
        return reached

    def same(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Whether states differ by no more than single precision explains."""
        return bool((np.abs(self.observations.layout.difference(first, second)) <= 1e-4 + 1e-6 * np.abs(second)).all())

    def make_copies(self, count: int) -> int:
        """Try to hold `count` environments, and return how many there are. A factory may allow fewer."""
        while self.factory is not None and len(self.copies) < count:
            try:
                env = self._made(len(self.copies))
            except Exception:
                env = self.env
            if any(env.unwrapped is other.env.unwrapped for other in self.copies):
                self.factory = None
            else:
                self.copies.append(twin := copy(self))
                twin.env, twin.batch = env, as_batch(env)
        return min(count, len(self.copies))

    def on_copies(self, method: str, jobs: Sequence[tuple[int, tuple[Any, ...]]]) -> list[Any]:
        """Call `method` of each numbered copy with its arguments."""
        return [getattr(self.copies[number], method)(*arguments) for number, arguments in jobs]

    def reported_masks(self) -> dict[bytes, np.ndarray]:
        """Hand over the masks noted since the last call, as a worker process must."""
        assert self.masks is not None
        noted, self.masks.simulated = self.masks.simulated, {}
        return noted

    def close(self) -> None:
        for variant in self._variants:
            variant.close()
        self._close_copies()
        self.copies = [self] * (self.draws is None)  # the task's own may be used again

    def _close_copies(self) -> None:
        while self.copies:
            self.copies.pop().env.close()

    @cached_property
    def setter(self) -> Setter | None:
        return state_setter(self.env)

    @cached_property
    def _speeds(self) -> slice | None:
        return clipped_speeds(self.env)

    @cached_property
    def _setter_suffices(self) -> bool:
        return setter_suffices(self.env)
