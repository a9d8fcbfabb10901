"""What stands between a policy and a plant: the user's controller, a memory of the past, and limits.

A policy in such a loop acts on views. A view holds a state, the earlier states and actions, and what the controller
would do. The methods that take `Any` work on arrays, and on the tensors of a policy that is being exported.
"""

from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from mftorch.data.arrays import beside, namespace
from mftorch.data.layout import Layout
from mftorch.data.transitions import LARGEST, numbers
from mftorch.errors import InputError
from mftorch.settings import checked

if TYPE_CHECKING:
    from mftorch.tasks.task import Task

MAX_HISTORY, MAX_COLUMNS = 64, 64
_BOLDNESS = 2.0


class Loop:
    def __init__(self, task: "Task", safe: Callable[[Any], Any] | None, history: int, max_change: Any):
        if not (safe is None or callable(safe)):
            raise InputError(f"safe must be a function of one observation, not {type(safe).__name__}.")
        if len(task.layout) > MAX_COLUMNS:
            raise InputError(
                f"controller, safe, history and max_action_change need a model of the plant, which takes at most "
                f"{MAX_COLUMNS} observation columns. The task has {len(task.layout):,}."
            )
        self.task, self.safe, self.history = task, safe, checked("history", history, int, 0, MAX_HISTORY)
        self.actions: Any = task.actions
        self.controlled, self.columns, self.size = task.controller is not None, len(task.layout), self.actions.size
        self.table = None if self.actions.continuous else self.actions.values.astype(float).reshape(-1, self.size)
        codec: Any = task.actions
        ends = (codec.low, codec.high) if self.table is None else self.table
        self.low, self.high = np.min(ends, 0), np.max(ends, 0)
        self.max_change = None if max_change is None else self._checked_change(max_change)
        self.lags = max(self.history, max_change is not None)  # of the actions
        self.memory_size = self.history * self.columns + self.lags * self.size + bool(self.lags)
        self._plain = ~task.layout.discrete & (task.layout.periods == 0)
        self.layout = self._layout()

    @property
    def facts(self) -> dict[str, Any]:
        """Plain values that are equal for loops whose views mean the same."""
        change = None if self.max_change is None else self.max_change.tolist()
        return {"history": self.history, "max_action_change": change, "controlled": self.controlled}

    @property
    def spacing(self) -> np.ndarray:
        """(K,) the widest gap between neighbouring listed actions."""
        axes = np.zeros((self.size, 1)) if self.table is None else self.table.T
        return np.array([np.diff(np.unique(axis)).max(initial=0) for axis in axes])

    def view(self, states: Any, memory: Any, own: Any) -> Any:
        """A memory of zeros starts an episode. The past is then taken to be as the present is.

        Earlier states are shown by how they differ from this one, which a network would not see in their levels.
        """
        xp, parts = namespace(states), [states]
        if self.controlled:
            own = self.bounded(own)
        if self.lags:
            usual = own if self.controlled else 0 * states[:, :1] + beside(states, (self.low + self.high) / 2)
            rest = xp.concatenate([states] * self.history + [usual] * self.lags, 1)
            parts += [xp.where(memory[:, -1:] > 0, memory[:, :-1], rest) - self._levels(states), memory[:, -1:]]
        return xp.concatenate([*parts, own] if self.controlled else parts, 1)

    def remembered(self, views: Any, values: Any) -> Any:
        """The memory after acting: the states and then the actions, each with the latest first, and a 1."""
        if not self.lags:
            return views[:, :0]
        states, split = views[:, : self.columns], self.history * self.columns
        past = views[:, self.columns : self.columns + self.memory_size - 1] + self._levels(states)
        seen = [states, past[:, : split - self.columns]] if self.history else []
        taken = [values, past[:, split : split + (self.lags - 1) * self.size]]
        return namespace(views).concatenate([*seen, *taken, 0 * values[:, :1] + 1], 1)

    def own(self, views: Any) -> Any:
        """(N, K) the controller's actions."""
        return views[:, -self.size :]

    def corrections(self, coordinates: Any, unit: np.ndarray) -> Any:
        """(N, K) what an actor's outputs from -1 to 1 add to the controller's actions. Small ones count in multiples
        of `unit`, and large ones for more, so that fine noise does not rule out a bold move."""
        return beside(coordinates, unit) * coordinates * (1 + _BOLDNESS * coordinates**2)

    def coordinates(self, corrections: np.ndarray, unit: np.ndarray) -> np.ndarray:
        """The inverse of `corrections`."""
        root = (3 * _BOLDNESS) ** 0.5
        return 2 / root * np.sinh(np.arcsinh(1.5 * root * corrections / unit) / 3)

    def values(self, actions: Any) -> Any:
        """(N, K) encoded actions in the environment's own numbers."""
        return actions if self.table is None else beside(actions, self.table)[actions]

    def bounded(self, values: Any, views: Any = None) -> Any:
        """(N, K) `values` within the actions' bounds and, after these views, within the limit on their change."""
        xp = namespace(values)
        if views is not None and self.max_change is not None:
            last, reach = self._reach(views)
            # Rounding to single precision must not carry an action past the limit.
            reach = reach - beside(views, np.minimum(2e-7 * np.maximum(-self.low, self.high), self.max_change / 2))
            values = xp.minimum(xp.maximum(values, last - reach), last + reach)
        return xp.minimum(xp.maximum(values, beside(values, self.low)), beside(values, self.high))

    def allowed(self, views: Any, legal: Any = None) -> Any:
        """(N, A) the listed actions that are `legal` and within reach. Where none is both, the mask prevails."""
        legal = self.task.allowed(views[:, : self.columns]) if legal is None else legal
        if self.max_change is None:
            return legal
        last, reach = self._reach(views)
        near = legal & ((abs(beside(views, self.table) - last[:, None]) > (1 + 1e-6) * reach[:, None]).sum(2) == 0)
        return near | (legal & (near.sum(1) == 0)[:, None])

    def nearest(self, values: Any, allowed: Any) -> Any:
        """(N,) the allowed listed action nearest to each row of `values`."""
        ranges = beside(values, np.where(self.high > self.low, self.high - self.low, 1))
        gaps = abs((beside(values, self.table) - values[:, None]) / ranges).sum(2)
        return namespace(values).where(allowed, gaps, beside(values, np.inf)).argmin(1)

    def sent(self, views: np.ndarray, values: np.ndarray, legal: np.ndarray | None = None) -> np.ndarray:
        """The encoded actions nearest to `values` that may be sent after these views."""
        if self.table is None:
            return self.actions.held(self.bounded(values, views))
        return self.nearest(values, self.allowed(views, legal))

    def crossed(self, states: np.ndarray) -> np.ndarray:
        """(N,) whether each state lies outside the limits."""
        if self.safe is None or not len(states):
            return np.zeros(len(states), bool)
        answers: list[Any] = []
        try:
            answers.extend(map(self.safe, self.task.observations.decode_all(states)))
        except Exception as error:
            shown = self.task.observations.decode(states[len(answers)])
            raise InputError(
                f"safe raised {error!r} for {shown}. It gets one observation, which holds "
                f"{list(self.task.layout.names)}."
            ) from error
        found = numbers(answers, "what safe returned, which must be true or false,").ravel()
        if len(found) != len(states) or ((found != 0) & (found != 1)).any():
            raise InputError(f"safe must return one true or false for one observation, but gave {answers[0]!r}.")
        return found == 0

    def near(self, states: np.ndarray, margin: np.ndarray) -> np.ndarray:
        """(N,) whether the state, or one that is `margin` (D,) away, forward or backward, lies outside the limits."""
        moved = [self.task.layout.moved(states, shift) for shift in (margin, -margin) if margin.any()]
        return np.any([self.crossed(part) for part in (states, *moved)], 0)

    def require_no_past(self, instead: str, controller: bool = False) -> None:
        """For a use that has only observations. It may or may not be able to run a `controller` that keeps state."""
        keeps = not controller and self.task.controller is not None and self.task.controller.stateful
        if self.lags or keeps:
            cause = "history" if self.history else "max_action_change" if self.lags else "its controller's state"
            raise InputError(
                f"This policy depends on the past, through {cause}, so an observation is not enough. {instead}"
            )

    def _reach(self, views: Any) -> tuple[Any, Any]:
        """The last actions, and how far the next may be from them. A first action follows the controller's."""
        start, begun = (1 + self.history) * self.columns, self.columns + self.memory_size - 1
        free = (1 - views[:, begun : begun + 1]) * (0.0 if self.controlled else LARGEST)
        return views[:, start : start + self.size], beside(views, self.max_change) + free

    def _levels(self, states: Any) -> Any:
        level, none = states * beside(states, self._plain.astype(float)), 0 * states[:, :1]
        return namespace(states).concatenate([level] * self.history + [none] * (self.lags * self.size), 1)

    def _checked_change(self, given: Any) -> np.ndarray:
        change = numbers(given, "max_action_change").ravel()
        if len(change) not in (1, self.size) or (change <= 0).any():
            raise InputError(f"max_action_change must be one positive number or {self.size}, not {given!r}.")
        if ((1 + 1e-6) * change < self.spacing).any():
            raise InputError(
                f"max_action_change={given} is less than the {self.spacing.max():g} between neighbouring actions, so "
                "some could never be reached."
            )
        return np.broadcast_to(change, self.size).copy()

    def _layout(self) -> Layout:
        layout, others = self.task.layout, self.lags * self.size + bool(self.lags) + self.controlled * self.size

        def lagged(own: np.ndarray, rest: Any) -> np.ndarray:
            return np.concatenate([own, *[np.where(self._plain, rest, own)] * self.history, np.full(others, rest)])

        low, high = lagged(layout.low, -np.inf), lagged(layout.high, np.inf)
        names = (*layout.names, *(f"view_{column}" for column in range(self.columns, len(low))))
        return Layout(names, low, high, lagged(layout.discrete, False), lagged(layout.periods, 0.0))


class Running:
    """The loop in numbered lanes. Each has a memory, and a copy of the controller."""

    def __init__(self, loop: Loop):
        self.loop, self.controller = loop, loop.task.controller
        self.copies: dict[int, Any] = {}

    def start(self, lanes: np.ndarray, states: np.ndarray) -> np.ndarray:
        """The first views of new episodes."""
        if self.controller is not None:
            self.controller.examine(states)
            self.copies |= {lane: self.controller.fresh() for lane in lanes.tolist()}
        return self._views(lanes, states, np.zeros((len(states), self.loop.memory_size)))

    def advance(self, lanes: np.ndarray, views: np.ndarray, actions: np.ndarray, states: np.ndarray) -> np.ndarray:
        """The views that follow, once the encoded `actions` have led to `states`."""
        return self._views(lanes, states, self.loop.remembered(views, self.loop.values(actions)))

    def forked(self, count: int) -> "Running":
        """`count` lanes that all go on from where the first one is."""
        other = copy(self)
        other.copies = {lane: self.copies[0].twin() for lane in range(count) if self.copies}
        return other

    def _views(self, lanes: np.ndarray, states: np.ndarray, memory: np.ndarray) -> np.ndarray:
        own = self.controller and self.controller.each([self.copies[lane] for lane in lanes.tolist()], states)
        return self.loop.view(states, memory, own)
