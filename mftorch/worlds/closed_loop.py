"""A world inside the task's loop, so that its states are views."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mftorch.data.samples import Samples
from mftorch.tasks.loop import Loop, Running
from mftorch.tasks.system import by_episode
from mftorch.worlds.world import Moves, World

type Act = Callable[[np.ndarray, np.ndarray], np.ndarray]  # numbered lanes and their views, to encoded actions
_DISTANCES = 2.0, 1.5, 1.0, 0.5, 0.0  # from the limits, in margins


@dataclass
class ClosedLoop(World):
    """It takes the plant's own actions."""

    world: World
    loop: Loop

    def __post_init__(self) -> None:
        self.horizon, self.seeded_lanes, self.running = self.world.horizon, self.world.seeded_lanes, Running(self.loop)

    def lanes(self, most: int) -> int:
        return self.world.lanes(most)

    def reset(self, lanes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.running.start(lanes, self.world.reset(lanes, rng))

    def step(self, lanes: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Moves:
        moves = self.world.step(lanes, states[:, : self.loop.columns], actions, rng)
        return moves._replace(next_states=self.running.advance(lanes, states, actions, moves.next_states))

    def episodes(self, act: Act, count: int, longest: int, rng: np.random.Generator) -> Samples:
        """Up to `count` whole episodes, as many as the world plays side by side."""
        starts, luck = rng.spawn(2)
        return self.played(act, self.reset(np.arange(self.lanes(count)), starts), longest, luck)

    def played(self, act: Act, views: np.ndarray, longest: int, rng: np.random.Generator) -> Samples:
        """The episodes that go on from the first lanes' `views`."""
        lanes, parts, owners = np.arange(len(views)), list[Samples](), []
        while len(lanes) and len(parts) < longest:
            moves = self.step(lanes, views, actions := act(lanes, views), rng)
            parts.append(Samples.independent(views, actions, moves.rewards, moves.next_states, moves.terminated))
            owners.append(lanes)
            going = ~(moves.terminated | moves.truncated)
            lanes, views = lanes[going], moves.next_states[going]
        return by_episode(parts, owners)


@dataclass
class TrainingLoop(ClosedLoop):
    """It takes the solver's actions. Around a controller a continuous one is a correction, in multiples of `unit`.

    A step outside the limits costs `penalty`, and the cost begins to rise at twice the `margin` (D,) from them. A whole
    correction costs `effort`, so that the policy leaves the controller alone wherever nothing is to be gained.
    """

    unit: np.ndarray
    penalty: float
    margin: np.ndarray
    effort: float

    def step(self, lanes: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Moves:
        loop, costs = self.loop, np.zeros(len(lanes))
        if loop.table is None:
            costs += self.effort * np.square(actions).mean(1) if loop.controlled else 0
            actions = loop.sent(
                states, loop.own(states) + loop.corrections(actions, self.unit) if loop.controlled else actions
            )
        moves = super().step(lanes, states, actions, rng)
        if loop.safe is not None:
            costs += self.penalty * self._nearness(moves.next_states[:, : loop.columns], rng)
        return moves._replace(rewards=moves.rewards - costs)

    def _nearness(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(N,) from 0 to 1."""
        rows, count, margin = (
            np.arange(len(states)),
            np.zeros(len(states)),
            self.margin * rng.choice([-1, 1], len(self.margin)),
        )
        for distance in _DISTANCES:
            count[rows := rows[self.loop.near(states[rows], distance * margin)]] += 1
            if not len(rows):
                break
        return (count / len(_DISTANCES)) ** 2
