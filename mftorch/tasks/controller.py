"""The rule by which a user runs the system today."""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from typing import Any

import numpy as np

from mftorch.data.transitions import numbers
from mftorch.errors import InputError
from mftorch.tasks.actions import ActionCodec
from mftorch.tasks.observations import ObservationCodec


class Controller:
    """`function` takes one observation to one action. If it has a `reset`, that is called before each episode.

    A class stands for an instance that is made without arguments.
    """

    def __init__(self, function: Callable[[Any], Any], observations: ObservationCodec, actions: ActionCodec):
        self.function: Any = function() if isinstance(function, type) else function
        if not callable(self.function):
            raise InputError(f"controller must be a function of one observation, not {type(self.function).__name__}.")
        self.observations, self.actions = observations, actions
        self.stateful, self._examined = hasattr(self.function, "reset"), False
        self.reset()

    def reset(self) -> None:
        try:
            getattr(self.function, "reset", bool)()
        except Exception as error:
            raise InputError(f"The controller's reset() raised {error!r}.") from error

    def fresh(self) -> Controller:
        """For a new episode. One that keeps state is copied, so that episodes can run side by side."""
        if (other := self.twin()) is not self:
            other.reset()
        return other

    def twin(self) -> Controller:
        """One that goes on from here without disturbing this one."""
        if not self.stateful:
            return self
        other = copy(self)
        try:
            other.function = deepcopy(self.function)
        except Exception as error:
            raise InputError(
                f"A controller that has a reset is copied for each episode, which failed: {error}"
            ) from error
        return other

    def examine(self, states: np.ndarray) -> None:
        """Make sure, once, that episodes will not share the controller's state."""
        if self._examined:
            return
        known, self.stateful, trial = self.stateful, True, states[:4].repeat(3, 0)
        try:
            first, second = self.fresh(), self.fresh()
        except InputError:
            if known:
                raise
            first = second = self
        ours = first(trial)
        if not np.array_equal(ours, second(trial)):
            raise InputError(
                "controller gave other actions for the same observations. It is run in many simulated episodes at "
                "once, so it must not be random, and must keep any state in an object of its own that has a reset()."
            )
        self.stateful, self._examined = known or not np.array_equal(ours, first(trial)), True

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """(N, K) its actions in the environment's own values, for states that follow one another."""
        return self.each([self] * len(states), states)

    def at(self, states: np.ndarray) -> np.ndarray:
        """(N, K) its actions for states that have no past."""
        return self.each([self.fresh() for _ in states], states)

    def each(self, copies: Sequence[Controller], states: np.ndarray) -> np.ndarray:
        """(N, K) the action of each copy in its own state."""
        actions: list[Any] = []
        for one, observation in zip(copies, self.observations.decode_all(states), strict=True):
            try:
                action = one.function(observation)
                parts = [action] if isinstance(action, float) else np.asarray(action).ravel().tolist()
            except Exception as error:
                raise InputError(
                    f"controller raised {error!r} for {observation}. It gets one observation, which holds "
                    f"{list(self.observations.layout.names)}."
                ) from error
            actions += parts
            if len(parts) != self.actions.size:
                raise InputError(f"controller must return one action for one observation, but gave {action!r}.")
        return numbers(actions, "the controller's actions").reshape(len(states), self.actions.size)
