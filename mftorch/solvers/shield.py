"""A look ahead before each real action, after model predictive shielding (Bastani, 2021).

It lowers the risk of leaving the limits as far as the model is right, and guarantees nothing.
"""

from collections.abc import Callable

import numpy as np

from mftorch.solvers.loop_policy import LoopPolicy
from mftorch.tasks.loop import Running
from mftorch.worlds.closed_loop import ClosedLoop
from mftorch.worlds.world import World

_DRAWS, _AHEAD = 8, 20  # futures, and their steps


class Shield:
    """For one episode. `intervened` is told whenever an action gives way."""

    def __init__(
        self,
        policy: LoopPolicy,
        world: World,
        margin: np.ndarray,
        intervened: Callable[[], object],
        rng: np.random.Generator,
    ):
        self.policy, self.loop, self.intervened, self.rng = policy, policy.loop, intervened, rng
        self.world, self.margin, self.lanes = world, margin, np.arange(min(world.lanes(_DRAWS), _DRAWS))

    def __call__(self, running: Running, view: np.ndarray, proposed: np.ndarray) -> np.ndarray:
        """The `proposed` action, unless its futures leave the limits more often than those of another.

        The others are the controller's, which then keeps control in those futures, or else the policy's own and a few
        that are spread over the range.
        """
        loop, seed, chosen = self.loop, int(self.rng.integers(2**62)), proposed
        if risk := self._risk(running, view, proposed, self.policy, seed):
            backup = LoopPolicy(loop, self.policy.unit) if loop.controlled else self.policy
            others = [] if loop.controlled else loop.values(loop.actions.alternatives(1, self.rng)[0])[:, None]
            for action in (backup.act(view), *(loop.sent(view, values) for values in others)):
                found = self._risk(running, view, action, backup, seed)
                if found < risk or (found == risk and loop.controlled):
                    chosen, risk = action, found
        if not np.array_equal(chosen, proposed):
            self.intervened()
        self.world.observe(view[:, : loop.columns], chosen)
        return chosen

    def _risk(self, running: Running, view: np.ndarray, first: np.ndarray, then: LoopPolicy, seed: int) -> int:
        """The steps outside the limits or within half a margin of them, in all futures together."""
        rng, closed, count = np.random.default_rng(seed), ClosedLoop(self.world, self.loop), len(self.lanes)
        views, firsts, columns = view.repeat(count, 0), [first.repeat(count, 0)], self.loop.columns
        self.world.reset_to(self.lanes, views[:, :columns], rng)
        closed.running = running.forked(count)
        steps = closed.played(lambda _, views: firsts.pop() if firsts else then.act(views), views, _AHEAD, rng)
        return int(self.loop.near(steps.next_states[:, :columns], self.margin / 2).sum())
