"""The expensive samples that a learner holds, and how it buys them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mftorch.data.journal import Journal
from mftorch.data.samples import Samples
from mftorch.tasks import system
from mftorch.tasks.actions import ActionCodec
from mftorch.tasks.budget import Budget, Ledger
from mftorch.tasks.system import Policy, Step, System, stacked

_COLLECT = 0


def episode_stream(seed: int, number: int, failures: int = 0) -> np.random.Generator:
    """The random numbers of a learner's real episode. A start from which the system failed is not tried again, though
    a reset that failed once may have done so for another cause."""
    return np.random.default_rng([seed, _COLLECT, number, *[failures // 2] * (failures > 1)])


class Experience:
    """Steps are kept one at a time, so an episode that an error cuts short is kept as a truncated one."""

    def __init__(self, columns: int, actions: ActionCodec):
        self._held, self._actions = Samples.empty(columns), actions
        self._new: list[Step] = []
        self.changes: list[int] = []  # the rows from which the system was found to be another
        self.hidden = 0  # the rows that the fit under way must not see
        self.after_step: Callable[[], object] | None = None
        self.journal: Journal | None = None
        self.evaluation_journal: Journal | None = None

    def play(self, high: System, policy: Policy, rng: np.random.Generator, budget: Budget, ledger: Ledger) -> None:
        """One episode, or as much of it as the budget allows."""
        before, started = ledger.high_steps, time.perf_counter()

        def failed(stepped: bool) -> None:
            ledger.count_failure(stepped, seconds := time.perf_counter() - started)
            if self.journal is not None:
                self.journal.append_failure(stepped, seconds)

        try:
            for step in _watched(high, high.episode(policy, rng, done=before), failed):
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
        steps, journal = [], self.evaluation_journal

        def failed(stepped: bool) -> None:
            ledger.eval_steps += stepped
            if journal is not None and stepped:
                journal.append_failure(stepped, 0.0)

        for _ in range(episodes):
            episode: list[Step] = []
            for step in _watched(high, high.episode(policy, rng, done=ledger.eval_steps, test=True), failed):
                ledger.eval_steps += 1
                if journal is not None:
                    journal.append(step, not episode, 0.0)
                episode.append(step)
            # Once an episode has proved endless, all are scored over the same number of steps.
            episode = episode[: system.ENDLESS] if high.endless else episode
            steps += [*episode[:-1], episode[-1]._replace(last=True)]
        return stacked(steps)

    def extend(self, samples: Samples) -> None:
        if samples.behaviour is None and len(samples):
            # Treating the action taken as certain is valid whatever chose it: the returns become tree backups.
            samples = replace(samples, behaviour=self._actions.certain(samples.actions))
        self._held = Samples.join([self.samples, samples])

    def since(self, start: int) -> Samples:
        """The samples from `start` on. Unlike `samples`, this leaves an episode that is under way open."""
        steps = self._new[max(0, start - len(self._held)) :]
        return Samples.join([self._held[start:], *([stacked(steps)] if steps else [])])

    def __len__(self) -> int:
        return len(self._held) + len(self._new)

    @property
    def start(self) -> int:
        """The first row of the system as it is now."""
        return self.changes[-1] if self.changes else 0

    @property
    def visible(self) -> Samples:
        return self.samples[self.hidden :] if self.hidden else self.samples

    @property
    def samples(self) -> Samples:
        if self._new:
            self._held, self._new = Samples.join([self._held, stacked(self._new)]), []
        return self._held


def _watched(high: System, episode: Iterator[Step], failed: Callable[[bool], None]) -> Iterator[Step]:
    """The episode's steps. If it raises, `failed` is told whether the environment had been stepped."""
    attempts = high.attempts
    try:
        for step in episode:
            attempts += 1
            yield step
    except Exception:
        failed(high.attempts > attempts)
        raise
