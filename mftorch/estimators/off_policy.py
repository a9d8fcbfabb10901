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
    pooling: float  # how many steps' worth of pull there is from each action's gain toward their common one

    def fit(self, rows: np.ndarray) -> Fitted:
        """From the steps in `rows` alone."""
        size, rewards, discounts = len(self.actions), self.rewards[rows], self.discounts[rows]
        here, there, starts = self.features[rows], self.queries[rows], self.queries[size:]
        level = rewards.mean() / max((1 - discounts).mean(), 1 / size**2)
        centred = rewards - (1 - discounts) * level
        values = fixed_point(here, there, discounts, centred, np.full(here.shape[1], _RIDGE))
        advantages = centred + discounts * (there @ values) - here @ values
        taken = by_action(here, self.actions[rows], self.action_count)
        chosen = by_action(self.queries, self.choices, self.action_count)
        lost = self.choices < 0
        ridges = np.repeat([_RIDGE, self.pooling], [here.shape[1], here.shape[1] * self.action_count])
        rewards = np.c_[advantages, discounts * lost[rows]]
        gains = chosen @ fixed_point(taken, chosen[rows], discounts, rewards, ridges)
        return Fitted(
            float(level + (starts @ values).mean()),
            float(gains[size:, 0].mean()),
            float((gains[size:, 1] + lost[size:]).mean().clip(0, 1)),
        )


def fixed_point(
    features: sparse.csr_array,
    following: sparse.csr_array,
    discounts: np.ndarray,
    rewards: np.ndarray,
    ridges: np.ndarray,
) -> np.ndarray:
    """The weights w that least squares returns for the targets `rewards + discounts * (following @ w)`."""
    system = features.T @ (features - following * discounts[:, None]) + sparse.diags_array(ridges)
    return splu(system.tocsc()).solve(features.T @ rewards)


def by_action(features: sparse.csr_array, actions: np.ndarray, count: int) -> sparse.csr_array:
    """(N, K + count * K) each row's features, and again in its action's block. A row with the action -1 is zero."""
    rows, size = features.shape
    action = actions.repeat(np.diff(features.indptr))
    values = features.data * (action >= 0)
    shared = sparse.csr_array((values, features.indices, features.indptr), (rows, size))
    own = sparse.csr_array(
        (values, features.indices + size * action.clip(min=0), features.indptr), (rows, count * size)
    )
    return sparse.hstack([shared, own], format="csr")
