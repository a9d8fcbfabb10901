"""The networks that the solvers train, with their inputs and outputs kept at unit scale."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.data.layout import Layout
from mftorch.errors import InputError
from mftorch.models.scaling import Scaling

_FURTHEST = 10.0  # standard deviations of an input
_MEMORY = 0.9  # of the outputs' scale, from one rollout to the next

type Body = Callable[[int], nn.Module]  # from the number of inputs to a module of features


class Stack(nn.Sequential):
    """Its layers have no hooks. At these sizes, looking for them costs as much as the arithmetic."""

    def forward(self, inputs: Tensor) -> Tensor:
        for layer in self:
            inputs = layer.forward(inputs)
        return inputs


def body(inputs: int, width: int, kind: str) -> nn.Module:
    """Two layers: `normed` for bootstrapped values, `smooth` for policy gradients, or `plain`."""
    first, second = nn.Linear(inputs, width), nn.Linear(width, width)
    if kind == "normed":
        return Stack(first, nn.ReLU(), second, nn.LayerNorm(width), nn.ReLU())
    if kind == "plain":
        return Stack(first, nn.ReLU(), second, nn.ReLU())
    for layer in (first, second):
        nn.init.orthogonal_(layer.weight, 2**0.5)
        nn.init.zeros_(layer.bias)
    return Stack(first, nn.Tanh(), second, nn.Tanh())


class Layers(nn.Module):
    """A body under one linear layer, whose outputs start near 0."""

    def __init__(self, features: Body, inputs: int, outputs: int, kind: str):
        super().__init__()
        self.kind = kind  # of the default body, so that it can be made again
        self.body = features(inputs).float().eval()
        self.top = nn.Linear(self.body(torch.zeros(2, inputs, dtype=torch.float32)).shape[1], outputs).float()
        nn.init.orthogonal_(self.top.weight, 0.01)
        nn.init.zeros_(self.top.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.top.forward(self.body(inputs))

    def restore(self, state: dict[str, Any]) -> Self:
        try:
            self.load_state_dict(state)
        except RuntimeError as error:
            raise InputError(f"The network is not the one that was saved: {error}") from None
        return self

    def frozen(self) -> Self:
        return deepcopy(self).eval().requires_grad_(False)


class Inputs:
    """States as a network's inputs, standardised by the moments of all the states seen."""

    def __init__(self, layout: Layout, device: torch.device):
        self.layout, self.device, self.count = layout, device, 0
        self.mean, self.variance = np.zeros(len(layout)), np.zeros(len(layout))
        self.scaling = Scaling(layout, self.mean, np.ones(len(layout)))
        self.width = self.scaling.width

    def __call__(self, states: Any) -> Tensor:
        """For an array, or for a tensor that is being traced."""
        scaled = self.scaling(states)
        if isinstance(scaled, Tensor):
            return scaled.clamp(-_FURTHEST, _FURTHEST).float()
        inputs = torch.from_numpy(np.minimum(np.maximum(scaled, -_FURTHEST), _FURTHEST).astype(np.float32))
        return inputs if self.device.type == "cpu" else inputs.to(self.device)

    def see(self, states: np.ndarray) -> None:
        share, shift = len(states) / (self.count + len(states)), states.mean(0) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * states.var(0)
        self.load_state_dict(
            {"count": self.count + len(states), "mean": self.mean + share * shift, "variance": variance}
        )

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def load_state_dict(self, state: dict[str, Any]) -> Self:
        self.count, self.mean, self.variance = state["count"], np.asarray(state["mean"]), np.asarray(state["variance"])
        self.scaling = Scaling.with_moments(self.layout, self.mean, np.sqrt(self.variance))
        return self


class Scale:
    """The level and the spread of the values that a network puts out at unit scale (van Hasselt et al., 2016)."""

    def __init__(self, level: float = 0.0, spread: float = 0.0):
        self.level, self.spread = level, spread

    def __call__(self, outputs: Tensor) -> Tensor:
        return outputs.double() * self.spread + self.level

    def standardised(self, values: Tensor) -> Tensor:
        return ((values - self.level) / self.spread).float()

    def centre(self, error: Tensor, discounts: Tensor, share: float = 1.0) -> float:
        """Move all values by this share of the constant that cancels their typical one-step `error`.

        Left to the network, the level would move first where the policy already goes, and so hold it there.
        """
        shift = share * float(error / (1.001 - discounts.mean()))
        self.level += shift
        return shift

    @torch.no_grad()
    def follow(self, targets: Tensor, *layers: nn.Linear) -> None:
        """Move toward the moments of `targets`, and change the last `layers` so that their values stay as they are.

        A layer's first output is a value, and any others are differences of values.
        """
        kept = _MEMORY if self.spread else 0.0
        level = kept * self.level + (1 - kept) * float(targets.mean())
        spread = (kept * self.spread**2 + (1 - kept) * float((targets - level).square().mean())) ** 0.5
        spread = max(spread, 1e-4 * abs(level)) or self.spread
        for layer in layers if self.spread else ():
            layer.weight.mul_(self.spread / spread)
            layer.bias.mul_(self.spread / spread)
            layer.bias[0] += (self.level - level) / spread
        self.level, self.spread = level, spread
