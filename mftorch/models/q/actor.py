"""Policies for continuous actions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mftorch.models.q.layers import Inputs, Layers, Scale
from mftorch.models.q.q_function import in_chunks, outputs_of

if TYPE_CHECKING:
    from mftorch.tasks.continuous import ContinuousActions


class Quadratic(NamedTuple):
    """A normalised advantage function (Gu et al., 2016) in N states. Its maximum is the actor's action.

    Actions are in coordinates from -1 to 1, and `Q(u) = value - |(u - best) @ root|²`.
    """

    value: np.ndarray  # (N,)
    best: np.ndarray  # (N, K)
    root: np.ndarray  # (N, K, K)

    def __call__(self, coordinates: np.ndarray) -> np.ndarray:
        """(N, C) the values of (N, C, K) actions."""
        return self.value[:, None] - np.square((coordinates - self.best[:, None]) @ self.root).sum(-1)


class Actor(ABC):
    actions: "ContinuousActions"

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """(N, K) the encoded actions."""
        return self.actions.at(self.best(states))

    def best(self, states: np.ndarray) -> np.ndarray:
        return in_chunks(lambda rows: self.of_tensor(states[rows]), len(states))

    def values(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """(N,) the value of each state's encoded action."""
        return self.quadratic(states)(self.actions.coordinates(actions)[:, None])[:, 0]

    @abstractmethod
    def of_tensor(self, states: Any) -> Tensor:
        """(N, K) the coordinates of the best actions."""

    @abstractmethod
    def quadratic(self, states: np.ndarray) -> Quadratic: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...


@dataclass
class Critic:
    """`curvature` puts out what the best action adds to the state's value, and then the root's lower triangle."""

    value: Layers
    scale: Scale
    curvature: Layers
    unit: float  # of advantages


def triangle(outputs: Tensor, size: int) -> Tensor:
    """(N, K, K) roots from a curvature's outputs. They start as the identity, where their gradient is not 0."""
    rows, columns = torch.tril_indices(size, size, device=outputs.device)
    root = outputs.new_zeros(len(outputs), size, size)
    root[:, rows, columns] = outputs[:, 1:]
    return (root + torch.eye(size, dtype=root.dtype, device=root.device)) / size**0.5


@dataclass
class NetworkActor(Actor):
    actions: "ContinuousActions"
    inputs: Inputs
    mean: Layers
    critic: Critic | None = None  # None while it is being trained

    def best(self, states: np.ndarray) -> np.ndarray:
        return outputs_of(self._forward, self.inputs, states).astype(float)

    def of_tensor(self, states: Any) -> Tensor:
        return self._forward(self.inputs(states))

    def _forward(self, inputs: Tensor) -> Tensor:
        return self.mean.forward(inputs).clamp(-1, 1)

    def quadratic(self, states: np.ndarray) -> Quadratic:
        critic = self.critic
        assert critic is not None

        def outputs(rows: slice) -> Tensor:
            inputs = self.inputs(states[rows])
            curved = critic.curvature(inputs)
            value = critic.scale(critic.value(inputs)) + critic.unit * curved[:, :1]
            return torch.cat([value, triangle(curved, self.actions.size).flatten(1).double() * critic.unit**0.5], 1)

        table, size = in_chunks(outputs, len(states)), self.actions.size
        return Quadratic(table[:, 0], self.best(states), table[:, 1:].reshape(-1, size, size))

    def state_dict(self) -> dict[str, Any]:
        state = {"kind": "actor", "inputs": self.inputs.state_dict(), "mean": dict(self.mean.state_dict())}
        state["body"] = self.mean.kind
        if (critic := self.critic) is None:
            return state
        networks = {name: dict(getattr(critic, name).state_dict()) for name in ("value", "curvature")}
        return state | networks | {"scale": vars(critic.scale), "unit": critic.unit}
