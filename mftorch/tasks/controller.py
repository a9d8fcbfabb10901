"""The rule by which a user runs the system today."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from mftorch.data.transitions import numbers
from mftorch.errors import InputError
from mftorch.tasks.actions import ActionCodec
from mftorch.tasks.observations import ObservationCodec


class Controller:
    """`function` takes one observation to one action. If it has a `reset`, that is called before each episode."""

    def __init__(self, function: Callable[[Any], Any], observations: ObservationCodec, actions: ActionCodec):
        if not callable(function):
            raise InputError(f"controller must be a function of one observation, not {type(function).__name__}.")
        self.function, self.observations, self.actions = function, observations, actions
        if hasattr(function, "reset"):
            function.reset()

    def fresh(self) -> "Controller":
        """For a new episode. One that keeps state is copied, so that episodes can run side by side."""
        if not hasattr(self.function, "reset"):
            return self
        try:
            function = deepcopy(self.function)
        except Exception as error:
            raise InputError(
                f"A controller that has a reset is copied for each episode, which failed: {error}"
            ) from error
        return Controller(function, self.observations, self.actions)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """(N, K) its actions in the environment's own values, for states that follow one another."""
        return np.array([self._one(state) for state in states]).reshape(len(states), self.actions.size)

    def at(self, states: np.ndarray) -> np.ndarray:
        """(N, K) its actions for states that have no past."""
        return np.array([self.fresh()._one(state) for state in states]).reshape(len(states), self.actions.size)

    def _one(self, state: np.ndarray) -> np.ndarray:
        observation = self.observations.decode(state)
        try:
            action = self.function(observation)
        except Exception as error:
            raise InputError(
                f"controller raised {error!r} for {observation}. It gets one observation, which holds "
                f"{list(self.observations.layout.names)}."
            ) from error
        values = numbers(action, f"the controller's action for {observation}").ravel()
        if len(values) != self.actions.size:
            raise InputError(f"controller must return one action for one observation, but gave {action!r}.")
        return values
