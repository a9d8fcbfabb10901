"""The features under a neural Q-function's last layer."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.data.layout import Layout
from mftorch.errors import InputError
from mftorch.models.devices import on_device
from mftorch.models.points import farthest_points
from mftorch.models.scaling import Scaling

_ROWS_PER_CENTRE = 6
_MOST_EXACT_STATES = 1024
_FLOOR = 2e-9  # keeps products of features clear of subnormal numbers, which are many times slower


@dataclass
class Features:
    """Normalised radial basis features, which are local, followed by a network's, which generalise."""

    scaling: Scaling
    centres: Tensor  # (K, inputs)
    width: float
    exact: bool  # every state seen has a feature of its own
    body: nn.Module
    body_mean: Tensor | None = None  # None until the network has been trained
    body_scale: Tensor | None = None

    def __post_init__(self) -> None:
        self.slopes = self.centres.T / self.width**2
        self.offsets = -0.5 * self.centres.square().sum(1) / self.width**2
        if self.body_mean is not None and self.body_scale is not None:
            self._shift = -self.body_mean * self.body_scale

    @classmethod
    def covering(
        cls,
        layout: Layout,
        states: np.ndarray,
        most: int,
        body: Callable[[int, int], nn.Module],
        device: torch.device,
        rng: np.random.Generator,
        most_exact: int = _MOST_EXACT_STATES,
    ) -> Features:
        """Features with at `most` this many centres, which cover the states."""
        scaling = Scaling.of(layout, states)
        states = states[rng.permutation(len(states))[:30_000]]
        distinct = np.unique(states, axis=0) if len(layout) <= 64 else states
        repeated = layout.discrete.all() or len(distinct) <= len(states) / _ROWS_PER_CENTRE
        exact = bool(repeated and len(distinct) <= most_exact)
        points = torch.as_tensor(scaling(distinct if exact else states[:4000]), device=device).float()
        centres = points
        if not exact:
            centres = points[farthest_points(points, max(1, min(most, len(states) // _ROWS_PER_CENTRE)))]
            for _ in range(2):
                nearest = torch.cdist(points, centres).argmin(1)
                members = nn.functional.one_hot(nearest, len(centres)).to(points)
                centres = (centres + members.T @ points) / (1 + members.sum(0))[:, None]
        width = 1.0
        if len(centres) > 1:
            gaps = torch.cdist(centres.double(), centres.double()).kthvalue(2).values
            width = max(float(0.2 * gaps.min() if exact else 0.7 * gaps.median()), 5e-3)
        network = body(scaling.width, int(rng.integers(2**62)))
        return cls(scaling, centres, width, exact, network.to(device).eval())

    def inputs(self, states: np.ndarray) -> Tensor:
        inputs = torch.from_numpy(self.scaling(states).astype(np.float32))
        return inputs if self.centres.is_cpu else inputs.to(self.centres.device)

    def __call__(self, inputs: Tensor) -> Tensor:
        local = inputs.mm(self.slopes).add_(self.offsets).softmax(1).clamp_(min=_FLOOR)
        if self.body_scale is None:
            return local
        return torch.cat([local, torch.addcmul(self._shift, self.body(inputs), self.body_scale)], 1)

    @torch.no_grad()
    def standardise(self, inputs: Tensor) -> None:
        """Give the trained network's features mean 0 and a total variance of 1."""
        outputs = self.body.eval()(inputs)
        self.body_mean = outputs.mean(0)
        self.body_scale = outputs.var(0, correction=0).sum().clamp(min=1e-6).rsqrt()
        self.__post_init__()

    def frozen(self) -> Features:
        return replace(self, body=deepcopy(self.body).requires_grad_(False))

    def state_dict(self) -> dict[str, Any]:
        kept = ("centres", "width", "exact", "body_mean", "body_scale")
        return {name: getattr(self, name) for name in kept} | {
            "scaling": [torch.tensor(self.scaling.centre), torch.tensor(self.scaling.scale)],
            "body": dict(self.body.state_dict()),
        }

    @classmethod
    def restore(
        cls, state: dict[str, Any], layout: Layout, body: Callable[[int], nn.Module], device: torch.device
    ) -> Features:
        scaling = Scaling(layout, *(part.numpy() for part in state["scaling"]))
        network = body(scaling.width)
        try:
            network.load_state_dict(state["body"])
        except RuntimeError as error:
            raise InputError(f"The network is not the one that was saved: {error}") from None
        moved = on_device(state, device)
        moved.update(scaling=scaling, body=network.to(device).eval().requires_grad_(False))
        return cls(**moved)
