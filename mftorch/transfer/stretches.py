"""Short stretches of real episodes, against which a simulator's own course is checked."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mftorch.data.samples import Samples
from mftorch.models.scaling import Scaling

type Stepper = Callable[[np.ndarray, np.ndarray], Samples]  # takes states, and the real rows whose actions to repeat


def cut(target: Samples, length: int) -> np.ndarray:
    """(W, L) the rows of the episodes in pieces of `length`, with -1 beyond an episode's end."""
    ages = target.ages
    piece = (ages % length == 0).cumsum() - 1
    rows = np.full((piece[-1] + 1, min(length, ages.max() + 1)), -1)
    rows[piece, ages % length] = np.arange(len(target))
    return rows


def thinned(rows: np.ndarray, most: int) -> np.ndarray:
    """Evenly spaced stretches that hold about `most` steps."""
    return rows[:: -int(np.ceil((rows >= 0).sum() / max(most, 1)))]


@dataclass(frozen=True)
class Stretches:
    target: Samples
    rows: np.ndarray  # (W, L) of the target, and -1 where there is none
    scaling: Scaling
    shown: Callable[[np.ndarray], np.ndarray]  # what an observation makes of simulated states

    def results(self, steps: Samples) -> np.ndarray:
        """(N, B) the reward and the standardised next state."""
        return np.c_[steps.rewards, self.scaling(self.shown(steps.next_states))]

    def errors(self, step: Stepper, open_loop: bool, draws: int = 1) -> np.ndarray:
        """(W, L, B) the real results less the mean of the simulated ones, and NaN where there is no row.

        In an `open_loop` only a stretch's first state is the real one, and it ends at its first missing row.
        """
        found = np.full((*self.rows.shape, 1 + self.scaling.width), np.nan)
        held = np.logical_and.accumulate(self.rows >= 0, 1) if open_loop else self.rows >= 0
        states = self.target.states[self.rows[:, 0]][:, None].repeat(draws, 1)
        for time in range(self.rows.shape[1]) if open_loop else [slice(None)]:
            going = held[:, time]
            if len(rows := self.rows[:, time][going]):
                starts = states[going] if open_loop else self.target.states[rows][:, None].repeat(draws, 1)
                steps = step(starts.reshape(len(rows) * draws, -1), rows.repeat(draws))
                mean = self.results(steps).reshape(len(rows), draws, -1).mean(1)
                found[:, time][going] = self.results(self.target[rows]) - mean
                if open_loop:
                    states[going] = steps.next_states.reshape(len(rows), draws, -1)
        return found
