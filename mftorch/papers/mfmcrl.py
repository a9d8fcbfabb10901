"""Multi-fidelity Monte Carlo control as published (Khairy and Balaprakash, 2023).

Its estimator is unbiased only where the two fidelities share their dynamics. MFMC is the consistent form.
"""

import warnings
from functools import cached_property
from typing import Any

import numpy as np

from mftorch.data.labels import Labels
from mftorch.data.samples import Samples
from mftorch.errors import InputError, MftorchWarning
from mftorch.models.q.q_function import ActionValues, QFunction
from mftorch.papers import table_loop
from mftorch.papers.first_visit import COUNT, Estimates, credit
from mftorch.papers.mcrl import MCRL, packed, unpacked
from mftorch.papers.settings import MFMCRLSettings
from mftorch.tasks.probe import probe
from mftorch.tasks.system import ENDLESS
from mftorch.tasks.table_env import Dynamics, TableMap, table_of
from mftorch.tasks.task import Task


class MFMCRL(MCRL):
    """A pair's value is `mean(G_hi) + alpha * (Q_lo - mean(G_lo))`, where G_lo sums the simulator's rewards along
    the high-fidelity episode and Q_lo is the mean of all the simulator's returns."""

    name = "mfmcrl"
    Settings = MFMCRLSettings
    settings: MFMCRLSettings
    _checked = False

    def __init__(self, task: Task, q: QFunction | None = None, seed: int = 0, device: str = "cpu", **settings: Any):
        super().__init__(task, q, seed, device, **settings)
        if task.simulators:
            self.simulator = task.simulators[0]
            self.low_labels = Labels(self.simulator.observations.layout)
            self.low = self.blank(self.simulator.observations.layout, 2)
            if not self.rules.follow:
                self.low.values[:, 0] = 1
                self.low = Estimates.of(self.low.values, self.low.moments)

    def update(self, rng: np.random.Generator) -> ActionValues:
        values = super().update(rng)
        if self.factors[0]:
            # The paper's estimator takes the simulator at its word.
            measured = {"variance_ratio": self.factors[1] / self.factors[0], "trust": 1.0}
            self.metrics |= {f"control_variate/{name}": value for name, value in measured.items()}
        self.factors[:] = 0
        return values

    def simulate(self, episode: Samples, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Also rolls the simulator out, until each of the episode's pairs has gained `low_returns` returns."""
        if not self.rules.paired:
            return super().simulate(episode, rng)
        low, gamma, states = self.low, self.task.gamma, self.task.low_states(episode.states)
        pairs = self.pairs(self.low_labels, states, episode.actions)
        rewards = self.simulator.sample(states, episode.actions, rng).rewards
        self.ledger.low_steps += len(pairs)
        credit(low.moments, low.first, pairs, rewards, gamma)
        for pair, goal in zip(pairs, low.moments[pairs, COUNT] + self.settings.low_returns, strict=True):
            while low.moments[pair, COUNT] < goal:
                credit(low.moments, low.first, *self._roll_out(pair, rng), gamma)
        return pairs, rewards

    def prepare(self) -> None:
        task = self.task
        if task.sources and not task.simulators:
            raise InputError("MFMCRL learns from a simulator, and the task has only sources. Give one as low=.")
        if not task.simulators:
            return warnings.warn("The task has no simulator, so MFMCRL runs as plain MCRL.", MftorchWarning, 3)
        if len(task.simulators) > 1:
            raise InputError(f"MFMCRL takes one simulator (low=), and the task has {len(task.simulators)}.")
        if task.action_mask is not None:
            raise InputError("MFMCRL's rollouts cannot obey an action_mask. Use learner=mfmc with q=table.")
        if not self._checked and self.simulator.batch is None:
            found = probe(self.simulator, lambda states: task.actions.uniform(len(states)))
            self.ledger.low_steps += found.steps
            if not found.settable:
                raise InputError(
                    f"MFMCRL starts its simulator from chosen states, but {found.verdict}. Use learner=mfmc."
                )
        if not self._checked:
            task.check_state_map(self.seed)
            self._checked = True

    @cached_property
    def rules(self) -> table_loop.Rules:
        if not self.task.simulators:
            return super().rules
        return super().rules._replace(
            paired=True,
            low_horizon=self.simulator.horizon or ENDLESS,
            low_returns=self.settings.low_returns,
            follow=self.settings.rollout_policy == "current",
        )

    @cached_property
    def compiled(self) -> tuple[Dynamics, Dynamics, np.ndarray] | None:
        task, alone = self.task, super().compiled
        if not task.simulators:
            return alone
        table, state_map = table_of(self.simulator), task.state_map
        if alone is None or table is None or type(self).simulate is not MFMCRL.simulate:
            return None
        numbers = np.arange(self.labels.count)
        if isinstance(state_map, TableMap) and state_map.high is table_of(task.high) and state_map.low is table:
            numbers = np.asarray(state_map.numbers)
        elif state_map is not None:
            numbers = self.low_labels.numbers(task.low_states(self.labels.states(numbers)))
        return alone[0], table.dynamics, numbers.astype(np.uint32)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"low": packed(self.low), "checked": self._checked}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.task.simulators:
            self.low, self._checked = unpacked(state["low"], self.low), state["checked"]

    def _roll_out(self, pair: Any, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The pairs and rewards of one simulator episode that starts with `pair`."""
        simulator, rules, rewards, ended = self.simulator, self.rules, [], False
        pairs: list[int] = []
        while not ended and len(pairs) < rules.low_horizon:
            number, action = np.divmod([int(pair)], len(self.task.actions))
            if pairs and simulator.batch is None:  # the environment is already there, and may hold more than it shows
                state, reward, terminated, truncated = simulator.step(action[0], "a step of a rollout")
                ended = terminated or truncated
            else:
                step = simulator.sample(self.low_labels.states(number), action, rng)
                state, reward, ended = step.next_states[0], step.rewards[0], step.terminated[0]
            pairs.append(pair)
            rewards.append(reward)
            here = np.uint32(self.low_labels.numbers(state))
            pair = table_loop.choose(self.low.best, here, rules.wander, rng.integers(2**64, dtype=np.uint64))
        self.ledger.low_steps += len(pairs)
        return np.array(pairs, np.uint32), np.array(rewards)
