"""The worlds in which a policy of the task's loop is trained, judged and shielded."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from mftorch.data.samples import Samples
from mftorch.models.plant import Plant
from mftorch.settings import MFMCSettings
from mftorch.solvers.departure import MEMBERS
from mftorch.solvers.loop_policy import LoopPolicy
from mftorch.transfer.cheap_episodes import CheapEpisodes
from mftorch.transfer.effects import Support, effects_support
from mftorch.transfer.pairing import pair
from mftorch.transfer.transfer import Transfer
from mftorch.worlds.replayed import ReplayedWorld
from mftorch.worlds.world import World

_TRAINED_MEMBERS, _SHIELDING_MEMBERS = 64, 32
_CREDIT = 0.2  # of log evidence for each real step. The cheap data's model also knows states that those never reached.


class PlantWorlds:
    """What the `cheap` data and the `real` steps say together. It is not saved, since it follows from those.

    Labels cannot be modelled as levels are. So where all columns are discrete, the simulator is taken as it is.
    """

    def __init__(self, cheap: CheapEpisodes, real: Samples):
        self.cheap, self.loop, self.real, self.horizon = cheap, cheap.loop, real, cheap.horizon(real)
        self.labelled = bool(self.loop.task.layout.discrete.all())

    @cached_property
    def plant(self) -> Plant | None:
        """The cheap data's model corrected by the real steps, unless those are far better explained without it."""
        if self.labelled:
            return None
        cheap, real = self.cheap, self.cheap.in_episodes(self.real)
        model = cheap.model(real)
        found = [] if model is None else [model.fitted(real)]
        if len(real):
            found.append(cheap.trained([], real, model).fitted(real))
        plant = max(
            found, key=lambda one: one.moves.evidence + _CREDIT * len(real) * (one.model is model), default=None
        )
        if model is not None and plant is not None:
            passed = [plant.model.rewards is model.rewards, plant.model is model]
            cheap.learner.put_aside(list(cheap.sources), np.tile(passed, (len(cheap.sources), 1)))
        return plant

    @property
    def blank(self) -> bool:
        return self.plant is None and not self.labelled

    @property
    def margin(self) -> np.ndarray:
        return np.zeros(self.loop.columns) if self.plant is None else self.plant.margin

    def support(self, rng: np.random.Generator) -> Support:
        if not len(self.real):
            return Support("No real step has tested the cheap data yet")
        if self.plant is not None:
            return effects_support(self.plant, self.loop, rng)
        agrees = pair(self.cheap.lows[0], self.cheap.unsolved, self.real, MFMCSettings.draws, rng).agrees
        return Support(cheap=True) if agrees else Support("The simulator does not match the real steps")

    def pair(
        self, policy: LoopPolicy, plain: Callable[[], Transfer], uncertain: bool, rng: np.random.Generator
    ) -> tuple[World, World]:
        """One to train in, and one of other draws to judge in.

        A quick simulator takes the model's place where that cannot follow it under the `policy`, and at first if there
        is no controller to stay near. It is then corrected by the `plain` transfer, as it would be without a loop.
        """
        cheap, plant = self.cheap, self.plant
        if plant is None:
            return cheap.lows[0].world, cheap.lows[0].world
        if cheap.direct and len(plant.model.moves.heads):
            policy = replace(policy, base=None) if self.loop.controlled else policy
            if not ((self.loop.controlled or policy.base) and cheap.is_faithful(policy)):
                problem = plain().fit(self.real, rng.spawn(1)[0])
                if problem is not None and problem.world is not None:
                    return problem.world, problem.world
        training = ReplayedWorld(plant, self.horizon, _TRAINED_MEMBERS * uncertain, rng, training=True)
        return training, ReplayedWorld(plant, self.horizon, MEMBERS * uncertain, rng)

    def futures(self, rng: np.random.Generator) -> World | None:
        """One that can go on from a real episode."""
        if self.plant is not None:
            return ReplayedWorld(self.plant, self.horizon, _SHIELDING_MEMBERS, rng)
        return self.cheap.lows[0].world if self.labelled and self.cheap.lows[0].probe.settable else None
