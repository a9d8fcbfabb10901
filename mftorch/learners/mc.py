"""Monte Carlo control on the high-fidelity episodes alone."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mftorch.data.samples import Samples
from mftorch.estimators.returns import advantages, following, lambda_returns, traces, value_bounds
from mftorch.learners.bellman import CAUTIOUS
from mftorch.learners.counting import CountingLearner
from mftorch.learners.iteration import Iteration
from mftorch.learners.policies import epsilon_greedy
from mftorch.models.q_function import ActionValues
from mftorch.settings import MCSettings
from mftorch.tasks.system import ENDLESS


class Episodes(NamedTuple):
    """N steps as tensors, each with what was done in its next state."""

    rewards: Tensor  # (N,)
    discounts: Tensor  # (N,)
    goes_on: Tensor  # (N, 1) 0 at the last step of an episode
    next_actions: Tensor  # (N, 1)
    next_behaviour: Tensor  # (N, A)


class Returns(NamedTuple):
    values: Tensor  # (N,)
    policy: Tensor  # (N, A) the evaluated policy in each next state
    traces: Tensor  # (N, A) how far the return would be followed past each next action


class MC(CountingLearner):
    """MFMC without a simulator, and so its baseline. It fits lambda-returns, and reuses every old episode."""

    name = "mc"
    Settings = MCSettings

    def update(self, rng: np.random.Generator) -> ActionValues:
        if self.counter:
            return self.counter.update(rng)
        target, self.style = self.target, CAUTIOUS
        self.mark_usable(target.actions)
        design, episodes = self.design(target, np.ones(len(target)), rng), self.episodes(target)
        low, high = value_bounds(episodes.rewards, episodes.discounts, self.task.gamma, ENDLESS)

        def backup(next_values: Tensor) -> Tensor:
            return self.returns(episodes, next_values).values.clamp(low, high)

        start = np.zeros((len(target), design.action_count))
        iteration = Iteration(self.q, design, start, self.allowed(target.next_states))
        values, self.metrics["train/loss"] = iteration.run(backup)
        return values

    def evaluated_policy(self, values: Tensor) -> Tensor:
        """(N, A) the policy whose values are learned: the acting one at first, and greedy in the limit."""
        epsilon = self.settings.epsilon / max(1, self.target.last.sum()) ** 0.5
        return epsilon_greedy(values, max(epsilon, self.style.slip))

    def returns(self, episodes: Episodes, next_values: Tensor) -> Returns:
        policy = self.evaluated_policy(next_values)
        trace = traces(policy, episodes.next_behaviour, self.settings.trace) * episodes.goes_on
        average, lead = advantages(next_values.nan_to_num(neginf=0), policy)
        follow, drift = (trace.gather(1, episodes.next_actions)[:, 0], (episodes.next_behaviour * trace * lead).sum(1))
        return Returns(lambda_returns(episodes.rewards, episodes.discounts, average, follow, drift), policy, trace)

    def episodes(self, samples: Samples) -> Episodes:
        goes_on, actions, behaviour = (
            torch.tensor(part, device=self.device)
            for part in (1.0 - samples.last[:, None], samples.actions[:, None], samples.behaviour)
        )
        return Episodes(*self.tensors(samples), goes_on, following(actions), following(behaviour))
