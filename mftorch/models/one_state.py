"""The default network's values for a single state.

There a PyTorch call costs more than its arithmetic. So the layers are folded into a few NumPy products, and what
`Head` does is done on plain numbers. The tests hold the two ways to the same result.
"""

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from mftorch.models.features import Features
from mftorch.models.last_layer import OUTER_SLOPE, Head


class OneState:
    def __init__(self, features: Features, head: Head, offset: float):
        def array(tensor: Tensor) -> np.ndarray:
            return np.ascontiguousarray(tensor.detach().cpu().numpy(), float)

        first, first_bias, self.second, self.second_bias = map(array, features.body.parameters())
        self.first = np.concatenate([first, array(features.slopes.T)])
        self.first_bias = np.concatenate([first_bias, array(features.offsets)])
        self.width, self.actions, local = len(first), len(head.roots), len(features.centres)
        last = array(torch.cat([head.weights, *head.roots], 1))
        # The last column sums the local features, which have not been normalised yet.
        self.local = np.c_[last[:local], np.ones(local)]
        self.body, self.body_mean = np.zeros((self.width, last.shape[1] + 1)), np.zeros(self.width)
        if features.body_mean is not None and features.body_scale is not None:
            self.body[:, :-1], self.body_mean = last[local:] * float(features.body_scale), array(features.body_mean)
        self.scaling, self.cap, self.cautious = features.scaling, head.cap, head.cautious
        self.range, self.spread = (float(head.lowest), float(head.highest)), float(head.spread)
        self.mean = float(head.mean) + offset

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """(1, A) for (1, D)."""
        sums = self.first.dot(self.scaling(states)[0]) + self.first_bias
        hidden, closeness = sums[: self.width], sums[self.width :]
        hidden = self.second.dot(hidden * expit(hidden)) + self.second_bias
        outputs = np.exp(closeness - closeness[closeness.argmax()]).dot(self.local)
        outputs = outputs / outputs[-1] + (hidden * expit(hidden) - self.body_mean).dot(self.body)
        count, (first, full), (lowest, highest), values = self.actions, self.cap, self.range, []
        numbers, sketch = outputs[: 2 * count + 1].tolist(), outputs[2 * count + 1 : -1].reshape(count, -1)
        error = numbers[-1] if self.cautious and numbers[-1] > 0 else 0.0
        for action, leverage in enumerate(np.vecdot(sketch, sketch).tolist()):
            value, average = numbers[action], numbers[count + action]
            if not lowest <= value <= highest:
                bound = lowest if value < lowest else highest
                value = bound + OUTER_SLOPE * (value - bound)
            if average < value and leverage > first:
                value += (average - value) * ((leverage - first) / (full - first) if leverage < full else 1)
            values.append((value - (error * leverage**0.5 if leverage < 1 else error)) * self.spread + self.mean)
        return np.array([values])
