"""Value iteration on an estimated finite MDP, some of whose successors are unknown."""

from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.sparse import csr_array

_LONGEST_STAY = 1 - 1e-4  # with gamma 1, standing still for ever must have a finite value


class Plan(NamedTuple):
    """S states and A actions. The three kinds of chances sum to that of the episode going on."""

    rewards: np.ndarray  # (S, A), minus infinity where the action is illegal
    onward: csr_array  # (S * A, 2 S) chances of known successors; the last S columns end the episode
    stay: np.ndarray  # (S, A) the chance of a successor that is worth what the state is
    far: np.ndarray  # (S, A) the chance of a successor that is drawn from `pool`
    pool: np.ndarray  # (S,)
    reached: np.ndarray  # the states on whose values others depend
    gamma: float

    def solve(self, start: np.ndarray, tolerance: float, sweeps: int, least: np.ndarray | None = None) -> np.ndarray:
        """(S,) the optimal values, where each state may also be left for good for the payment `least`."""
        values = np.r_[start, np.zeros(len(start))]
        least = np.full(len(start), -np.inf) if least is None else least
        matrix = self.onward.indptr.astype(np.uint32), self.onward.indices.astype(np.uint32), self.onward.data
        for states, most in ((self.reached, sweeps), (np.arange(len(start)), 1)):
            parts = self.rewards, self.stay, self.far, self.pool, least
            _sweep(values, states, *matrix, *parts, self.gamma, tolerance, most)
        return values[: len(start)]

    def continuation(self, values: np.ndarray) -> np.ndarray:
        """(S, A) the mean of the next state's value, which is 0 where the episode ends."""
        known = (self.onward @ np.r_[values, np.zeros(len(values))]).reshape(self.stay.shape)
        return known + self.stay * values[:, None] + self.far * (self.pool @ values)


@njit(cache=True)
def _sweep(
    values: np.ndarray,
    states: np.ndarray,
    offsets: np.ndarray,
    successors: np.ndarray,
    chances: np.ndarray,
    rewards: np.ndarray,
    stay: np.ndarray,
    far: np.ndarray,
    pool: np.ndarray,
    least: np.ndarray,
    gamma: float,
    tolerance: float,
    sweeps: int,
) -> None:
    """Gauss-Seidel sweeps in alternating directions, with each state's stay solved in closed form."""
    actions = rewards.shape[1]
    for sweep in range(sweeps):
        typical = change = 0.0
        for state in states:
            typical += pool[state] * values[state]
        for state in states[:: 1 if sweep % 2 else -1]:
            best = least[state]
            for action in range(actions):
                total, pair = far[state, action] * typical, state * actions + action
                for entry in range(offsets[pair], offsets[pair + 1]):
                    total += chances[entry] * values[successors[entry]]
                again = min(gamma * stay[state, action], _LONGEST_STAY)
                best = max(best, (rewards[state, action] + gamma * total) / (1 - again))
            change = max(change, abs(best - values[state]))
            values[state] = best
        if change <= tolerance:
            break
