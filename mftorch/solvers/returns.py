"""Off-policy lambda-returns of the real episodes, for listed actions and for continuous ones."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mftorch.data.samples import Samples
from mftorch.estimators.returns import advantages, following, lambda_returns, traces, value_bounds
from mftorch.models.q.actor import Actor
from mftorch.models.q.q_function import ActionValues
from mftorch.settings import LearnerSettings, MCSettings
from mftorch.solvers.fitted import FittedQ
from mftorch.solvers.iteration import Iteration
from mftorch.solvers.policies import epsilon_greedy
from mftorch.solvers.solver import Problem, Trained
from mftorch.tasks.domain import Domain, legal_or_all
from mftorch.tasks.system import ENDLESS

_DRAWN_ACTIONS = 16  # from the behaviour, to stand for all that it might have done
_NEAR = 0.3  # in half ranges: a return is followed past an action this near to the best


class Returns(NamedTuple):
    values: Tensor  # (N,)
    policy: Tensor  # (N, C) the evaluated policy in each next state
    traces: Tensor  # (N, C) how far the return would be followed past each choice


class Episodes(ABC):
    """N real steps. In each next state there are C choices, of which `next_actions` is the one that was made."""

    next_actions: Tensor  # (N, 1)
    next_behaviour: Tensor  # (N, C)

    def __init__(self, samples: Samples, domain: Domain, trace: float, device: torch.device):
        self.samples, self.domain, self.trace, self.device = samples, domain, trace, device
        self.rewards, self.discounts = self.tensor(samples.rewards), self.tensor(domain.discounts(samples))
        self.goes_on = self.tensor(1.0 - samples.last[:, None])

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self.device)

    @abstractmethod
    def choices(self, policy: Trained, judge: Trained) -> Tensor:
        """(N, C) the `judge`'s values of the choices, among which is the best one by `policy`."""

    @abstractmethod
    def evaluated(self, policy: Trained | None, next_values: Tensor) -> tuple[Tensor, Tensor]:
        """(N, C) the policy whose values are learned, and its traces."""

    def returns(self, policy: Trained) -> Returns:
        return self.bootstrapped(policy, self.choices(policy, policy))

    def bootstrapped(self, policy: Trained | None, next_values: Tensor) -> Returns:
        """Among listed actions, the `next_values` alone say what the policy is."""
        chances, trace = self.evaluated(policy, next_values)
        trace = trace * self.goes_on
        average, lead = advantages(next_values.nan_to_num(neginf=0), chances)
        follow, drift = trace.gather(1, self.next_actions)[:, 0], (self.next_behaviour * trace * lead).sum(1)
        return Returns(lambda_returns(self.rewards, self.discounts, average, follow, drift), chances, trace)

    def bounds(self) -> tuple[float, float]:
        return value_bounds(self.rewards, self.discounts, self.domain.gamma, ENDLESS)


class ListedEpisodes(Episodes):
    """The evaluated policy is epsilon-greedy, with Retrace's traces."""

    def __init__(self, samples: Samples, domain: Domain, trace: float, device: torch.device, epsilon: float):
        super().__init__(samples, domain, trace, device)
        assert samples.behaviour is not None
        self.next_actions, self.epsilon = following(self.tensor(samples.actions[:, None])), epsilon
        self.next_behaviour = following(self.tensor(samples.behaviour))
        self.barred = self.tensor(np.where(legal_or_all(domain.allowed(samples.next_states)), 0, -np.inf))

    def choices(self, policy: Trained, judge: Trained) -> Tensor:
        return self.tensor(judge(self.samples.next_states)) + self.barred

    def evaluated(self, policy: Trained | None, next_values: Tensor) -> tuple[Tensor, Tensor]:
        chances = epsilon_greedy(next_values, self.epsilon)
        return chances, traces(chances, self.next_behaviour, self.trace)


class ContinuousEpisodes(Episodes):
    """The choices are the best action, the one taken, and draws from the behaviour. The evaluated policy is greedy,
    and its traces fall with an action's distance from the best."""

    def __init__(self, samples: Samples, domain: Domain, trace: float, device: torch.device, rng: np.random.Generator):
        super().__init__(samples, domain, trace, device)
        assert samples.behaviour is not None
        codec, count = domain.actions, len(samples)
        drawn = codec.coordinates(codec.draw(np.roll(samples.behaviour, -1, 0).repeat(_DRAWN_ACTIONS, 0), rng))
        taken = codec.coordinates(np.roll(samples.actions, -1, 0))[:, None]
        self.others = np.concatenate([taken, drawn.reshape(count, _DRAWN_ACTIONS, -1)], 1)
        self.next_actions = self.tensor(np.ones((count, 1), int))
        self.next_behaviour = self.tensor(np.tile(np.r_[0, 0, np.full(_DRAWN_ACTIONS, 1 / _DRAWN_ACTIONS)], (count, 1)))

    def choices(self, policy: Trained, judge: Trained) -> Tensor:
        assert isinstance(judge, Actor)
        return self.tensor(judge.quadratic(self.samples.next_states)(self._coordinates(policy)))

    def evaluated(self, policy: Trained | None, next_values: Tensor) -> tuple[Tensor, Tensor]:
        coordinates, chances = self._coordinates(policy), torch.zeros_like(next_values)
        chances[:, 0], distance = 1, np.square(coordinates - coordinates[:, :1]).mean(-1)
        return chances, self.tensor(self.trace * np.exp(-distance / (2 * _NEAR**2)))

    def _coordinates(self, policy: Trained | None) -> np.ndarray:
        assert isinstance(policy, Actor)
        return np.concatenate([policy.best(self.samples.next_states)[:, None], self.others], 1)


def real_episodes(
    samples: Samples,
    domain: Domain,
    settings: LearnerSettings,
    backup_epsilon: float,
    device: torch.device,
    rng: np.random.Generator,
) -> Episodes:
    """The evaluated policy is the acting one at first and greedy in the limit, unless the backup was epsilon-soft."""
    trace = getattr(settings, "trace", MCSettings.trace)
    if domain.actions.continuous:
        return ContinuousEpisodes(samples, domain, trace, device, rng)
    epsilon = settings.epsilon / max(1, samples.last.sum()) ** 0.5
    return ListedEpisodes(samples, domain, trace, device, max(epsilon, backup_epsilon))


class FittedReturns(FittedQ):
    """Monte Carlo control: fitted iteration on lambda-returns, which reuses every old episode."""

    title = "fitted lambda-returns"
    unused_hooks = "targets", "bootstrap"

    def solve(self, problem: Problem, rng: np.random.Generator) -> ActionValues:
        learner, samples = self.learner, problem.samples
        episodes = real_episodes(samples, self.domain, learner.settings, 0.0, learner.device, rng)
        design, (low, high) = self.design(samples, problem.weights, rng), episodes.bounds()
        start = np.zeros((len(samples), design.action_count))
        iteration = Iteration(learner.q, design, start, self.domain.allowed(samples.next_states))
        values, learner.metrics["train/loss"] = iteration.run(
            lambda ahead: episodes.bootstrapped(None, ahead).values.clamp(low, high)
        )
        return values
