"""The states in which a policy is learned, and the rules that hold there."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.tasks.continuous import ContinuousActions
from mftorch.tasks.deadline import Deadline
from mftorch.tasks.guard import Guard
from mftorch.tasks.task import Task

type Values = Callable[[np.ndarray], np.ndarray]  # (N, D) states to the (N, A) values of listed actions


class Domain:
    """The task's own states or, if `mapped`, those of the simulators behind its state map. The task's action mask
    does not apply to the latter."""

    def __init__(self, task: Task, mapped: bool = False):
        self.task, self.mapped, self.actions, self.gamma = task, mapped, task.actions, task.gamma
        self.observations = task.simulators[0].observations if mapped else task.observations
        self.layout = self.observations.layout
        # False for an action that no log holds
        self.usable = np.ones(0 if self.actions.continuous else len(self.actions), bool)
        self.deadline: Deadline | None = None
        self.guard: Guard | None = None  # of a policy that was fitted to time series

    @property
    def restricted(self) -> bool:
        """Whether some action may be illegal somewhere."""
        masked = bool(self.task.simulators[0].masks) if self.mapped else self.task.masked
        return masked or not all(self.usable.tolist())

    def allowed(self, states: np.ndarray) -> np.ndarray:
        """(N, A) which listed actions are legal."""
        if not self.mapped:
            return self.task.allowed(states) & self.usable
        masks = self.task.simulators[0].masks
        return masks(states) if masks else np.ones((len(states), len(self.actions)), bool)

    def legal_values(self, states: np.ndarray, values: Values | None, reported: np.ndarray | None = None) -> np.ndarray:
        """(N, A) the `values` of the states, or zeros, with minus infinity for illegal actions.

        `reported` replaces what the environment has been seen to report.
        """
        if values is not None and reported is None and not (self.restricted or self.guard):
            return values(states)
        allowed = self.allowed(states) if reported is None else self.task.allowed(states, reported) & self.usable
        if not (possible := allowed.any(1)).all():
            stuck = self.observations.decode(states[possible.argmin()])
            raise InputError(f"action_mask leaves no action that there is data for at the observation {stuck}.")
        allowed = self.guard.narrowed(states, allowed) if self.guard else allowed
        return np.where(allowed, 0.0 if values is None else values(states), -np.inf)

    def modelled_values(self, states: np.ndarray, values: Values) -> np.ndarray:
        """`legal_values` at states that a model made up. Where none is legal, the model has missed an ending."""
        return (
            np.where(legal_or_all(self.allowed(states)), values(states), -np.inf) if self.restricted else values(states)
        )

    def greedy(self, states: np.ndarray, policy: Values) -> np.ndarray:
        """The best legal actions by action values, or an actor's own."""
        return policy(states) if self.actions.continuous else self.modelled_values(states, policy).argmax(1)

    def uniform(self, states: np.ndarray) -> np.ndarray:
        """The behaviour that knows nothing but the mask."""
        if not self.restricted:
            return self.actions.uniform(len(states))
        legal = np.isfinite(self.legal_values(states, None))
        return legal / legal.sum(1, keepdims=True)

    def ended(self, samples: Samples) -> Samples:
        """`samples`, with the steps that meet the deadline marked as endings."""
        if self.deadline is None:
            return samples
        return replace(samples, terminated=np.maximum(samples.terminated, self.deadline.due(samples.states)))

    def discounts(self, samples: Samples) -> np.ndarray:
        """(N,) gamma, or 0 at an ending. A time limit that nothing observed announces is none."""
        return self.gamma * (1 - self.ended(samples).terminated)


class LoopDomain(Domain):
    """The views of the task's loop. Around a controller, a continuous action is a correction from -1 to 1."""

    def __init__(self, task: Task):
        super().__init__(task)
        assert task.loop is not None
        self.loop, self.layout = task.loop, task.loop.layout
        if self.actions.continuous and self.loop.controlled:
            self.actions = ContinuousActions(spaces.Box(-1, 1, (self.actions.size,), np.float64))

    @property
    def restricted(self) -> bool:
        return not self.actions.continuous and (self.task.masked or self.loop.max_change is not None)

    def allowed(self, states: np.ndarray) -> np.ndarray:
        return self.loop.allowed(states)


def legal_or_all(allowed: np.ndarray) -> np.ndarray:
    """(N, A) `allowed`, with every action open in a state that has none. Such a state is usually terminal."""
    return allowed | ~allowed.any(1, keepdims=True)
