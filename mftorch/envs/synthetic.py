"""The random MDPs of Khairy and Balaprakash (2023), each with a noisy copy as its simulator."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from mftorch.envs.tasks import _task
from mftorch.errors import InputError
from mftorch.settings import checked
from mftorch.tasks.table_env import TableEnv
from mftorch.tasks.task import Task

PROTOCOL = {"gamma": 0.99, "score": "mean", "eval_episodes": 200}
_END_CHANCE, _START_STATES = 0.1, 10
_MOST_ENTRIES = 100_000_000


def synthetic_task(states: int = 200, actions: int = 8, snr_db: float = -3.0, seed: int = 0, **changes: Any) -> Task:
    """`snr_db` is the ratio of the tables' power to that of the simulator's errors. `seed` picks the MDP, which is
    the same at every ratio."""
    states, actions = checked("states", states, int, 2), checked("actions", actions, int, 2)
    ratio = 10 ** (checked("snr_db", snr_db, float, -100, 300) / 10)
    if states**2 * actions > _MOST_ENTRIES:
        raise InputError(f"{states:,} states and {actions} actions need over {_MOST_ENTRIES:,} transition entries.")
    rng, pairs = np.random.default_rng(checked("seed", seed, int, 0)), states * actions
    draws = rng.random((pairs, states))
    kept = draws > rng.random((pairs, 1))
    kept[range(pairs), draws[:, :-1].argmax(1)] = True
    rewards = rng.random(pairs) * kept[range(pairs), rng.integers(states, size=pairs)]
    chances = rng.random(out=draws) * kept
    chances *= (1 - _END_CHANCE) / chances[:, :-1].sum(1, keepdims=True)
    chances[:, -1] = _END_CHANCE

    def noisy(table: np.ndarray) -> np.ndarray:
        return table + rng.normal(0, np.sqrt(np.vdot(table, table) / table.size / ratio), table.shape)

    def env(transitions: np.ndarray, paid: np.ndarray) -> TableEnv:
        starts = np.arange(states) < min(_START_STATES, states - 1)
        return TableEnv(_sparse(transitions), paid.reshape(states, actions), starts / starts.sum(), last)

    last = np.arange(states) == states - 1
    return _task(changes, high=env(chances, rewards), low=env(onto_simplex(noisy(chances)), noisy(rewards)), **PROTOCOL)


def onto_simplex(rows: np.ndarray) -> np.ndarray:
    """The probabilities nearest to each row in Euclidean distance: the row less one constant, cut off at 0."""
    levels = (np.sort(rows, 1)[:, ::-1].cumsum(1) - 1) / np.arange(1, rows.shape[1] + 1)
    return np.maximum(rows - levels.max(1, keepdims=True), 0)


def _sparse(table: np.ndarray) -> csr_array:
    """SciPy's own conversion takes longer than learning does."""
    kept = table > 0
    entries = np.flatnonzero(kept)
    return csr_array((table.take(entries), entries % table.shape[1], np.r_[0, kept.sum(1).cumsum()]), table.shape)
