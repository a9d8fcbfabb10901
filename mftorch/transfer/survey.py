"""Asking a simulator with discrete states what every action does in every state that it can reach."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mftorch.data.labels import Labels
from mftorch.data.samples import Samples
from mftorch.data.tally import Tally
from mftorch.tasks.domain import legal_or_all
from mftorch.transfer.low_fidelity import LowFidelity
from mftorch.worlds.rollouts import Lanes

_BATCH_FACTOR = 100  # a simulator that steps many states at once is asked for this many times more
_MOST_DRAWS, _SURE_DRAWS = 400, 8
_SURE_STEPS = 10_000  # before steps that have never varied are taken to be certain, since rare events take many
_LATER_SHARE = 0.15  # of the first budget, for each later round
_CHUNK = 50_000
_WANDERERS, _WANDERINGS, _SWEEPS, _NOVELTY_DISCOUNT = 4, 100, 10, 0.9


class Survey:
    """`legal` gives the (N, A) actions that are open in N numbered states. None asks the simulator's own domain."""

    def __init__(self, low: LowFidelity, legal: Callable[[np.ndarray], np.ndarray] | None):
        self.low, self.simulator, self.factor = low, low.simulator, _BATCH_FACTOR if low.simulator.batch else 1
        self.legal = legal or (lambda states: low.domain.allowed(self.labels.states(states)))
        self.labels, self.actions = Labels(low.domain.layout), len(low.domain.actions)
        self.first = self.later = self.tally = self._rows(Samples.empty(len(self.labels.shape)))

    def start(self, steps: int, rng: np.random.Generator) -> int:
        """Spread outward from the starts, then draw again while the budget lasts. Returns the steps taken."""
        if not self.low.probe.settable:
            self.first = self.tally = self._wander(steps, rng)
            return 0
        parts = [self.first]
        known, depth = np.zeros(self.labels.count, bool), np.zeros(self.labels.count, int)
        known[self.labels.numbers(self.simulator.starts(1000 if self.simulator.batch else 200, rng))] = True
        left, goal = steps * self.factor, 1
        while left >= self.actions or len(parts) == 1:
            if not (wanted := known * (goal - depth)).any():
                parts = [Tally.join(parts)]
                pairs = known.sum() * self.actions
                most = max(_MOST_DRAWS, steps * min(self.factor, 5) // pairs)
                if goal >= most or (
                    goal >= _SURE_DRAWS and parts[0].counts.sum() >= _SURE_STEPS and _certain(parts[0])
                ):
                    break
                goal = min(2 * goal, most, goal + 1 + left // pairs)
                continue
            states = _in_turns(wanted)[: max(1, left // self.actions)]
            parts.append(part := self._draw(states, rng))
            depth += np.bincount(states, minlength=len(depth))
            known[part.outcomes[part.outcomes < len(known)]] = True
            left -= max(len(part), 1)
        self.first = Tally.join(parts)
        self.tally = Tally.join([self.first, self.later]) if len(self.later) else self.first
        return int(self.first.counts.sum())

    def follow(self, visited: np.ndarray, steps: int, draws: int, rng: np.random.Generator) -> int:
        """Draw again in the states that real steps have `visited`, and in any that have no draws yet."""
        if not self.low.probe.settable:
            return 0
        tally, count = self.tally, self.labels.count
        visits, done = np.bincount(visited, minlength=count), self.later.tries.reshape(tally.shape).max(1)
        wanted = (np.minimum(draws * visits, _MOST_DRAWS) - done).clip(min=0).astype(int) * (not _certain(tally))
        new = (visits + np.bincount(tally.outcomes, minlength=count)[:count] > 0) & ~tally.tries.reshape(
            tally.shape
        ).any(1)
        states = np.r_[np.flatnonzero(new & (visits > 0)), _in_turns(np.maximum(wanted, new * (visits == 0)))]
        states = states[: int(_LATER_SHARE * steps * self.factor) // self.actions + 1]
        # Counting afresh costs as much as the tally is long, so a few draws wait until there are more.
        if len(states) * self.actions <= len(tally) // 20:
            return 0
        part = self._draw(states, rng)
        self.later = Tally.join([self.later, part])
        self.tally = Tally.join([self.first, self.later])
        return len(part)

    def state_dict(self) -> dict[str, Any]:
        """A batch simulator's first draws are many, and quickly made again from the seed."""
        return {"later": self.later.arrays()} | ({} if self.simulator.batch else {"first": self.first.arrays()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, arrays in state.items():
            columns = {"skew": 0 * arrays["scatter"]} | arrays  # which checkpoints before version 3 lack
            setattr(self, name, Tally(self.tally.shape, **{key: part.numpy() for key, part in columns.items()}))
        self.tally = Tally.join([self.first, self.later])

    def _wander(self, steps: int, rng: np.random.Generator) -> Tally:
        """Episodes that head for the pairs tried least, for a simulator that cannot be set to a state."""
        tally, count = self.first, self.labels.count
        tries, ahead, worth = np.zeros(tally.shape), np.zeros(tally.shape), np.zeros(count)

        def act(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rows = self.labels.numbers(states)
            novelty = (tries[rows] + 0.1) ** -0.5 + ahead[rows] + 1e-6 * rng.random((len(rows), self.actions))
            actions = np.where(legal_or_all(self.legal(rows)), novelty, -np.inf).argmax(1)
            np.add.at(tries, (rows, actions), 1)
            return actions, states[:, :0]

        lanes = Lanes(self.low.world, self.low.domain, _WANDERERS, 0.0, rng)
        for _ in range(_WANDERINGS):
            tally = Tally.join([tally, self._rows(lanes.run(act, max(1, steps // _WANDERINGS)))])
            reached = np.unique(np.r_[tally.pairs // self.actions, tally.outcomes[tally.outcomes < count]])
            barred = np.where(legal_or_all(self.legal(reached)), 0, -np.inf)
            for _ in range(_SWEEPS):
                known = (tally.chances @ np.r_[worth, np.full(count, np.median(worth[reached]))]).reshape(tally.shape)
                ahead = _NOVELTY_DISCOUNT * np.where(tries > 0, known, worth[:, None])
                worth[reached] = ((tries[reached] + 0.1) ** -0.5 + ahead[reached] + barred).max(1)
        return tally

    def _draw(self, states: np.ndarray, rng: np.random.Generator) -> Tally:
        """Each legal action once in each state. They share their random numbers, so that luck favours none."""
        parts = [self.first[:0]]
        for start in range(0, len(states), _CHUNK):
            chunk, seed = states[start : start + _CHUNK], rng.integers(2**62)
            rows, legal = self.labels.states(chunk), self.legal(chunk)
            for action in np.flatnonzero(legal.any(0)):
                asked = rows[legal[:, action]]
                drawn = self.simulator.sample(asked, np.full(len(asked), action), np.random.default_rng(seed))
                parts.append(self._rows(self.low.domain.task.paid(drawn)))
        return Tally.chain(parts)

    def _rows(self, samples: Samples) -> Tally:
        return Tally.rows(samples, self.labels, self.actions)


def _in_turns(wanted: np.ndarray) -> np.ndarray:
    """Each state as often as it is wanted, in an order that is fair to all wherever it is cut."""
    states = np.arange(len(wanted)).repeat(wanted)
    turn = np.arange(len(states)) - (wanted.cumsum() - wanted)[states]
    return states[np.argsort(turn / wanted[states], kind="stable")]


def _certain(tally: Tally) -> bool:
    """Whether pairs have been repeated, and always with the same result."""
    return len(tally) == np.count_nonzero(tally.tries) < tally.counts.sum() and not tally.scatter.any()
