"""A policy in the task's loop: the controller with a learned correction (Silver et al., 2018), or a network alone."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from scipy.special import ndtri

from mftorch.data.arrays import beside, namespace
from mftorch.errors import InputError
from mftorch.models.q.actor import Actor
from mftorch.models.q.q_function import ActionValues
from mftorch.tasks.loop import Loop

_FADING = 0.25  # of a column's range in training: so far beyond it, nothing is left of the correction
PERSISTENCE = 0.6  # of the noise from one step to the next, so that a slow plant shows its effect


@dataclass
class LoopPolicy:
    """`base` is the solver's actor or Q-function on views. Without one, this is the controller itself.

    A continuous action is the controller's plus `share` of the actor's, in multiples of `unit`. A listed one is the
    controller's, unless another's value leads by more than `margin`. Outside the `box` that training covered, both
    fade to the controller's. `dither` is the noise with which to collect, in multiples of `unit`.
    """

    loop: Loop
    unit: np.ndarray
    base: ActionValues | Actor | None = None
    share: float = 1.0
    margin: float = 0.0
    box: np.ndarray | None = None  # (2, V)
    dither: float = 0.0

    def act(self, views: np.ndarray, legal: np.ndarray | None = None) -> np.ndarray:
        """The encoded actions."""
        loop = self.loop
        return loop.actions.held(self.wanted(views)) if loop.table is None else self.ranked(views, legal).argmax(1)

    def wanted(self, views: Any) -> Any:
        """(N, K) continuous actions, for an array or a tensor."""
        loop, middle = self.loop, beside(views, (self.loop.low + self.loop.high) / 2)
        values = loop.own(views) if loop.controlled else middle + 0 * views[:, :1]
        if isinstance(actor := self.base, Actor) and self.share:
            best = actor.best(views) if namespace(views) is np else actor.of_tensor(views).double()
            away = loop.corrections(best, self.unit) if loop.controlled else beside(views, loop.actions.reach) * best
            values = values + self.share * self._covered(views) * away
        return loop.bounded(values, views)

    def ranked(self, views: Any, legal: Any = None) -> Any:
        """(N, A) the values of listed actions, with minus infinity for those that the policy may not take."""
        loop, xp = self.loop, namespace(views)
        allowed, numbers = loop.allowed(views, legal), beside(views, np.arange(len(loop.actions)))
        values = 0 * views[:, :1] * numbers
        if self.base is not None:
            values = self.base(views) if xp is np else self.base.of_tensor(views)
        if loop.controlled:
            own = loop.nearest(loop.own(views), allowed)[:, None] == numbers
            leads = (values - (values * own).sum(1)[:, None]) * self._covered(views)
            allowed = own | (allowed & (leads > (self.margin if self.share else np.inf)))
        return xp.where(allowed, values, beside(views, -np.inf))

    def scaled(self, noise: Any, size: Any) -> Any:
        """(N, K) standard normal noise, without its tails, at this size in units. A listed action is moved by up to a
        unit, with twice the `size` as the chance."""
        if self.loop.table is None:
            return beside(noise, size * self.unit) * noise.clip(-2, 2)
        least = -ndtri(np.clip(size, 1e-12, 0.5))
        return beside(noise, self.unit / 2) * noise.clip(-2, 2) * (abs(noise) > beside(noise, least))

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """The continuous actions, or the listed ones' values, for states that come without their past."""
        views = self.views(states)
        return self.act(views) if self.loop.table is None else self.ranked(views)

    def values(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """(N,) the solver's value of each continuous action."""
        if not isinstance(self.base, Actor):
            raise InputError("So far the policy is the controller alone, which has no action values.")
        views = self.views(states, live=False)
        if self.loop.controlled:
            actions = self.loop.coordinates(actions - self.loop.own(views), self.unit)
        return self.base.values(views, actions)

    def views(self, states: np.ndarray, live: bool = True) -> np.ndarray:
        """One state at a time is the policy at work, where a controller that keeps state must go on keeping it."""
        loop, controller = self.loop, self.loop.task.controller
        loop.require_no_past("Use learner.agent(), which keeps it.", controller=True)
        own = controller and (controller if live and len(states) == 1 else controller.at)(states)
        return loop.view(states, None, own)

    def _covered(self, views: Any) -> Any:
        """(N, 1) from 1 inside the box to 0 well outside it."""
        if self.box is None:
            return 1.0
        xp, (low, high) = namespace(views), self.box
        scale = beside(views, _FADING * (high - low) + 1e-6 * np.abs(high) + 1e-100)
        beyond = xp.maximum(beside(views, low) - views, views - beside(views, high)) / scale
        return (1 - xp.amax(beyond, 1)[:, None]).clip(0, 1)

    def state_dict(self) -> dict[str, Any]:
        state = {item.name: getattr(self, item.name) for item in fields(self)[1:]}
        return state | {"kind": "loop", "base": self.base and self.base.state_dict()}


class Dithered:
    """A policy in `count` numbered lanes, with noise of `size` units. That and `persistence` may be (count, 1)."""

    def __init__(
        self, policy: LoopPolicy, size: Any, count: int, rng: np.random.Generator, persistence: Any = PERSISTENCE
    ):
        self.policy, self.size, self.persistence, self.rng = policy, size, persistence, rng
        self.noise = rng.standard_normal((count, policy.loop.size))

    def __call__(self, lanes: np.ndarray, views: np.ndarray, legal: np.ndarray | None = None) -> np.ndarray:
        loop, actions = self.policy.loop, self.policy.act(views, legal)
        if not np.any(self.size):
            return actions
        fresh = self.rng.standard_normal(self.noise.shape)
        self.noise = self.persistence * self.noise + np.sqrt(1 - self.persistence**2) * fresh
        return loop.sent(views, loop.values(actions) + self.policy.scaled(self.noise, self.size)[lanes], legal)
