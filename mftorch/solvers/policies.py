"""Action probabilities from action values. An illegal action has the value minus infinity."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mftorch.tasks.domain import Domain, Values
from mftorch.tasks.system import Policy

_LOOSENESS = 0.2


def epsilon_greedy(values: Tensor, epsilon: float) -> Tensor:
    """(N, A) probabilities: a uniform legal action with chance `epsilon`, and otherwise one of the best."""
    legal = values.isfinite().to(values)
    best = (values == values.amax(1, keepdim=True)).to(values)
    return epsilon * legal / legal.sum(1, keepdim=True) + (1 - epsilon) * best / best.sum(1, keepdim=True)


def loosely(domain: Domain, policy: Values) -> Policy:
    """The behaviour with which to look around in a simulator, for action values or an actor."""
    if domain.actions.continuous:
        return lambda states: domain.actions.box.around(policy(states), _LOOSENESS)
    return loosely_greedy(lambda states: domain.modelled_values(states, policy))


def loosely_greedy(values: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """The policy with which to look around in a model or a simulator."""
    return lambda states: epsilon_greedy(torch.from_numpy(values(states)), _LOOSENESS).numpy()
