"""Time limits that the observation shows.

Where nothing observed tells the time, a time limit is no ending: the value beyond it counts. But a policy that can
see the limit coming would plan for steps that never happen. There the last step is an ending (Pardo et al., 2018).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mftorch.data.layout import Layout
from mftorch.data.samples import Samples

_LEAST_EPISODES = 5  # to believe in a clock that does not tick evenly
_LEAST_TICKS = 3


class Deadline(NamedTuple):
    """A step is an episode's last if `sign * state[column]` is above `limit`."""

    column: int
    sign: float
    limit: float

    def due(self, states: np.ndarray) -> np.ndarray:
        return self.sign * states[:, self.column] > self.limit


def has_clock(episodes: Samples, layout: Layout) -> bool:
    """Whether some column only ever moves one way, so that whole episodes are worth a look."""
    return any(True for _ in _clocks(episodes, layout))


def find_deadline(episodes: Samples, layout: Layout, horizon: int | None) -> Deadline | None:
    """The column that tells when these episodes are cut, if one does. Some may have been interrupted sooner."""
    last = episodes.last
    for column, sign, ticks in _clocks(episodes, layout):
        lengths, cut = np.bincount(episodes.episode), episodes.terminated[last] == 0
        clock, tick = sign * episodes.states[:, column], float(np.median(ticks[~last]))
        even = tick > 0 and np.ptp(ticks[~last]) <= 1e-3 * tick and len(ticks) >= _LEAST_TICKS
        # Episodes that are cut at a reading which no earlier step shows. An interruption explains one at most.
        beyond = clock[last][cut & (clock[last] > clock[~last].max())]
        if len(beyond) >= (max(2, cut.sum() / 2) if even else max(_LEAST_EPISODES, cut.sum() - 1)):
            return Deadline(column, sign, (beyond.min() + clock[~last].max()) / 2)
        starts = clock[np.roll(last, 1)]
        if even and horizon is not None and lengths.max() <= horizon and np.ptp(starts) <= 1e-3 * tick:
            limit = starts[0] + (horizon - 1.5) * tick
            # A clock that would pass its bound before the horizon must wrap around.
            if limit < (layout.high[column] if sign > 0 else -layout.low[column]):
                return Deadline(column, sign, limit)
    return None


def _clocks(episodes: Samples, layout: Layout) -> Iterator[tuple[int, float, np.ndarray]]:
    """Each column that never goes back, its direction and its (N,) ticks. One that wraps around is periodic."""
    changes = episodes.next_states - episodes.states
    for sign in () if episodes.last.all() else (1.0, -1.0):
        ticks = sign * changes
        for column in np.flatnonzero((ticks.min(0) >= 0) & ticks.any(0) & (layout.periods == 0)).tolist():
            yield column, sign, ticks[:, column]


def agreed_deadline(real: Samples, layout: Layout, horizon: int | None, cheap: list[Deadline]) -> Deadline | None:
    """The first of the `cheap` data's deadlines that the real episodes do not contradict, or else their own."""
    own = find_deadline(real, layout, horizon) if len(real) else None
    for deadline in cheap:
        due = deadline.due(real.states)
        if not (due & ~real.last).any() and (own is None or (due == own.due(real.states)).all()):
            return deadline
    return own
