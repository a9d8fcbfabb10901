"""The expensive samples that a learner holds, and how it buys them."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mftorch.data.journal import Journal
from mftorch.data.samples import Samples
from mftorch.tasks.budget import Budget, Ledger
from mftorch.tasks.system import Policy, Step, System, stacked


class Experience:
    """Steps are kept one at a time, so an episode that an error cuts short is kept as a truncated one."""

    def __init__(self, columns: int, action_count: int):
        self._held, self._action_count = Samples.empty(columns), action_count
        self._new: list[Step] = []
        self.after_step: Callable[[], object] | None = None
        self.journal: Journal | None = None
        self.evaluation_journal: Journal | None = None

    def play(self, high: System, policy: Policy, rng: np.random.Generator, budget: Budget, ledger: Ledger) -> None:
        """One episode, or as much of it as the budget allows."""
        before, started = ledger.high_steps, time.perf_counter()
        try:
            for step in high.episode(policy, rng, done=before):
                first, seconds = ledger.high_steps == before, time.perf_counter() - started
                self._new.append(step)
                ledger.count(first, seconds)
                if self.journal is not None:
                    self.journal.append(step, first, seconds)
                if self.after_step is not None:
                    self.after_step()
                if not budget.allows_step(ledger):
                    break
                started = time.perf_counter()
        finally:
            if self._new:
                self._new[-1] = self._new[-1]._replace(last=True)

    def test(self, high: System, policy: Policy, episodes: int, rng: np.random.Generator, ledger: Ledger) -> Samples:
        """Episodes for scoring. They are counted and journalled, and never join the samples."""
        if high.batch is not None:
            played = high.episodes(policy, episodes, rng, test=True)
            ledger.eval_steps += len(played)
            return played
        steps = []
        for _ in range(episodes):
            for index, step in enumerate(high.episode(policy, rng, done=ledger.eval_steps)):
                steps.append(step)
                ledger.eval_steps += 1
                if self.evaluation_journal is not None:
                    self.evaluation_journal.append(step, index == 0, 0.0)
        return stacked(steps)

    def extend(self, samples: Samples) -> None:
        if samples.behaviour is None:
            # Treating the action taken as certain is valid whatever chose it: the returns become tree backups.
            samples = replace(samples, behaviour=np.eye(self._action_count)[samples.actions])
        self._held = Samples.join([self.samples, samples])

    @property
    def samples(self) -> Samples:
        if self._new:
            self._held, self._new = Samples.join([self._held, stacked(self._new)]), []
        return self._held
