"""Exact answers for a finite MDP with S states and A actions."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mftorch.errors import NumericalError

_TOLERANCE, _MOST_SWEEPS = 1e-11, 100_000


class MDP(NamedTuple):
    onward: csr_array  # (S * A, S) the transitions that do not end the episode, so a row may sum to less than 1
    rewards: np.ndarray  # (S, A) their means
    starts: np.ndarray  # (S,)


def action_values(mdp: MDP, gamma: float, policy: np.ndarray | None = None) -> np.ndarray:
    """(S, A) the discounted values of the (S, A) probabilities `policy` or, without one, the optimal values."""
    worth = np.zeros(len(mdp.rewards))
    for _ in range(_MOST_SWEEPS):
        values = mdp.rewards + gamma * (mdp.onward @ worth).reshape(mdp.rewards.shape)
        before, worth = worth, values.max(1) if policy is None else (policy * values).sum(1)
        if np.abs(worth - before).max() <= _TOLERANCE * np.abs(worth).max():
            return values
    raise NumericalError("The values do not converge. With gamma 1, every episode must end.")


def expected_score(mdp: MDP, policy: np.ndarray, score: str, gamma: float, horizon: int) -> float:
    """The mean over episodes of their `total`, `discounted` or `mean` reward, by following the probability of each
    state and the reward that has been gathered on the way to it. `mean` needs rewards that the pair alone decides."""
    states, actions = np.nonzero(policy)
    chances, rows = policy[states, actions], mdp.onward[states * policy.shape[1] + actions]
    rewards, ending = mdp.rewards[states, actions], (1 - rows.sum(1)).clip(min=0)
    there, gathered, result = mdp.starts, np.zeros(len(policy)), 0.0
    for step in range(1, horizon + 1):
        taken = there[states] * chances
        held = gathered[states] * chances + taken * rewards * (gamma ** (step - 1) if score == "discounted" else 1)
        result += (held.sum() if step == horizon else held @ ending) / (step if score == "mean" else 1)
        there, gathered = taken @ rows, held @ rows
        if there.sum() < _TOLERANCE:
            break
    return float(result)
