"""Which of a learner's hooks do something of the user's own.

An override is judged by what it returns, beside the built-in method, for made-up arguments of many sizes and for the
real rewards. So one that only calls its parent counts for nothing.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from mftorch.data.samples import Samples
from mftorch.estimators.weights import Belief
from mftorch.models.q.network import Network
from mftorch.solvers.returns import Returns, real_episodes
from mftorch.tasks.domain import Domain

if TYPE_CHECKING:
    from mftorch.learners.base import Learner

_ROWS, _EPISODE = 400, 10  # of the made-up steps, and in each of their episodes
_WIDEST = 1e15  # wider bounds are formal ones


def overridden(learner: "Learner", hook: str) -> bool:
    """Whether a method of the user's stands in for the built-in one, whatever it does."""
    built_in = _built_in(learner, hook)
    return built_in is not None and getattr(getattr(learner, hook), "__func__", None) is not built_in


def is_own(learner: "Learner", hook: str) -> bool:
    """`hook` is a method of the learner's, or the `loss` or the `network` of its Q-function."""
    if hook == "loss":
        return learner.q.own_loss is not None
    if hook == "network":
        return isinstance(learner.q, Network) and learner.q.network is not None
    if not overridden(learner, hook) or (built_in := _built_in(learner, hook)) is None:
        return False
    twin, examples = copy(learner), _Examples(learner)  # whatever the override keeps stays with the twin
    twin.metrics = dict(learner.metrics)
    for _ in range(3):  # an override may remember its earlier calls
        arguments = getattr(examples, hook)()
        wanted = _numbers(built_in(twin, *arguments))
        try:
            if not np.allclose(_numbers(getattr(twin, hook)(*arguments)), wanted, 1e-9, 0, equal_nan=True):
                return True
        except Exception:  # it needs more than its parent does, such as real samples
            return True
    return False


def _built_in(learner: "Learner", hook: str) -> Callable[..., Any] | None:
    ours = (kind for kind in type(learner).__mro__ if kind.__module__.startswith("mftorch."))
    return next((vars(kind)[hook] for kind in ours if hook in vars(kind)), None)


def _numbers(result: Any) -> np.ndarray:
    return np.array(result.tolist() if isinstance(result, Tensor) else result, float)


class _Unmasked(Domain):
    """The user's mask need not know made-up states."""

    def allowed(self, states: np.ndarray) -> np.ndarray:
        return np.ones((len(states), len(self.actions)), bool)


class _Examples:
    """Arguments for each hook, by its name, in the shapes that the learner's task gives them."""

    def __init__(self, learner: "Learner"):
        self.learner, self.rng, task = learner, np.random.default_rng(0), learner.task
        self.actions, self.domain, self.simulators = task.actions, _Unmasked(task), max(1, len(task.simulators))
        # Rewards are often whole numbers, and a rule may single one out, at an ending or elsewhere.
        real = self.rng.permutation(np.unique(learner.target.rewards))[: _ROWS // 8].repeat(2)
        self.rewards = np.concatenate([real, np.arange(-10, 11).repeat(4), self._sized()])[:_ROWS]
        self.ended = 1.0 * (np.arange(_ROWS) % 2)
        self.outcomes = self._tensor(self.rewards), self._tensor(task.gamma * (1 - self.ended))

    @cached_property
    def steps(self) -> Samples:
        layout, behaviour = self.domain.layout, self.actions.uniform(_ROWS)
        low = np.where(layout.low > -_WIDEST, layout.low, np.minimum(layout.high, 0) - 10)
        high = np.where(layout.high < _WIDEST, layout.high, np.maximum(low, 0) + 10)
        states = self.rng.uniform(low, high, (2, _ROWS, len(layout)))
        before, after = np.where(layout.discrete, states.round(), states)
        taken, last = self.actions.draw(behaviour, self.rng), np.arange(1, _ROWS + 1) % _EPISODE == 0
        return Samples(before, taken, self.rewards, after, self.ended, last, behaviour)

    def explore(self) -> tuple[Any, ...]:
        return (torch.tensor(self.steps.actions) if self.actions.continuous else self._values().cpu(),)

    def bootstrap(self) -> tuple[Any, ...]:
        return self._values(), self._values()

    def targets(self) -> tuple[Any, ...]:
        return *self.outcomes, self._values()

    def weights(self) -> tuple[Any, ...]:
        shape = _ROWS, 1 + int((~self.domain.layout.discrete).sum())
        beliefs = (
            Belief(self.rng.normal(size=shape), self.rng.random(shape) ** 4, np.ones(shape[1])) for _ in range(2)
        )
        return replace(self.steps, behaviour=None), self.rng.normal(0, 3, shape), *beliefs

    def controls(self) -> tuple[Any, ...]:
        episodes = real_episodes(self.steps, self.domain, self.learner.settings, 0.0, self.learner.device, self.rng)
        chances, traces, values = self._tensor(self.rng.random((3, *episodes.next_behaviour.shape)))
        returns = Returns(self.outcomes[0], chances / chances.sum(1, keepdim=True), traces)
        return episodes, returns, values, self._tensor(self._sized(self.simulators))

    def alpha(self) -> tuple[Any, ...]:
        controls = self.rng.normal(size=(_ROWS, 1 + self.simulators))
        returns = controls @ self.rng.normal(1, 2, 1 + self.simulators) + self.rng.normal(size=_ROWS)
        return returns, controls, np.arange(_ROWS) // _EPISODE, np.r_[1, self.rng.random(self.simulators)]

    def _values(self) -> Tensor:
        return self._tensor(self._sized(1 if self.actions.continuous else len(self.actions)))

    def _sized(self, *columns: int) -> np.ndarray:
        """Rows of numbers from thousandths to millions."""
        return (self.rng.normal(size=(*columns, _ROWS)) * 10 ** self.rng.uniform(-3, 6, _ROWS)).T

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self.learner.device)
