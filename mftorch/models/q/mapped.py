"""A simulator's policy, acting on the real system through the task's state map."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from mftorch.data.arrays import beside
from mftorch.data.layout import Layout
from mftorch.errors import InputError
from mftorch.models.q.actor import Actor, Quadratic
from mftorch.models.q.q_function import ActionValues


@dataclass
class StateMap:
    """From real states to those of the `layout`. A map that is a `matrix` is saved and exported with the policy.
    Any other is the user's `function`, which has to be named again on loading."""

    layout: Layout
    function: Callable[[np.ndarray], np.ndarray] | None
    matrix: np.ndarray | None = None  # (1 + D, D') the constant, then each column's part

    def __call__(self, states: Any) -> Any:
        if self.matrix is not None:
            mapped = states @ beside(states, self.matrix[1:]) + beside(states, self.matrix[0])
            return mapped + (mapped.round() - mapped) * beside(states, self.layout.discrete)
        if self.function is None or isinstance(states, Tensor):
            raise InputError("This policy acts through a state_map that is not linear, which ONNX cannot hold.")
        return self.function(states)

    def state_dict(self) -> dict[str, Any]:
        return {"layout": vars(self.layout), "matrix": self.matrix}


@dataclass
class MappedValues(ActionValues):
    low: ActionValues
    map: StateMap

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return self.low(self.map(states))

    def of_tensor(self, states: Any) -> Tensor:
        return self.low.of_tensor(self.map(states))

    def state_dict(self) -> dict[str, Any]:
        return {"kind": "mapped", "low": self.low.state_dict(), "map": self.map.state_dict()}


@dataclass
class MappedActor(Actor):
    low: Actor
    map: StateMap

    def __post_init__(self) -> None:
        self.actions = self.low.actions

    def of_tensor(self, states: Any) -> Tensor:
        return self.low.of_tensor(self.map(states))

    def quadratic(self, states: np.ndarray) -> Quadratic:
        return self.low.quadratic(self.map(states))

    def state_dict(self) -> dict[str, Any]:
        return {"kind": "mapped", "low": self.low.state_dict(), "map": self.map.state_dict()}
