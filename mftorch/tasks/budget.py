"""What a learner has spent, and what it may still spend."""

import math
from dataclasses import dataclass, field

from mftorch.errors import InputError
from mftorch.settings import checked


@dataclass
class Ledger:
    """Every step that a learner has taken. Logs that it was handed cost nothing and are not counted."""

    high_steps: int = 0
    high_episodes: int = 0
    low_steps: int = 0
    eval_steps: int = 0
    interventions: int = 0  # real steps at which an action gave way to a safer one
    failures: int = 0  # since the last good step: 1 for each reset that failed, and 2 for each step
    high_seconds: float = field(default=0.0, compare=False)  # inside the environment, while collecting
    slowest_step: float = field(default=0.0, compare=False)

    def count(self, first: bool, seconds: float) -> None:
        """One high-fidelity step. `first` marks the start of an episode."""
        self.high_steps += 1
        self.high_episodes += first
        self.failures = 0
        self.high_seconds += seconds
        self.slowest_step = max(self.slowest_step, seconds)

    def count_failure(self, stepped: bool, seconds: float) -> None:
        """A step that failed was still taken. A reset that failed was no step."""
        self.high_steps += stepped
        self.high_seconds += seconds * stepped
        self.failures += 1 + stepped

    def counts(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name.endswith(("_steps", "_episodes"))}


@dataclass(frozen=True)
class Budget:
    """The high-fidelity totals at which collecting stops, whichever comes first."""

    episodes: float = math.inf
    steps: float = math.inf
    seconds: float = math.inf

    @classmethod
    def beyond(cls, ledger: Ledger, episodes: int | None, steps: int | None, seconds: float | None = None) -> Budget:
        """This much more than the ledger holds."""
        if episodes is None and steps is None and seconds is None:
            raise InputError("Give a budget: a number of high-fidelity episodes, steps or seconds.")
        return cls(
            math.inf if episodes is None else ledger.high_episodes + checked("episodes", episodes, int, 0),
            math.inf if steps is None else ledger.high_steps + checked("steps", steps, int, 0),
            math.inf if seconds is None else ledger.high_seconds + checked("seconds", seconds, float, 0, 1e12),
        )

    def left(self, ledger: Ledger) -> dict[str, float]:
        """What remains of each limit that is set."""
        used = {"episodes": ledger.high_episodes, "steps": ledger.high_steps, "seconds": ledger.high_seconds}
        return {unit: max(0, limit - used[unit]) for unit, limit in vars(self).items() if limit < math.inf}

    def allows_step(self, ledger: Ledger) -> bool:
        """A step cannot be interrupted, so none is begun unless the slowest so far would still fit."""
        return ledger.high_steps < self.steps and ledger.high_seconds + ledger.slowest_step < self.seconds

    def spent(self, ledger: Ledger) -> bool:
        return ledger.high_episodes >= self.episodes or not self.allows_step(ledger)

    def share_spent(self, ledger: Ledger) -> float:
        if self.spent(ledger):
            return 1.0
        return 1 - min(left / getattr(self, unit) for unit, left in self.left(ledger).items())
