"""On-policy first-visit Monte Carlo control with a table: the baseline of Khairy and Balaprakash (2023)."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from mftorch.data.labels import Labels
from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.learners.base import Learner
from mftorch.models.q.q_function import ActionValues, QFunction
from mftorch.models.q.table import Table, WholeTable
from mftorch.papers import table_loop
from mftorch.papers.first_visit import Estimates, improve
from mftorch.papers.settings import MCRLSettings
from mftorch.settings import checked
from mftorch.solvers.policies import epsilon_greedy
from mftorch.solvers.solver import Metrics
from mftorch.tasks.budget import Budget
from mftorch.tasks.system import ENDLESS
from mftorch.tasks.table_env import Dynamics, table_of
from mftorch.tasks.task import Task

MAX_PAIRS = 20_000_000
_TRAIN, _TEST, _ROLL_OUT = range(10, 13)  # random streams beside those of the shared loop


class MCRL(Learner):
    """A pair's value is the mean of all its first-visit returns, and the policy changes after every episode.

    On a TableEnv the whole loop is compiled and keeps no samples. Elsewhere episodes are collected as by any
    learner, and go through the same update.
    """

    name = "mcrl"
    Settings = MCRLSettings
    settings: MCRLSettings

    def __init__(self, task: Task, q: QFunction | None = None, seed: int = 0, device: str = "cpu", **settings: Any):
        if not (q is None or isinstance(q, Table)):
            raise InputError(f"{type(self).__name__} is tabular: it needs q=table, not {type(q).__name__}.")
        super().__init__(task, q or Table(), seed, device, **settings)
        self.labels = Labels(task.layout)
        self.high = self.blank(task.layout, 6)
        self.low = Estimates.of(np.zeros((1, len(task.actions))), np.zeros((len(task.actions), 2)))
        self.absorbed = 0  # rows of the target that the table has learned from
        self.factors = np.zeros(2)  # the number and sum of this round's variance factors

    @property
    def quick_rounds(self) -> bool:  # type: ignore[override]
        return self.compiled is not None

    def update(self, rng: np.random.Generator) -> ActionValues:
        self._absorb()
        if self.task.high is None:
            self.mark_usable(self.target.actions)
        return WholeTable(self.labels, self.high.values)

    def play(self, budget: Budget) -> None:
        self._absorb()
        self.values = WholeTable(self.labels, self.high.values)
        super().play(budget)

    def explore(self, values: Tensor) -> Tensor:
        return epsilon_greedy(values, self.rules.wander)

    def simulate(self, episode: Samples, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The simulator's pairs and rewards along a high-fidelity episode."""
        return episode.actions.astype(np.uint32), np.zeros(len(episode))

    def evaluate(self, episodes: int) -> np.ndarray:
        """As in the paper, the compiled loop breaks ties at random and tests every round on fresh episodes."""
        if self.compiled is None:
            return super().evaluate(episodes)
        self.trained()
        count, key = checked("episodes", episodes, int, 1), self._key(_TEST, self.ledger.high_episodes)
        total, discounted, length = table_loop.greedy_episodes(self.compiled[0], self.high.best, self.rules, key, count)
        self.ledger.eval_steps += int(length.sum())
        return {"total": total, "discounted": discounted, "mean": total / length}[self.task.score]

    @cached_property
    def rules(self) -> table_loop.Rules:
        wander = self.settings.epsilon * (1 - 1 / len(self.task.actions))
        horizon = (self.task.high and self.task.high.horizon) or ENDLESS
        return table_loop.Rules(self.task.gamma, wander, horizon, False, 0, 0, False)

    @cached_property
    def compiled(self) -> tuple[Dynamics, Dynamics, np.ndarray] | None:
        """The system, the simulator and the state map as arrays, unless that would skip code of the user's."""
        own_code = self.task.action_mask is not None or type(self).explore is not MCRL.explore
        if own_code or (table := table_of(self.task.high)) is None:
            return None
        return table.dynamics, table.dynamics, np.zeros(0, np.uint32)

    def blank(self, layout: Layout, moments: int) -> Estimates:
        states, actions = Labels(layout).count, len(self.task.actions)
        if states * actions > MAX_PAIRS:
            raise InputError(
                f"{type(self).__name__} holds all {states * actions:,} pairs of a state and an action, and its limit "
                f"is {MAX_PAIRS:,}. learner=mc and learner=mfmc with q=table hold only the states that they meet."
            )
        return Estimates.of(np.zeros((states, actions)), np.zeros((states * actions, moments)))

    def pairs(self, labels: Labels, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return (labels.numbers(states) * len(self.task.actions) + actions).astype(np.uint32)

    def state_dict(self) -> dict[str, Any]:
        return {"absorbed": self.absorbed, "high": packed(self.high)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.absorbed, self.high = state["absorbed"], unpacked(state["high"], self.high)
        if self.values is not None:
            self.values = WholeTable(self.labels, self.high.values)

    def _collect(self, budget: Budget) -> Metrics:
        # The compiled loop cannot tell the environment's seconds from its own.
        if self.compiled is None or budget.seconds < math.inf:
            return super()._collect(budget)
        self._absorb()
        ledger, spent = self.ledger, np.zeros(4)
        last_episode = min(budget.episodes, ledger.high_episodes + self.settings.round_episodes)
        limits = ledger.high_episodes, int(last_episode), int(min(budget.steps - ledger.high_steps, 2**62))
        key = self._key(_TRAIN)
        try:
            table_loop.train(*self.compiled, self.high, self.low, self.rules, key, *limits, spent, self.factors)
        finally:  # Ctrl-C is raised once the loop has returned, and the ledger must still agree with the tables
            episodes, steps, low_steps, earned = spent.tolist()
            ledger.high_episodes += int(episodes)
            ledger.high_steps += int(steps)
            ledger.low_steps += int(low_steps)
        return {"rollout/ep_rew_mean": earned / episodes, "rollout/ep_len_mean": steps / episodes} if episodes else {}

    def _absorb(self) -> None:
        """Learn from each held episode that is new, whether it was collected or handed over."""
        target, rules = self.target, self.rules
        for end in self.absorbed + 1 + np.flatnonzero(target.last[self.absorbed :]):
            episode = target[self.absorbed : end]
            simulated = self.simulate(episode, np.random.default_rng([self.seed, _ROLL_OUT, self.absorbed]))
            real = self.pairs(self.labels, episode.states, episode.actions), episode.rewards
            improve(self.high, self.low, *real, *simulated, rules.gamma, rules.follow, self.factors)
            self.absorbed = int(end)

    def _key(self, *stream: int) -> np.uint64:
        return np.random.SeedSequence([self.seed, *stream]).generate_state(1, np.uint64)[0]


def packed(estimates: Estimates) -> dict[str, Any]:
    """The rows that are not all zero."""
    arrays = {"values": estimates.values, "moments": estimates.moments}
    return {name: [rows := np.flatnonzero(array.any(1)), array[rows]] for name, array in arrays.items()}


def unpacked(state: dict[str, Any], like: Estimates) -> Estimates:
    arrays = {"values": np.zeros(like.values.shape), "moments": np.zeros(like.moments.shape)}
    for name, (rows, values) in state.items():
        arrays[name][rows.numpy()] = values.numpy()
    return Estimates.of(**arrays)
