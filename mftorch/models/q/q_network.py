"""The Q-network that Q(lambda) trains."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mftorch.models.q.layers import Inputs, Layers, Scale
from mftorch.models.q.q_function import ActionValues, outputs_of

# Advantage learning (Baird, 1999): the network holds each action's gap to the best this many times enlarged, so that
# small gaps survive its errors.
ENLARGED = 3.0
_LEAD = 0.5  # the scale of the advantages' outputs beside the value's


def duelling(outputs: Tensor) -> Tensor:
    """(N, A) values with enlarged gaps, from a state's value and each action's lead."""
    leads = outputs[:, 1:]
    return torch.add(outputs[:, :1], leads - leads.mean(1, keepdim=True), alpha=_LEAD)


def narrowed(values: Tensor) -> Tensor:
    """(N, A) `values` with their gaps to the best at their true size."""
    best = values.amax(1, keepdim=True)
    return best + (values - best) / ENLARGED


@dataclass
class QNetwork(ActionValues):
    inputs: Inputs
    layers: Layers
    scale: Scale

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return outputs_of(self._forward, self.inputs, states)

    def ranking(self, states: np.ndarray) -> np.ndarray:
        return outputs_of(self.layers.forward, self.inputs, states)[:, 1:]

    def of_tensor(self, states: Any) -> Tensor:
        return self._forward(self.inputs(states))

    def _forward(self, inputs: Tensor) -> Tensor:
        return self.scale(narrowed(duelling(self.layers(inputs))))

    def state_dict(self) -> dict[str, Any]:
        parts = {
            "inputs": self.inputs.state_dict(),
            "layers": dict(self.layers.state_dict()),
            "scale": vars(self.scale),
        }
        return {"kind": "q_network", **parts}
