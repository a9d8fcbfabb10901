"""A policy of the task's loop at work on an environment."""

from collections.abc import Callable

import numpy as np

from mftorch.solvers.loop_policy import Dithered, LoopPolicy
from mftorch.solvers.shield import Shield
from mftorch.tasks.loop import Running
from mftorch.tasks.system import Stateful


class Operating(Stateful):
    """It explores with `dither`. `shield` makes the shield of each episode, and those must then run one at a time."""

    def __init__(
        self,
        policy: LoopPolicy,
        dither: float = 0.0,
        shield: Callable[[np.random.Generator], Shield | None] | None = None,
    ):
        self.policy, self.dither, self.make_shield = policy, dither, shield

    def begin(self, count: int, rng: np.random.Generator) -> None:
        # Streams of its own leave the environment the same luck under every policy.
        noise, futures = rng.spawn(2)
        self.lanes, self.running = np.arange(count), Running(self.policy.loop)
        self.act, self.shield = (
            Dithered(self.policy, self.dither, count, noise),
            self.make_shield and self.make_shield(futures),
        )
        self.last: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return self.policy.loop.actions.certain(self.actions(states))

    def actions(self, states: np.ndarray, legal: np.ndarray | None = None) -> np.ndarray:
        """The encoded actions. `legal` (N, A) replaces the masks that the environment has reported."""
        if self.last is None:
            self.policy.loop.crossed(states)  # a fault in it shows before the first step
            views = self.running.start(self.lanes, states)
        else:
            views = self.running.advance(self.lanes, *self.last, states)
        actions = self.act(self.lanes, views, legal)
        self.last = views, self.shield(self.running, views, actions) if self.shield else actions
        return self.last[1]

    def keep(self, going: np.ndarray) -> None:
        assert self.last is not None
        self.lanes, self.last = self.lanes[going], (self.last[0][going], self.last[1][going])
