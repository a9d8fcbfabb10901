"""The interface of a world, and the kind whose steps are a function of the state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mftorch.data.samples import Samples

type StepFunction = Callable[[np.ndarray, np.ndarray, np.random.Generator], Samples]  # one step from each state


class Moves(NamedTuple):
    """The results of one step in each of N lanes."""

    next_states: np.ndarray  # (N, D)
    rewards: np.ndarray
    terminated: np.ndarray  # booleans, as are the rest
    truncated: np.ndarray
    void: np.ndarray  # the lane was waiting for a reset, so this was no step


class World(ABC):
    """Episodes that run side by side, each in a numbered lane. The caller resets a lane whose episode has ended."""

    horizon: int | None = None
    pool: np.ndarray | None = None  # states that it can be started from, besides its own starts
    batched = False  # its equations step all lanes at once
    seeded_lanes = False  # a lane's reset fixes all the luck of its episode

    @abstractmethod
    def lanes(self, most: int) -> int:
        """Open as many lanes as suit this world, up to `most` if it can, and return their number."""

    @abstractmethod
    def reset(self, lanes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(N, D) the first states of new episodes in these lanes."""

    def reset_to(self, lanes: np.ndarray, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """`reset`, to states from the pool."""
        return states

    def observe(self, states: np.ndarray, actions: np.ndarray) -> None:
        """One step of a real episode. A world with a memory lets `reset_to` go on from the steps that it was shown."""

    @abstractmethod
    def step(self, lanes: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Moves: ...


@dataclass
class MarkovWorld(World):
    """A world that keeps nothing between steps: equations for many states at once, or a model."""

    function: StepFunction
    starts: Callable[[int, np.random.Generator], np.ndarray]
    horizon: int | None = None
    pool: np.ndarray | None = None
    batched: bool = False
    width: int = 128
    rivals: Sequence[StepFunction] = ()  # equations that are as plausible; the lanes have each in turn

    def lanes(self, most: int) -> int:
        return min(most, self.width)

    def reset(self, lanes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.starts(len(lanes), rng)

    def step(self, lanes: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Moves:
        steps, none = self.advance(lanes, states, actions, rng), np.zeros(len(states), bool)
        return Moves(steps.next_states, steps.rewards, steps.terminated > 0.5, none, none)

    def advance(self, lanes: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Samples:
        if not self.rivals:
            return self.function(states, actions, rng)
        functions = [self.function, *self.rivals]
        turns = lanes % len(functions)
        parts = [functions[turn](states[turns == turn], actions[turns == turn], rng) for turn in np.unique(turns)]
        return Samples.join(parts)[turns.argsort(kind="stable").argsort()]


@dataclass
class Repaid(World):
    """Another world's episodes, with other rewards. This needs no state to be set."""

    world: World
    rewards: Callable[[Samples], np.ndarray]

    def __post_init__(self) -> None:
        world = self.world
        self.horizon, self.pool, self.batched = world.horizon, world.pool, world.batched
        self.seeded_lanes = world.seeded_lanes

    def lanes(self, most: int) -> int:
        return self.world.lanes(most)

    def reset(self, lanes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.world.reset(lanes, rng)

    def reset_to(self, lanes: np.ndarray, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.world.reset_to(lanes, states, rng)

    def step(self, lanes: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Moves:
        moves = self.world.step(lanes, states, actions, rng)
        steps = Samples.independent(states, actions, moves.rewards, moves.next_states, moves.terminated)
        return moves._replace(rewards=self.rewards(steps))
