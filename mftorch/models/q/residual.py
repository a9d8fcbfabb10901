"""A fitted policy with one more linear layer, which the real returns have taught."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mftorch.models.q.actor import Actor, Quadratic
from mftorch.models.q.features import Features
from mftorch.models.q.q_function import ActionValues, outputs_of


@dataclass
class Residual:
    """What is added to a state's value, and then to each action's value or each part of the best action."""

    features: Features
    weights: Tensor  # (F, 1 + C) float64

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return outputs_of(self._forward, self.features.inputs, states)

    def of_tensor(self, states: Tensor) -> Tensor:
        return self._forward(self.features.scaling(states).float())

    def _forward(self, inputs: Tensor) -> Tensor:
        return self.features(inputs).double() @ self.weights

    def state_dict(self) -> dict[str, Any]:
        return {"features": self.features.state_dict(), "weights": self.weights}


@dataclass
class CorrectedValues(ActionValues):
    base: ActionValues
    residual: Residual

    def __call__(self, states: np.ndarray) -> np.ndarray:
        added = self.residual(states)
        return self.base(states) + added[:, :1] + added[:, 1:]

    def of_tensor(self, states: Any) -> Tensor:
        added = self.residual.of_tensor(states)
        return self.base.of_tensor(states) + added[:, :1] + added[:, 1:]

    def ranking(self, states: np.ndarray) -> np.ndarray:
        return self(states) if self._ranks else self.base.ranking(states)

    def __post_init__(self) -> None:
        self._ranks = bool(self.residual.weights[:, 1:].any())

    def state_dict(self) -> dict[str, Any]:
        return {"kind": "corrected", "base": self.base.state_dict(), "residual": self.residual.state_dict()}


@dataclass
class CorrectedActor(Actor):
    """`Q(u)` gains a level, `steepness - 1` times its own advantage, and a slope along that advantage's gradient.
    It so stays a normalised advantage function, whose maximum has moved, though no further than `reach`."""

    base: Actor
    residual: Residual
    steepness: float
    reach: Tensor  # (2, K) the least and the most by which the real actions differed from the base's

    def __post_init__(self) -> None:
        self.actions, self._moves = self.base.actions, bool(self.residual.weights[:, 1:].any())

    def best(self, states: np.ndarray) -> np.ndarray:
        best = self.base.best(states)
        return (
            self._moved(torch.from_numpy(best), torch.from_numpy(self.residual(states))).numpy()
            if self._moves
            else best
        )

    def of_tensor(self, states: Any) -> Tensor:
        return self._moved(self.base.of_tensor(states), self.residual.of_tensor(states))

    def quadratic(self, states: np.ndarray) -> Quadratic:
        (value, best, root), added = self.base.quadratic(states), self.residual(states)
        moved = self._moved(torch.from_numpy(best), torch.from_numpy(added)).numpy()
        shift, slope = (np.einsum("nk,nkj->nj", part, root) for part in (moved - best, added[:, 1:]))
        gain = (shift * (2 * slope - self.steepness * shift)).sum(1)
        return Quadratic(value + added[:, 0] + gain, moved, root * self.steepness**0.5)

    def _moved(self, best: Tensor, added: Tensor) -> Tensor:
        shift = torch.minimum(
            torch.maximum(added[:, 1:] / self.steepness, self.reach[0].to(added)), self.reach[1].to(added)
        )
        return (best.double() + shift).float().clamp(-1, 1).double() if self._moves else best.double()

    def state_dict(self) -> dict[str, Any]:
        parts = {"base": self.base.state_dict(), "residual": self.residual.state_dict()}
        return {"kind": "corrected", **parts, "steepness": self.steepness, "reach": self.reach}
