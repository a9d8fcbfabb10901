"""The optimum and the regret, where the high-fidelity environment's tables are known."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array

from mftorch.data.labels import Labels
from mftorch.errors import InputError
from mftorch.estimators.dynamic_programming import MDP, action_values, expected_score
from mftorch.learners.base import Learner
from mftorch.solvers.policies import epsilon_greedy
from mftorch.tasks.batch_env import beneath_plain_wrappers
from mftorch.tasks.domain import legal_or_all
from mftorch.tasks.system import ENDLESS, System
from mftorch.tasks.table_env import table_of
from mftorch.tasks.task import Task


class Exact(NamedTuple):
    """What a policy achieves in the high-fidelity environment."""

    value: float  # its discounted return from the starts, with no time limit
    score: float  # the task's own score, which is what evaluation estimates


def optimum(task: Task, of_simulator: bool = False) -> Exact:
    """That of the policy with the highest value, or of the one that would have it if the simulator were true."""
    states = _states(task)
    if not of_simulator:
        return _performance(task, action_values(_mdp(task.high, task.allowed(states)), task.gamma))
    if not task.simulators:
        raise InputError("The task has no simulator.")
    low = task.simulators[0]
    values = action_values(_mdp(low), task.gamma)
    return _performance(task, values[Labels(low.observations.layout).numbers(task.low_states(states))])


def performance(learner: Learner) -> Exact:
    """That of the learner's greedy policy, with ties broken at random."""
    if learner.values is None:
        raise InputError("The learner has no policy yet. Call learn() first.")
    return _performance(learner.task, learner.values(_states(learner.task)))


def regret(learner: Learner) -> float:
    """How much less value the learner's greedy policy has than the optimal one."""
    return optimum(learner.task).value - performance(learner).value


def _states(task: Task) -> np.ndarray:
    _mdp(task.high)
    labels = Labels(task.layout)
    return labels.states(np.arange(labels.count))


def _performance(task: Task, values: np.ndarray) -> Exact:
    assert task.high is not None
    if task.score == "mean" and table_of(task.high) is None:
        raise InputError("The exact mean reward a step needs a TableEnv. Use the score 'total' or 'discounted'.")
    mdp, legal = _mdp(task.high), np.where(task.allowed(_states(task)), values, -np.inf)
    policy = epsilon_greedy(torch.from_numpy(legal), 0).nan_to_num().numpy()
    value = mdp.starts @ (policy * action_values(mdp, task.gamma, policy)).sum(1)
    return Exact(float(value), expected_score(mdp, policy, task.score, task.gamma, task.high.horizon or ENDLESS))


def _mdp(system: System | None, allowed: np.ndarray | None = None) -> MDP:
    """From a TableEnv, or from the table `P` of Gymnasium's toy-text environments. Taxi's leaves out its
    fickle passenger."""
    env: Any = system and beneath_plain_wrappers(system.env)
    if (table := table_of(system)) is not None:
        onward = table.transitions.copy()
        onward.data *= ~table.terminal[onward.indices]
        mdp = MDP(onward, table.rewards, table.start_chances)
    elif hasattr(env, "P") and hasattr(env, "initial_state_distrib") and not getattr(env, "fickle_passenger", False):
        shape = len(env.P), int(env.action_space.n)
        entries = [(s * shape[1] + a, *entry) for s, a in np.ndindex(shape) for entry in env.P[s][a]]
        pair, chance, successor, reward, ended = map(np.array, zip(*entries, strict=True))
        onward = csr_array((chance * (1 - ended), (pair, successor)), (shape[0] * shape[1], shape[0]))
        mdp = MDP(onward, np.bincount(pair, chance * reward).reshape(shape), env.initial_state_distrib)
    else:
        raise InputError("An exact solution needs a TableEnv, or a toy-text environment such as FrozenLake or Taxi.")
    if allowed is None:
        return mdp
    return mdp._replace(rewards=np.where(legal_or_all(allowed), mdp.rewards, -np.inf))
