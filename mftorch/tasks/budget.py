"""What a learner has spent, and what it may still spend."""

import math
from dataclasses import dataclass

from mftorch.errors import InputError
from mftorch.settings import checked


@dataclass
class Ledger:
    """Every step that a learner has taken. Logs that it was handed cost nothing and are not counted."""

    high_steps: int = 0
    high_episodes: int = 0
    low_steps: int = 0
    eval_steps: int = 0


@dataclass(frozen=True)
class Budget:
    """The totals of high-fidelity episodes and steps at which collecting stops."""

    episodes: float
    steps: float

    @classmethod
    def beyond(cls, ledger: Ledger, episodes: int | None, steps: int | None) -> "Budget":
        """This many more than the ledger holds, whichever limit comes first."""
        if episodes is None and steps is None:
            raise InputError("Give a budget: a number of high-fidelity episodes or steps.")
        return cls(
            math.inf if episodes is None else ledger.high_episodes + checked("episodes", episodes, int, 0),
            math.inf if steps is None else ledger.high_steps + checked("steps", steps, int, 0),
        )

    def spent(self, ledger: Ledger) -> bool:
        return ledger.high_episodes >= self.episodes or ledger.high_steps >= self.steps
