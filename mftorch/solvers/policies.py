"""Action probabilities from action values. An illegal action has the value minus infinity."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mftorch.tasks.domain import Domain
from mftorch.tasks.system import Policy

_LOOSENESS = 0.2
_STRAYING, _STRAY_TAIL, _LONGEST_STRAY = (0.002, 0.1), 1.5, 60  # the lanes' chances a step; the lengths' Zipf law


def epsilon_greedy(values: Tensor, epsilon: float) -> Tensor:
    """(N, A) probabilities: a uniform legal action with chance `epsilon`, and otherwise one of the best."""
    legal = values.isfinite().to(values)
    best = (values == values.amax(1, keepdim=True)).to(values)
    return epsilon * legal / legal.sum(1, keepdim=True) + (1 - epsilon) * best / best.sum(1, keepdim=True)


def loosely(domain: Domain, policy: Any) -> Policy:
    """The behaviour with which to look around in a simulator, for action values or an actor."""
    actions: Any = domain.actions
    if actions.continuous:
        return lambda states: actions.around(policy(states), _LOOSENESS)
    return loosely_greedy(lambda states: domain.modelled_values(states, policy))


def straying(domain: Domain, policy: Any, rng: np.random.Generator) -> Policy:
    """For a fixed number of lanes: the greedy policy, which now and then gives way to one random action for a while.
    Episodes so end as the policy's own do, but also reach states to which a different system may lead it."""
    codec = domain.actions
    held: Any = 0.0
    left: Any = 0

    def behaviour(states: np.ndarray) -> np.ndarray:
        nonlocal held, left
        begins = (left <= 0) & (rng.random(len(states)) < np.geomspace(*_STRAYING, len(states) + 2)[1:-1])
        held = np.where(begins[:, None], codec.certain(codec.draw(domain.uniform(states), rng)), held)
        left = np.where(begins, np.minimum(rng.zipf(_STRAY_TAIL, len(states)), _LONGEST_STRAY), left - 1)
        legal = True if codec.continuous else (held * domain.uniform(states)).any(1)
        return np.where(((left > 0) & legal)[:, None], held, codec.certain(domain.greedy(states, policy)))

    return behaviour


def loosely_greedy(values: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """The policy with which to look around in a model or a simulator."""
    return lambda states: epsilon_greedy(torch.from_numpy(values(states)), _LOOSENESS).numpy()
