"""Known equations as a world, driven by inputs that are resampled from the logs."""

from dataclasses import dataclass, replace

import numpy as np

from mftorch.data.samples import Samples
from mftorch.data.time_series import SEASONS
from mftorch.errors import InputError
from mftorch.models.inputs import Persistence, Resampler
from mftorch.tasks.logs import LogsTask
from mftorch.tasks.rows import Rows
from mftorch.worlds.world import Moves, World

_USUAL_ERRORS = 0.01, 0.99  # the quantiles within which an unexplained error is a disturbance, and no misreading
_WALKERS, _WALKED_ROWS, _HELD_ACTIONS = 400, 360, 3  # long enough with one action to fill or to empty a store
_FURTHEST = 3.0  # logged ranges beyond the logs; from further out, episodes would teach little but their own huge costs
_LEAST_WIDTH = 0.025  # about the spacing of a grid
_HORIZONS, _SHORTEST, _LONGEST = 3, 20, 400  # an episode's length in horizons of 1 / (1 - gamma), and in steps


@dataclass(frozen=True)
class Luck:
    """All that chance decides in each of N steps, so that several actions can be tried under the same."""

    rows: list[Rows]  # for each row of a step. Only their inputs, seasons, extras and times count.
    disturbances: np.ndarray  # (hold, N, O)

    def __getitem__(self, steps: np.ndarray) -> Luck:
        return Luck([rows[steps] for rows in self.rows], self.disturbances.take(steps, 1))


class DrivenWorld(World):
    """A step follows a logged row like its state for `hold` rows, with one action. `rows` are the logs of any sites in
    the target's terms, and `weights` (N,) say how often each is drawn.

    The pool holds the `reached` states, less those that are very far out in a column with no limit.
    """

    batched = True
    pool: np.ndarray

    def __init__(self, task: LogsTask, rows: Rows, weights: np.ndarray, rng: np.random.Generator):
        assert task.equations is not None
        self.task, self.equations, self.schema, self.rows = task, task.equations, task.equations.schema, rows
        self.firsts, layout = rows.followed(task.hold), task.layout
        if not len(self.firsts):
            raise InputError(f"The logs to learn from hold no {task.hold} rows in a row.")
        self.given = np.r_[self.schema.inputs, self.schema.seasons]
        columns = {layout.names[column]: layout.periods[column] for column in self.given}
        self.resampler = Resampler(rows.states[self.firsts][:, self.given], weights[self.firsts], columns, rng)
        inputs = rows.states[:, self.schema.inputs], rows.next_states[:, self.schema.inputs]
        self.persistence = Persistence(*inputs, self.schema.waves(rows.states))
        facts = {name: (period, unit, first) for name, period, unit, _, first in SEASONS.values()}
        seasons = [facts[layout.names[column]] for column in self.schema.seasons]
        self.periods, self.units, self.origins = np.reshape(seasons, (-1, 3)).T
        errors = self.equations.leftovers
        self.disturbances = errors.clip(*np.quantile(errors, _USUAL_ERRORS, axis=0))
        self.horizon = int(np.clip(_HORIZONS / (1.0001 - task.gamma), _SHORTEST, _LONGEST))
        self.reached = self._reachable(weights[self.firsts], rng)
        self.pool = self.reached[self._plausible(self.reached)]

    def lanes(self, most: int) -> int:
        return most

    def reset(self, lanes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(self.task.target.states, len(lanes))

    def step(self, lanes: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Moves:
        steps, none = self.sample(states, actions, self.luck(states, rng)), np.zeros(len(states), bool)
        return Moves(steps.next_states, steps.rewards, none, none, none)

    def luck(self, states: np.ndarray, rng: np.random.Generator, shares: np.ndarray | None = None) -> Luck:
        """`shares` (N,), from 0 to 1, take the place of uniform draws where those are to be stratified."""
        shares = rng.random(len(states)) if shares is None else shares
        firsts = self.firsts[self.resampler.draw(states[:, self.given], shares, rng)]
        inputs, seasons, drawn = self.schema.inputs, self.schema.seasons, self.rows.states[firsts]
        # A drawn row is only near the state. It must not move the clock, nor cut a drought or a flood short.
        lags = self.task.layout.difference(states, drawn)[:, seasons]
        steps, delays, now = [], self._delays(lags), states[:, inputs]
        for count in range(self.task.hold):
            rows = self.rows[firsts + count]
            after = rows.next_states
            after[:, seasons] = (after[:, seasons] + lags - self.origins) % self.periods + self.origins
            after[:, inputs] = now = self.persistence(now, rows.states[:, inputs], after[:, inputs])
            steps.append(replace(rows, times=rows.times + delays))
        errors = rng.integers(len(self.disturbances), size=len(states)) + np.arange(len(steps))[:, None]
        return Luck(steps, self.disturbances.take(errors, 0, mode="wrap"))

    def sample(self, states: np.ndarray, actions: np.ndarray, luck: Luck) -> Samples:
        codec, steps, now = self.task.actions, [], states
        asked = (actions if codec.continuous else codec.decode_all(actions)).astype(float).ravel()
        for rows, disturbances in zip(luck.rows, luck.disturbances, strict=True):
            steps.append(self.equations.step(replace(rows, states=now, actions=asked), disturbances))
            now = steps[-1].next_states
        rewards = self.equations.rewards(Rows.join(steps)).reshape(len(steps), -1).sum(0)
        return Samples.independent(states, actions, rewards, now, np.zeros(len(states)))

    def _delays(self, lags: np.ndarray) -> np.ndarray:
        """(N, 1) the seconds by which to move a row's time, so that it falls `lags` (N, S) later in each season."""
        delays, shorter = np.zeros(len(lags)), 1.0
        for place in np.argsort(self.periods * self.units):
            delays += ((lags[:, place] * self.units[place] - delays) / shorter).round() * shorter
            shorter = self.periods[place] * self.units[place]
        return delays[:, None]

    def _reachable(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Walks from the target's logged values, under any site's inputs, that hold a few random actions in turn."""
        own, codec, logged = self.schema.own, self.task.actions, self.task.target.states
        states = self.rows.states[rng.choice(self.firsts, _WALKERS, p=weights / weights.sum())]
        states[:, own] = rng.choice(logged, _WALKERS)[:, own]
        visited = [states]
        for _ in range(_HELD_ACTIONS):
            actions = codec.draw(codec.uniform(_WALKERS), rng)
            for _ in range(-(-_WALKED_ROWS // (_HELD_ACTIONS * self.task.hold))):
                states = self.sample(states, actions, self.luck(states, rng)).next_states
                visited.append(states)
        return np.concatenate(visited)

    def _plausible(self, states: np.ndarray) -> np.ndarray:
        values, logged = states[:, self.schema.own], self.task.target.states[:, self.schema.own]
        spare = _FURTHEST * logged_width(logged, values)
        low = (values >= logged.min(0) - spare) | np.isfinite(self.equations.low)
        return np.all(low & ((values <= logged.max(0) + spare) | np.isfinite(self.equations.high)), 1)


def logged_width(logged: np.ndarray, reached: np.ndarray) -> np.ndarray:
    """The range of each logged column, or a part of what can be reached if the operators held it nearly steady."""
    return np.maximum(np.ptp(logged, axis=0), _LEAST_WIDTH * np.ptp(reached, axis=0))
