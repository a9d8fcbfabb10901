"""How long a solver trains.

The learning rate holds steady and then falls to nothing over the last part of the budget. Until it falls, nothing
depends on the budget. So a solve can choose when to stop, and one that is given the total it chose repeats it exactly.
"""

import math
from dataclasses import dataclass, field

import numpy as np

_STEADY, _TRAINED = 0.7, 0.95  # shares of the budget: before the rate falls, and before the final run-off
_PATIENCE = 0.6  # the steps after this share of those so far must have brought a gain
_LEAST_GAIN = 0.005  # of the return, or of all that has been gained if that is less
_SETTLED = 0.04  # of all that has been gained
_FRUITLESS = 3  # a solve that has gained nothing at all goes on this many times longer


@dataclass
class Schedule:
    seed: int
    total: int
    adaptive: bool
    spent: int = 0
    marks: list[int] = field(default_factory=list)  # the steps spent at each scoring
    scores: list[float] = field(default_factory=list)
    latest: list[float] = field(default_factory=list)  # the last scoring's episodes

    @property
    def rate(self) -> float:
        """From 1 to 0, the share of the full learning rate."""
        steady = math.ceil(_STEADY * self.total)
        return 1.0 if self.spent <= steady else max(0.02, (self.end - self.spent) / max(self.end - steady, 1))

    @property
    def end(self) -> int:
        """Where training stops."""
        return int(_TRAINED * self.total)

    def note(self, episodes: np.ndarray, least: int) -> None:
        """Record a scoring. Past `least` steps, a return that has stopped improving starts the fall of the rate."""
        if shared := min(len(episodes), len(self.latest)):
            # Scorings share their first episodes. Further ones may be easier or harder, which is no change of policy.
            shift = episodes.mean() - episodes[:shared].mean() - np.mean(self.latest) + np.mean(self.latest[:shared])
            self.scores = [score + float(shift) for score in self.scores]
        self.marks.append(self.spent)
        self.scores.append(float(episodes.mean()))
        self.latest = episodes.tolist()
        if self.adaptive and self.rate == 1 and self.spent >= least and self._stalled(least):
            self.total, self.adaptive = min(self.total, math.ceil(self.spent / _STEADY)), False

    def _stalled(self, least: int) -> bool:
        scores, late = np.array(self.scores), np.array(self.marks) > _PATIENCE * self.spent
        if late.all() or late.sum() < 2:
            return False
        before, gained = scores[~late].max(), scores.max() - scores.min()
        if gained <= _LEAST_GAIN * abs(before):
            return self.spent >= _FRUITLESS * least
        # A policy that still swings far below its best has not settled, and one lucky score must not end the solve.
        if np.median(scores[late]) < before - _SETTLED * gained:
            return False
        return bool(scores[late].max() - before <= _LEAST_GAIN * min(abs(before), gained))
