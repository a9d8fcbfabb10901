"""Action probabilities from action values. An illegal action has the value minus infinity."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_LOOSENESS = 0.2


def epsilon_greedy(values: Tensor, epsilon: float) -> Tensor:
    """(N, A) probabilities: a uniform legal action with chance `epsilon`, and otherwise one of the best."""
    legal = values.isfinite().to(values)
    best = (values == values.amax(1, keepdim=True)).to(values)
    return epsilon * legal / legal.sum(1, keepdim=True) + (1 - epsilon) * best / best.sum(1, keepdim=True)


def loosely_greedy(values: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """The policy with which to look around in a model or a simulator."""
    return lambda states: epsilon_greedy(torch.from_numpy(values(states)), _LOOSENESS).numpy()


def legal_or_all(allowed: np.ndarray) -> np.ndarray:
    """(N, A) `allowed`, with every action open in a state that has none. Such a state is usually terminal."""
    return allowed | ~allowed.any(1, keepdims=True)
