"""A reward that the user knows as a function of the step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.tasks.actions import ActionCodec
from mftorch.tasks.observations import ObservationCodec

_LEAST_ROWS, _CHECKED_ROWS = 12, 5000
_SURE, _TOLERANCE = 8.0, 0.05  # standard errors; the share of a usual reward by which the function may be off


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
            paid = list(map(self.function, before, self.actions.decode_each(steps.actions), after, strict=True))
            rewards = np.array(paid, float).reshape(len(steps))
        except Exception as error:
            message = f"reward(observation, action, next_observation) must return one number, but failed: {error!r}"
            raise InputError(message) from error
        if not (finite := np.isfinite(rewards)).all():
            shown = self.observations.decode(steps.states[finite.argmin()])
            raise InputError(f"reward returned {rewards[finite.argmin()]} for a step from the observation {shown}.")
        return replace(steps, rewards=rewards)

    def check(self, real: Samples) -> None:
        """The real rewards may scatter around the function's, but must not have another level or scale."""
        if len(real := real[-_CHECKED_ROWS:]) < _LEAST_ROWS:
            return
        known = self(real).rewards
        line, errors = np.c_[np.ones(len(real)), known - known.mean()], real.rewards - known
        bias = line @ np.linalg.lstsq(line, errors)[0]
        sure = bias @ bias > _SURE**2 * (errors - bias).var()
        if sure and np.abs(bias).mean() > _TOLERANCE * np.abs(real.rewards).mean():
            raise InputError(
                f"reward does not give what the real system pays: {known.mean():.4g} on average, where that paid "
                f"{real.rewards.mean():.4g}, and typically {np.abs(bias).mean():.3g} off. Correct the function or the "
                "environment's own reward. The real steps are kept."
            )
