"""A world inside the task's loop, so that its states are views."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mftorch.data.samples import Samples
from mftorch.tasks.loop import Loop, Running
from mftorch.tasks.system import by_episode
from mftorch.worlds.world import Moves, World

Act = Callable[[np.ndarray, np.ndarray], np.ndarray]  # numbered lanes and their views, to encoded actions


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

    A step outside the limits costs `penalty`. The limits are tried on a state that is blurred by `blur` (D,), so the
    cost rises smoothly toward them and the policy keeps a margin. A whole correction costs `effort`, so that the
    policy leaves the controller alone wherever nothing is to be gained.
    """

    unit: np.ndarray
    penalty: float
    blur: np.ndarray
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
            reached = moves.next_states[:, : loop.columns]
            costs += self.penalty * loop.crossed(
                loop.task.layout.moved(reached, self.blur * rng.normal(size=reached.shape))
            )
        return moves._replace(rewards=moves.rewards - costs)
