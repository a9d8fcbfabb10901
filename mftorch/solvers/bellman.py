"""The Bellman equation on a set of samples, and the backup rules under which it can be solved."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mftorch.estimators.returns import value_bounds
from mftorch.models.q.q_function import ActionValues
from mftorch.solvers.iteration import Iteration
from mftorch.solvers.solver import Owner
from mftorch.tasks.system import ENDLESS


class BackupRule(NamedTuple):
    """How a fit guards against its own errors. No one way suits every task, so rollouts in a model choose."""

    pessimistic: bool  # values are lowered wherever the regression is unsure
    epsilon: float  # the values are those of a policy that acts at random with this chance, and so keeps a margin


EPSILON_SOFT, PESSIMISTIC, PLAIN = PREFERRED = BackupRule(False, 0.6), BackupRule(True, 0.0), BackupRule(False, 0.0)


def greedy_targets(rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    return rewards + discounts * next_values.amax(1)


def latest_values(values: Tensor, previous: Tensor) -> Tensor:
    return values


def epsilon_soft(values: Tensor, epsilon: float) -> Tensor:
    """(N, A) what choosing each action is worth, if a random legal one is taken instead with the chance `epsilon`."""
    if not epsilon:
        return values
    return (1 - epsilon) * values + epsilon * values.nan_to_num(neginf=torch.nan).nanmean(1, keepdim=True)


class OneStep:
    """The learner's targets for the same N steps in each iteration, from the (N, A) values of their next states."""

    def __init__(self, learner: Owner, rewards: Tensor, discounts: Tensor):
        self.learner, self.rewards, self.discounts = learner, rewards, discounts
        self.previous: Tensor | None = None

    def __call__(self, values: Tensor) -> Tensor:
        previous, self.previous = values if self.previous is None else self.previous, values
        return self.learner.targets(self.rewards, self.discounts, self.learner.bootstrap(values, previous))


@dataclass
class Bellman:
    iteration: Iteration
    learner: Owner
    rewards: Tensor  # (N,)
    discounts: Tensor  # (N,)
    gamma: float

    def solve(self, rule: BackupRule, most: int | None = None) -> tuple[ActionValues, float]:
        """The fit and its loss, after at `most` this many iterations. A further call goes on from the last."""
        low, high = value_bounds(self.rewards, self.discounts, self.gamma, ENDLESS)
        endless = bool((self.discounts == self.gamma).all()) and self.gamma < 1
        targets = OneStep(self.learner, self.rewards, self.discounts)

        def backup(next_values: Tensor) -> Tensor:
            return targets(epsilon_soft(next_values, rule.epsilon)).clamp(low, high)

        return self.iteration.run(backup, 1 / (1 - self.gamma) if endless else 0.0, rule.pessimistic, most)

    def endings_are_failures(self) -> bool:
        """Whether the steps that end an episode would have been worth more had it gone on."""
        ended = self.discounts < self.gamma
        return bool(ended.any() and self.rewards[ended].mean() < self.iteration.values[~ended].amax(1).median())
