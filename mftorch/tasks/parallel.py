"""A slow simulator, stepped by several worker processes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.tasks.parameters import Parameters
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.system import ENDLESS, EnvLike, Policy, Result, Step, make_env, stacked
from mftorch.tasks.workers import Job, Workers


@dataclass
class _Episode:
    start: np.random.Generator  # for its reset, in a worker
    choices: np.random.Generator  # for its actions, here
    state: Any = None
    steps: list[Step] = field(default_factory=list)


class ParallelSimulator(Simulator):
    """Each step from a chosen state and each episode has a seed of its own, so it does not matter which worker
    takes it, or how many there are. A lone step or episode is taken by `local`'s environment, in this process."""

    def __init__(self, local: Simulator, given: EnvLike, count: int):
        shared = (local.role, local.observations, local.actions, local.horizon, local.masks)
        super().__init__(local.env, *shared, factory=local.factory, parameters=local.parameters)
        self.workers = Workers(
            partial(_simulator, _factory(given, local), local.parameters, *shared), count, local.role
        )

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.array(self._map("reset", [(stream,) for stream in rng.spawn(count)]))

    def steps_from(self, states: np.ndarray, actions: np.ndarray, seed: int, exact: bool = True) -> list[Result]:
        if len(states) == 1:
            return super().steps_from(states, actions, seed, exact)
        jobs = [(states[[row]], actions[[row]], (seed + row) % 2**31, exact) for row in range(len(states))]
        return [result for (result,) in self._map("steps_from", jobs)]

    def make_worker_copies(self, count: int) -> int:
        """`make_copies`, in the workers. Copy `n` is in worker `n % workers.count`."""
        workers = self.workers.count
        return min(count, workers * min(self._map("make_copies", [(-(-count // workers),)] * workers)))

    def on_copies(self, method: str, jobs: Sequence[tuple[int, tuple[Any, ...]]]) -> list[Any]:
        workers = self.workers.count
        shares = [[(n // workers, given) for n, given in jobs if n % workers == own] for own in range(workers)]
        results = list(map(iter, self._map("on_copies", [(method, share) for share in shares])))
        return [next(results[number % workers]) for number, _ in jobs]

    def episodes(
        self, policy: Policy, count: int, rng: np.random.Generator, test: bool = False, most: float = np.inf
    ) -> Samples:
        """Each worker plays one episode at a time, and all take their steps together."""
        if count == 1:
            return super().episodes(policy, count, rng, test, most)
        episodes = [_Episode(start, choices) for start, choices in (rng.spawn(2) for _ in range(count))]
        waiting = iter(episodes)
        seats = [next(waiting, None) for _ in range(self.workers.count)]
        while any(seats):
            self._begin([None if episode is None or episode.steps else episode for episode in seats])
            self._advance(seats, policy, min(most, self.horizon or ENDLESS))
            seats = [next(waiting, None) if episode and episode.steps[-1].last else episode for episode in seats]
        return stacked([step for episode in episodes for step in episode.steps])

    def close(self) -> None:
        if self.draws is None:  # a variant only borrows them
            self.workers.close()
        super().close()

    def _map(self, method: str, jobs: Sequence[Job]) -> list[Any]:
        if self.parameters is not None:
            draws = self.parameters.nominal[None] if self.draws is None else self.draws
            self.workers.ensure("retune", draws.tolist())
        results = self.workers.map(method, jobs)
        if self.masks:
            for noted in self.workers.map("reported_masks", [()] * self.workers.count):
                self.masks.simulated |= noted
        return results

    def _begin(self, seats: list[_Episode | None]) -> None:
        if any(seats):
            states = self._map("reset", [None if episode is None else (episode.start,) for episode in seats])
            for episode, state in zip(seats, states, strict=True):
                if episode is not None:
                    episode.state = state

    def _advance(self, seats: list[_Episode | None], policy: Policy, most: float) -> None:
        running = {seat: episode for seat, episode in enumerate(seats) if episode is not None}
        behaviours = policy(np.array([episode.state for episode in running.values()]))
        jobs: list[Any] = [None] * len(seats)
        for (seat, episode), behaviour in zip(running.items(), behaviours, strict=True):
            jobs[seat] = self.actions.draw_one(behaviour, episode.choices), f"step {len(episode.steps) + 1}"
        results = self._map("step", jobs)
        for (seat, episode), behaviour in zip(running.items(), behaviours, strict=True):
            count = len(episode.steps) + 1
            step = self.record(episode.state, jobs[seat][0], behaviour, results[seat], count, most)
            episode.steps.append(step)
            episode.state = step.next_state


def _factory(given: EnvLike, local: Simulator) -> Callable[[], Any]:
    """What makes the environment again in another process."""
    if isinstance(given, gym.Env | gym.vector.VectorEnv):
        raise InputError(
            f"{local.role} is a finished environment, and each worker has to make its own. Give a Gymnasium id, or a "
            "function or class that makes it; in a config, add `_partial_: true` beside its _target_."
        )
    # A worker does not know the ids that this process has registered.
    factory = partial(gym.make, local.env.spec or given) if isinstance(given, str) else given
    try:
        cloudpickle.dumps(factory)
    except Exception as error:
        raise InputError(
            f"{local.role} cannot be sent to worker processes: {error}. "
            "Open connections and locks inside its factory, and not before."
        ) from None
    return factory


def _simulator(factory: Callable[[], gym.Env], parameters: Parameters | None, role: str, *shared: Any) -> Simulator:
    again = partial(make_env, factory, role)
    return Simulator(again(), role, *shared, factory=again, parameters=parameters)
