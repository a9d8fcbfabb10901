"""Fitted Q evaluation on linear features, with the iteration's fixed point solved for directly."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

_RIDGE = 1e-3


class Fitted(NamedTuple):
    behaviour: float  # the value of the logged behaviour
    gain: float  # of the policy over it
    unknown: float  # the discounted chance of reaching a state in which the policy's action has no data
    span: float  # of the fitted values


@dataclass(frozen=True)
class Evaluation:
    """N logged steps and M start states, as K features that sum to 1 in each row.

    The policy's values are the behaviour's plus a gain for each action. Its `choices` are -1 in states where the
    logs do not show what it would do; from there on it is credited with the behaviour's value.
    """

    features: sparse.csr_array  # (N, K)
    actions: np.ndarray  # (N,)
    rewards: np.ndarray  # (N,)
    discounts: np.ndarray  # (N,)
    queries: sparse.csr_array  # (N + M, K) the next states, and then the starts
    choices: np.ndarray  # (N + M,)
    action_count: int

    def fit(self, rows: np.ndarray) -> Fitted:
        """From the steps in `rows` alone."""
        size, rewards, discounts = len(self.actions), self.rewards[rows], self.discounts[rows]
        here, there, starts = self.features[rows], self.queries[rows], self.queries[size:]
        level = rewards.mean() / max((1 - discounts).mean(), 1 / size**2)
        centred = rewards - (1 - discounts) * level
        values = fixed_point(here, there, discounts, centred)
        advantages = centred + discounts * (there @ values) - here @ values
        taken = by_action(here, self.actions[rows], self.action_count)
        chosen = by_action(self.queries, self.choices, self.action_count)
        lost = self.choices < 0
        gains = chosen @ fixed_point(taken, chosen[rows], discounts, np.c_[advantages, discounts * lost[rows]])
        everywhere = self.queries @ values
        return Fitted(
            float(level + (starts @ values).mean()),
            float(gains[size:, 0].mean()),
            float((gains[size:, 1] + lost[size:]).mean().clip(0, 1)),
            float(np.ptp(np.r_[everywhere, everywhere + gains[:, 0]])),
        )


def fixed_point(
    features: sparse.csr_array, following: sparse.csr_array, discounts: np.ndarray, rewards: np.ndarray
) -> np.ndarray:
    """The weights w that least squares returns for the targets `rewards + discounts * (following @ w)`."""
    system = features.T @ (features - following * discounts[:, None]) + _RIDGE * sparse.eye_array(features.shape[1])
    return splu(system.tocsc()).solve(features.T @ rewards)


def by_action(features: sparse.csr_array, actions: np.ndarray, count: int) -> sparse.csr_array:
    """(N, count * K) each row's features in its action's block of columns. A row with the action -1 is zero."""
    rows, size = features.shape
    action = actions.repeat(np.diff(features.indptr))
    entries = (features.data * (action >= 0), features.indices + size * action.clip(min=0), features.indptr)
    return sparse.csr_array(entries, (rows, count * size))
