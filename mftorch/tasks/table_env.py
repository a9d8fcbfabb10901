"""Environments that are defined by tables, which compiled code can step and a solver can solve."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numba import njit
from scipy.sparse import csr_array, issparse

from mftorch.data.labels import Labels
from mftorch.data.transitions import numbers
from mftorch.errors import InputError
from mftorch.settings import checked
from mftorch.tasks.batch_env import BatchEnv, Outcome, inherits
from mftorch.tasks.observations import ObservationCodec
from mftorch.tasks.system import System

CERTAIN = 2**32 - 1  # chances are stored in 32 bits


class Dynamics(NamedTuple):
    """Walker's alias tables, from which a successor is drawn in constant time. Pair (s, a) is row `s * A + a`,
    and one more row at the end holds the starts."""

    offsets: np.ndarray  # (S * A + 2,) where each row's slots begin
    slots: np.ndarray  # (K, 3) the chance of keeping the slot's own state, that state, and its alias
    rewards: np.ndarray  # (S * A,)
    terminal: np.ndarray  # (S,)


class TableEnv(BatchEnv):
    """A finite MDP with S states and A actions.

    Args:
        transitions: (S, A, S) probabilities, or a SciPy sparse matrix with row `s * A + a` for each pair.
        rewards: (S, A).
        starts: (S,) the probabilities of the first state.
        terminal: (S,) true where arriving ends the episode.
        shape: Shows a state as one label for each of these sizes, whose product is S.
        horizon: Cuts episodes after this many steps.
    """

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        starts: Any,
        terminal: Any,
        shape: Sequence[int] | None = None,
        horizon: int = 1000,
    ):
        self.rewards, self.horizon = numbers(rewards, "rewards"), checked("horizon", horizon, int, 1, 1e7)
        if self.rewards.ndim != 2 or not self.rewards.size:
            raise InputError(f"rewards must have one row a state and one column an action, not {self.rewards.shape}.")
        states, actions = self.rewards.shape
        self.start_chances, self.terminal = numbers(starts, "starts"), np.array(terminal, bool)
        if not issparse(transitions):
            transitions = numbers(transitions, "transitions")
            transitions = transitions.reshape(-1, states) if transitions.shape == (states, actions, states) else None
        if transitions is None or transitions.shape != (states * actions, states):
            raise InputError(f"transitions must have the shape {(states, actions, states)}, to match the rewards.")
        if not self.start_chances.shape == self.terminal.shape == (states,) or prod(shape or [states]) != states:
            raise InputError(f"starts, terminal and shape must each cover the {states} states of the rewards.")
        self.transitions = csr_array(transitions, dtype=float)
        self.observation_space = spaces.Discrete(states) if shape is None else spaces.MultiDiscrete(list(shape))
        self.action_space = spaces.Discrete(actions)
        self._codec = ObservationCodec(self.observation_space)
        self.labels = Labels(self._codec.layout)
        self.dynamics = self._dynamics()

    def observation(self, state: np.ndarray) -> Any:
        return self._codec.decode(state)

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.labels.states(self._draw(np.full(count, self.rewards.size), rng))

    def transition(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        rows = np.ravel_multi_index((self.labels.numbers(states), actions), self.rewards.shape)
        successors = self._draw(rows, rng)
        return self.labels.states(successors), self.dynamics.rewards[rows], self.terminal[successors]

    def _draw(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        offsets = self.dynamics.offsets
        keep, own, alias = self.dynamics.slots[rng.integers(offsets[rows], offsets[rows + 1])].T
        return np.where(rng.random(len(rows)) * CERTAIN < keep, own, alias).astype(np.int64)

    def _dynamics(self) -> Dynamics:
        matrix, first = self.transitions, np.flatnonzero(self.start_chances)
        matrix.check_format()
        chances = np.concatenate([matrix.data, self.start_chances[first]])
        totals = np.append(matrix.sum(1), self.start_chances.sum())
        if (chances < 0).any():
            raise InputError("transitions and starts must not hold negative probabilities.")
        if (wrong := ~(np.abs(totals - 1) < 1e-6)).any():
            state, action = divmod(int(wrong.argmax()), self.rewards.shape[1])
            what = "starts" if state == len(self.rewards) else f"The transitions of state {state}, action {action}"
            raise InputError(f"{what} sum to {totals[wrong][0]:g}, not to 1.")
        offsets = np.r_[matrix.indptr, len(chances)].astype(np.uint32)
        slots = _alias_slots(
            offsets, np.concatenate([matrix.indices, first], dtype=np.uint32, casting="unsafe"), chances
        )
        return Dynamics(offsets, slots, self.rewards.flatten(), self.terminal)


def table_of(system: System | None) -> TableEnv | None:
    """The system's TableEnv, if its tables say all that it does."""
    env = system and system.batch
    return env if isinstance(env, TableEnv) and inherits(env, TableEnv, "starts", "test_starts", "transition") else None


@dataclass(frozen=True, eq=False)
class TableMap:
    """A state map between two TableEnvs, given at once for every state: state s becomes `numbers[s]`."""

    high: TableEnv
    low: TableEnv
    numbers: np.ndarray

    def __post_init__(self) -> None:
        given = np.asarray(self.numbers)
        if given.shape != self.high.terminal.shape or not np.isin(given, range(self.low.labels.count)).all():
            raise InputError("A TableMap needs the number of a low-fidelity state for each high-fidelity state.")

    def __call__(self, observation: Any) -> Any:
        number = self.high.labels.numbers(np.reshape(observation, (1, -1)))
        return self.low.observation(self.low.labels.states(np.asarray(self.numbers)[number])[0])


@njit(cache=True)
def _alias_slots(offsets: np.ndarray, states: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Vose's method: each slot below its row's mean is filled up from one above it."""
    slots, load = np.empty((len(states), 3), np.uint32), chances.copy()
    below, above = np.empty(len(states), np.uint32), np.empty(len(states), np.uint32)
    for row in range(len(offsets) - 1):
        start, end, lows, highs = int(offsets[row]), int(offsets[row + 1]), 0, 0
        for slot in range(start, end):
            slots[slot, 0], slots[slot, 1], slots[slot, 2] = CERTAIN, states[slot], states[slot]
            load[slot] *= end - start
            below[lows], above[highs] = slot, slot
            lows, highs = lows + (load[slot] < 1), highs + (load[slot] >= 1)
        while lows and highs:
            short, tall = below[lows - 1], above[highs - 1]
            slots[short, 0], slots[short, 2] = load[short] * CERTAIN, states[tall]
            load[tall] -= 1 - load[short]
            below[lows - 1] = tall
            lows, highs = lows - (load[tall] >= 1), highs - (load[tall] < 1)
    return slots
