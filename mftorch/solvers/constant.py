"""A floor under a solution where the observation may leave out part of the state.

A Bellman backup gives an action no credit for what it does to hidden state, so its fixed point can be worse than
doing one thing always. Whole episodes show that.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mftorch.models.q.q_function import ActionValues
from mftorch.tasks.domain import Domain
from mftorch.worlds.rollouts import scores
from mftorch.worlds.world import World

_MOST_RIVALS, _LEAST_EPISODES, _MOST_EPISODES, _LONGEST = 9, 3, 16, 1000
_SHARE = 0.05  # of a solve's steps, for the rivals and again for the final pair


@dataclass
class ConstantValues(ActionValues):
    """The score of always taking each action, whatever the state."""

    scores: np.ndarray  # (A,)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return np.tile(self.scores, (len(states), 1))

    def of_tensor(self, states: Any) -> Tensor:
        return 0 * states[:, :1] + torch.as_tensor(self.scores, device=states.device)

    def state_dict(self) -> dict[str, Any]:
        return {"kind": "constant", "scores": self.scores}


def at_least_constant(policy: ActionValues, world: World, domain: Domain, steps: int) -> ActionValues:
    """The policy, unless a constant action leads it by over two standard errors, on episodes with equal seeds."""
    count, longest = len(domain.actions), min(world.horizon or _LONGEST, _LONGEST)
    tried = np.unique(np.linspace(0, count - 1, _MOST_RIVALS).round().astype(int))

    def played(values: ActionValues, policies: int, seed: int) -> np.ndarray:
        episodes = np.clip(_SHARE * steps / policies / longest, 1 if policies > 2 else _LEAST_EPISODES, _MOST_EPISODES)
        return scores(world, domain, partial(domain.greedy, policy=values), int(episodes), longest, seed)[0]

    found = [played(ConstantValues(np.eye(count)[action]), len(tried), 0).mean() for action in tried]
    constant = ConstantValues(np.interp(np.arange(count), tried, found))
    lead = played(constant, 2, 1) - played(policy, 2, 1)
    return constant if lead.mean() > 2 * lead.std(ddof=1) / len(lead) ** 0.5 else policy
