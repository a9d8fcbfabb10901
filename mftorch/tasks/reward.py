"""A reward that the user knows as a function of the step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.tasks.actions import ActionCodec
from mftorch.tasks.observations import ObservationCodec


@dataclass(frozen=True)
class KnownReward:
    """`function(observation, action, next_observation)` gets them as the environment shows and takes them."""

    function: Callable[[Any, Any, Any], float]
    observations: ObservationCodec
    actions: ActionCodec

    def __call__(self, steps: Samples) -> Samples:
        """The steps, paid by the function."""
        if not len(steps):
            return steps
        before, after = map(self.observations.decode_all, (steps.states, steps.next_states))
        try:
            paid = list(map(self.function, before, self.actions.decode_each(steps.actions), after))
            rewards = np.array(paid, float).reshape(len(steps))
        except Exception as error:
            message = f"reward(observation, action, next_observation) must return one number, but failed: {error!r}"
            raise InputError(message) from error
        if not (finite := np.isfinite(rewards)).all():
            shown = self.observations.decode(steps.states[finite.argmin()])
            raise InputError(f"reward returned {rewards[finite.argmin()]} for a step from the observation {shown}.")
        return replace(steps, rewards=rewards)
