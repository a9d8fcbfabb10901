"""Playing in a world: stretches of steps to learn from, and whole episodes to judge by."""

from collections.abc import Callable

import numpy as np

from mftorch.data.samples import Samples
from mftorch.tasks.domain import Domain
from mftorch.tasks.system import ENDLESS
from mftorch.worlds.world import Moves, World

type Acting = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # (N, D) states to actions, and (N, C) notes

_LONGEST_FROM_POOL = 100  # steps, so that a hopeless start cannot use up a lane
_WIDEST = 128  # starts that a batched world draws however few are played, since their number changes its draws


class Lanes:
    """Episodes under way. The share `exploring` of them are exploring starts from the world's pool, if it has one.

    The lanes form `twins` equal blocks. Those at the same place in each share a seed whenever they restart together.
    """

    def __init__(
        self, world: World, domain: Domain, most: int, exploring: float, rng: np.random.Generator, twins: int = 1
    ):
        self.world, self.domain, self.rng = world, domain, rng
        self.exploring = 0.0 if world.pool is None else exploring
        self.lanes = np.arange(world.lanes(most))
        self.twins = twins if world.seeded_lanes and len(self) % twins == 0 and len(self) > twins else 1
        self.states, self.left = np.zeros((len(self), len(domain.layout))), np.zeros(len(self), int)
        self._restart(self.lanes)
        if len(self) > 1 and world.horizon is not None:
            # Episodes of one length would otherwise all be at the same stage.
            left = np.where(self.lanes % 2, rng.integers(1, self.left + 1), self.left)
            self.left = np.tile(left[: len(self) // self.twins], self.twins)

    def __len__(self) -> int:
        return len(self.lanes)

    def run(self, act: Acting, steps: int) -> Samples:
        """About `steps` steps, one lane after another. Their `behaviour` holds the notes that `act` made."""
        rows = []
        for _ in range(max(1, steps // len(self))):
            states = self.states
            actions, notes = act(states)
            moves = _with_deadline(self.world.step(self.lanes, states, actions, self.rng), states, self.domain)
            self.states, self.left = moves.next_states, self.left - 1
            ended = moves.terminated | moves.truncated | (self.left == 0)
            rows.append((states, actions, moves.rewards, moves.next_states, moves.terminated, ended, notes, moves.void))
            if ended.any():
                self._restart(self.lanes[ended])
        *columns, void = (np.array(column).swapaxes(0, 1) for column in zip(*rows, strict=True))
        columns[4], columns[5][:, -1] = columns[4].astype(float), True
        samples = Samples(*(column.reshape(void.size, *column.shape[2:]) for column in columns))
        return samples[~void.ravel()] if void.any() else samples

    def _restart(self, lanes: np.ndarray) -> None:
        world, rng, self.states = self.world, self.rng, self.states.copy()
        self.left[lanes] = world.horizon or ENDLESS
        chosen = rng.random(len(lanes)) < self.exploring
        if len(usual := self._restart_twins(lanes[~chosen])):
            self.states[usual] = world.reset(usual, rng)
        if len(moved := lanes[chosen]):
            assert world.pool is not None
            self.states[moved] = world.reset_to(moved, world.pool[rng.integers(len(world.pool), size=len(moved))], rng)
            self.left[moved] = np.minimum(self.left[moved], _LONGEST_FROM_POOL)

    def _restart_twins(self, lanes: np.ndarray) -> np.ndarray:
        """Restart those of the lanes whose twins are all among them, and return the others."""
        if not 1 < self.twins <= len(lanes):
            return lanes
        blocks = self.lanes.reshape(self.twins, -1)
        together, seed = blocks[:, np.isin(blocks, lanes).all(0)], self.rng.integers(2**62)
        if together.size:
            for block in together:
                self.states[block] = self.world.reset(block, np.random.default_rng(seed))
        return np.setdiff1d(lanes, together)


def scores(
    world: World, domain: Domain, act: Callable[[np.ndarray], np.ndarray], count: int, longest: int, seed: int
) -> tuple[np.ndarray, int]:
    """The task's score of each of `count` episodes, cut after `longest` steps, and the steps that they took.

    The seed fixes their starts, so that policies are compared on equal terms.
    """
    (starts, rng), width = np.random.default_rng(seed).spawn(2), world.lanes(_WIDEST if world.batched else count)
    gamma = domain.gamma if domain.task.score == "discounted" else 1.0
    totals, lengths = np.zeros(count), np.zeros(count, int)
    for first in range(0, count, width):
        lanes = np.arange(min(width, count - first))
        states = world.reset(np.arange(width), starts)[lanes]
        for time in range(min(longest, world.horizon or longest)):
            moves = _with_deadline(world.step(lanes, states, act(states), rng), states, domain)
            totals[first + lanes] += gamma**time * moves.rewards
            lengths[first + lanes] += 1
            states, going = moves.next_states, ~(moves.terminated | moves.truncated)
            if not going.all():
                lanes, states = lanes[going], states[going]
                if not len(lanes):
                    break
    return totals / lengths if domain.task.score == "mean" else totals, int(lengths.sum())


def _with_deadline(moves: Moves, states: np.ndarray, domain: Domain) -> Moves:
    return (
        moves if domain.deadline is None else moves._replace(terminated=moves.terminated | domain.deadline.due(states))
    )
