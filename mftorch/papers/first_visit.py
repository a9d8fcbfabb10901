"""First-visit Monte Carlo with the control variate of Khairy and Balaprakash (2023), compiled.

An episode is its pairs, numbered `state * A + action`, and their rewards. Running moments stand for the whole
history, so nothing here grows with the number of episodes.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

COUNT, MEAN, LOW_MEAN, SQUARES, LOW_SQUARES, PRODUCTS = range(6)  # the last three are sums over deviations
TOTAL = 1


class Estimates(NamedTuple):
    """What is known of one fidelity."""

    values: np.ndarray  # (S, A) what its policy is greedy for
    best: np.ndarray  # (S, 1 + A) how many actions share the highest value, and then those actions
    moments: np.ndarray  # (S * A, 6) of the paired returns; for the simulator, (S * A, 2) its COUNT and TOTAL
    first: np.ndarray  # (S * A,) scratch: the step of a pair's first visit

    @classmethod
    def of(cls, values: np.ndarray, moments: np.ndarray) -> Estimates:
        best = np.zeros((len(values), 1 + values.shape[1]), np.uint16)
        _rank_all(values, best)
        return cls(values, best, moments, np.zeros(values.size, np.uint32))


@njit(cache=True)
def credit(moments: np.ndarray, first: np.ndarray, pairs: np.ndarray, rewards: np.ndarray, gamma: float) -> None:
    """Add the first-visit returns of a low-fidelity episode to the simulator's `moments`."""
    _mark_first(first, pairs)
    total = 0.0
    for step in range(len(pairs) - 1, -1, -1):
        pair, total = pairs[step], rewards[step] + gamma * total
        counts = first[pair] == step
        moments[pair, COUNT] += counts
        moments[pair, TOTAL] += counts * total


@njit(cache=True)
def improve(
    high: Estimates,
    low: Estimates,
    pairs: np.ndarray,
    rewards: np.ndarray,
    low_pairs: np.ndarray,
    low_rewards: np.ndarray,
    gamma: float,
    follow: bool,
    factors: np.ndarray,
) -> None:
    """Update the values of the pairs in a high-fidelity episode. The low-fidelity rewards are along that episode,
    and zeros leave the plain mean.

    With `follow`, the simulator's policy stays greedy for the sum of the rows that map to each of its states.
    `factors` gains the number and the sum of the variance factors 1 - rho**2.
    """
    _mark_first(high.first, pairs)
    total, low_total, actions = 0.0, 0.0, high.values.shape[1]
    for step in range(len(pairs) - 1, -1, -1):
        total, low_total = rewards[step] + gamma * total, low_rewards[step] + gamma * low_total
        if high.first[pairs[step]] != step:
            continue
        own = high.moments[pairs[step]]
        gap, low_gap = total - own[MEAN], low_total - own[LOW_MEAN]
        own[COUNT] += 1
        own[MEAN] += gap / own[COUNT]
        own[LOW_MEAN] += low_gap / own[COUNT]
        own[SQUARES] += gap * (total - own[MEAN])
        own[LOW_SQUARES] += low_gap * (low_total - own[LOW_MEAN])
        own[PRODUCTS] += gap * (low_total - own[LOW_MEAN])
        value = own[MEAN]
        if own[LOW_SQUARES] > 1e-24 * own[LOW_MEAN] ** 2:  # less than that is rounding
            alpha, simulated = own[PRODUCTS] / own[LOW_SQUARES], low.moments[low_pairs[step]]
            value += alpha * (simulated[TOTAL] / simulated[COUNT] - own[LOW_MEAN])
            if own[COUNT] > 2 and own[SQUARES] > 0:  # two samples are always perfectly correlated
                factors[0] += 1
                factors[1] += 1 - alpha * own[PRODUCTS] / own[SQUARES]
        state, action, low_state = pairs[step] // actions, pairs[step] % actions, low_pairs[step] // actions
        if follow:
            low.values[low_state, action] = low.values[low_state, action] - high.values[state, action] + value
            _rank(low.values, low.best, low_state)
        high.values[state, action] = value
        _rank(high.values, high.best, state)


@njit(cache=True, inline="always")
def _mark_first(first: np.ndarray, pairs: np.ndarray) -> None:
    for step in range(len(pairs) - 1, -1, -1):
        first[pairs[step]] = step


@njit(cache=True)
def _rank(values: np.ndarray, best: np.ndarray, state: int) -> None:
    top, ties = -np.inf, 0
    for action in range(values.shape[1]):
        if values[state, action] > top:
            top, ties = values[state, action], 0
        if values[state, action] == top:
            ties += 1
            best[state, ties] = action
    best[state, 0] = ties


@njit(cache=True)
def _rank_all(values: np.ndarray, best: np.ndarray) -> None:
    for state in range(len(values)):
        _rank(values, best, state)
