"""The episode loop of MCRL and MFMCRL on table-defined problems, compiled.

Random numbers come from SplitMix64, whose whole state is one integer. Each episode's stream starts from the
learner's key and the episode's number, so a result does not depend on how the run was divided or resumed.

numba's cache notices changes to this file only, so touch it after editing first_visit.py.
"""

from typing import NamedTuple

import numpy as np
from numba import njit, uint32, uint64

from mftorch.papers.first_visit import COUNT, Estimates, credit, improve
from mftorch.tasks.table_env import Dynamics

_GOLDEN, _HALF, _LOW_BITS = np.uint64(0x9E3779B97F4A7C15), np.uint64(32), np.uint64(2**32 - 1)
_MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


class Rules(NamedTuple):
    gamma: float
    wander: float  # the chance of a uniformly random action
    horizon: int
    paired: bool  # there is a simulator
    low_horizon: int
    low_returns: int
    follow: bool  # the rollouts follow the current policy


@njit(cache=True)
def train(
    system: Dynamics,
    simulator: Dynamics,
    state_map: np.ndarray,
    high: Estimates,
    low: Estimates,
    rules: Rules,
    key: np.uint64,
    first_episode: int,
    last_episode: int,
    most_steps: int,
    spent: np.ndarray,
    factors: np.ndarray,
) -> None:
    """Play and learn. `spent` takes the episodes, the high- and low-fidelity steps, and the sum of the rewards."""
    longest, actions = max(rules.horizon, rules.low_horizon), high.values.shape[1]
    pairs, low_pairs, walked = np.zeros(longest, np.uint32), np.zeros(longest, np.uint32), np.zeros(longest, np.uint32)
    rewards, low_rewards, paid, goals = np.zeros(longest), np.zeros(longest), np.zeros(longest), np.zeros(longest)
    episode, steps, low_steps, earned = first_episode, 0, 0, 0.0
    moments, first, best = low.moments, low.first, low.best
    while episode < last_episode and steps < most_steps:
        start, stream = _start(system, high.best, rules.wander, _mix(key + uint64(episode)))
        horizon = min(rules.horizon, most_steps - steps)
        length, stream = _play(system, high.best, rules.wander, start, horizon, stream, pairs, rewards)
        episode, steps = episode + 1, steps + length
        for step in range(length):
            earned += rewards[step]
        if rules.paired:
            for step in range(length):
                low_pairs[step] = state_map[pairs[step] // actions] * actions + pairs[step] % actions
                low_rewards[step] = simulator.rewards[low_pairs[step]]
            credit(moments, first, low_pairs[:length], low_rewards, rules.gamma)
            low_steps += length
            for step in range(length):
                goals[step] = moments[low_pairs[step], COUNT] + rules.low_returns
            for step in range(length):
                while moments[low_pairs[step], COUNT] < goals[step]:
                    start = low_pairs[step]
                    count, stream = _play(simulator, best, rules.wander, start, rules.low_horizon, stream, walked, paid)
                    credit(moments, first, walked[:count], paid, rules.gamma)
                    low_steps += count
        improve(high, low, pairs[:length], rewards, low_pairs, low_rewards, rules.gamma, rules.follow, factors)
    spent[0], spent[1], spent[2], spent[3] = episode - first_episode, steps, low_steps, earned


@njit(cache=True)
def greedy_episodes(system: Dynamics, best: np.ndarray, rules: Rules, stream: np.uint64, count: int) -> np.ndarray:
    """(3, count) each episode's total reward, discounted reward and length."""
    pairs, rewards, result = np.zeros(rules.horizon, np.uint32), np.zeros(rules.horizon), np.zeros((3, count))
    for episode in range(count):
        start, stream = _start(system, best, 0.0, stream)
        length, stream = _play(system, best, 0.0, start, rules.horizon, stream, pairs, rewards)
        for step in range(length - 1, -1, -1):
            result[0, episode] += rewards[step]
            result[1, episode] = rewards[step] + rules.gamma * result[1, episode]
        result[2, episode] = length
    return result


@njit(cache=True)
def choose(best: np.ndarray, state: np.uint32, wander: float, bits: np.uint64) -> np.uint32:
    """The pair of `state` and an action drawn with 64 random `bits`: any with chance `wander`, else one of the best."""
    actions, pick = uint64(best.shape[1] - 1), bits >> _HALF
    greedy = uint64(best[state, uint64(1) + (pick * uint64(best[state, 0]) >> _HALF)])
    action = pick * actions >> _HALF if bits & _LOW_BITS < np.uint64(wander * 2.0**32) else greedy
    return uint32(uint64(state) * actions + action)


@njit(cache=True)
def _play(
    system: Dynamics,
    best: np.ndarray,
    wander: float,
    pair: np.uint32,
    horizon: int,
    stream: np.uint64,
    pairs: np.ndarray,
    rewards: np.ndarray,
) -> tuple[int, np.uint64]:
    """Write the episode that starts with `pair` into `pairs` and `rewards`. Returns its length and the stream."""
    offsets, slots, paid, terminal = system
    length = 0
    while length < horizon:
        pairs[uint64(length)], rewards[uint64(length)] = pair, paid[pair]
        length += 1
        stream += _GOLDEN + _GOLDEN
        state = _successor(offsets, slots, pair, _mix(stream - _GOLDEN))
        if terminal[state]:
            break
        pair = choose(best, state, wander, _mix(stream))
    return length, stream


@njit(cache=True)
def _start(system: Dynamics, best: np.ndarray, wander: float, stream: np.uint64) -> tuple[np.uint32, np.uint64]:
    stream += _GOLDEN + _GOLDEN
    state = _successor(system.offsets, system.slots, uint32(len(system.rewards)), _mix(stream - _GOLDEN))
    return choose(best, state, wander, _mix(stream)), stream


@njit(cache=True)
def _successor(offsets: np.ndarray, slots: np.ndarray, row: np.uint32, bits: np.uint64) -> np.uint32:
    start = uint64(offsets[row])
    slot = start + ((bits >> _HALF) * (uint64(offsets[row + uint32(1)]) - start) >> _HALF)
    return slots[slot, uint64(1) + uint64(bits & _LOW_BITS >= slots[slot, 0])]


@njit(cache=True)
def _mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> uint64(30))) * _MIXERS[0]
    bits = (bits ^ (bits >> uint64(27))) * _MIXERS[1]
    return bits ^ (bits >> uint64(31))
