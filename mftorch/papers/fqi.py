"""Fitted Q-iteration as Tirinzoni et al. (2018) ran it, and what their transfer learners share."""

import warnings
from abc import abstractmethod
from dataclasses import replace

import numpy as np
import torch

from mftorch.data.samples import Samples
from mftorch.errors import InputError, MftorchWarning
from mftorch.estimators.returns import value_bounds
from mftorch.learners.base import Learner
from mftorch.models.q.q_function import ActionValues
from mftorch.solvers.bellman import OneStep
from mftorch.solvers.fitted import FittedQ
from mftorch.solvers.iteration import Iteration
from mftorch.transfer.driving import DrivenProblem, Lending
from mftorch.transfer.source_samples import source_samples


class PaperFQI(Learner):
    """The target's samples as they are: no synthetic ones are added, and nothing stands in for further iterations."""

    name = "paper_fqi"

    def update(self, rng: np.random.Generator) -> ActionValues:
        samples, lending = self.target, Lending(sources=isinstance(self, SampleTransfer))
        if self.task.equations:
            samples = DrivenProblem(self, self.domain, lending, 0, rng).covering(rng)
        return self.plain_iteration(samples, np.ones(len(samples)), rng)

    def plain_iteration(
        self, samples: Samples, weights: np.ndarray, rng: np.random.Generator, reward_weights: np.ndarray | None = None
    ) -> ActionValues:
        """With `reward_weights`, the first fit is a model of the rewards, which replaces them from then on."""
        used = samples[weights > 0]
        self.mark_usable(used.actions)
        fitted = FittedQ(self, self.domain, 0)
        design = fitted.design(used, weights[weights > 0], rng)
        start = np.zeros((len(used), design.action_count))
        if reward_weights is not None:
            paid = samples[reward_weights > 0]
            first = fitted.design(paid, reward_weights[reward_weights > 0], rng)
            first = replace(first, queries=np.concatenate([used.states, used.next_states]), iterations=1)
            modelled = self.q.mean_regression(first).fit(torch.tensor(paid.rewards, device=self.device))
            own, start = np.split(modelled.cpu().numpy(), 2)
            used = replace(used, rewards=own[range(len(used)), used.actions])
            design = replace(design, iterations=max(1, design.iterations - 1))
        rewards, discounts = fitted.tensors(used)
        # Trees only average, so they stay within these bounds by themselves. A network needs them.
        low, high = value_bounds(rewards, discounts, self.task.gamma, design.iterations + 1)
        iteration = Iteration(self.q, design, start, self.domain.allowed(used.next_states))
        targets = OneStep(self, rewards, discounts)
        values, self.metrics["train/loss"] = iteration.run(
            lambda next_values: targets(next_values).clamp(min(low, 0), max(high, 0))
        )
        return values


class SampleTransfer(PaperFQI):
    """A learner that sets the sources' samples against the target's, and so needs some of each."""

    sources: dict[str, Samples] | None = None

    @abstractmethod
    def transfer(self, sources: dict[str, Samples], rng: np.random.Generator) -> ActionValues:
        """Fit action values to the target's samples and the sources'."""

    def update(self, rng: np.random.Generator) -> ActionValues:
        if not self.sources or self.task.equations:
            return super().update(rng)
        self.metrics["budget/source_samples"] = sum(map(len, self.sources.values()))
        return self.transfer(self.sources, rng)

    def prepare(self) -> None:
        if self.task.simulators and not self.task.sources:
            raise InputError(
                f"{type(self).__name__} learns from sources, and the task has only simulators. Give sources=."
            )
        if not self.task.sources:
            warnings.warn(f"The task has no sources, so {type(self).__name__} runs as plain FQI.", MftorchWarning, 3)
        elif self.sources is None:
            self.sources, self.ledger.low_steps = source_samples(self, self.domain)

    def inputs(self, samples: Samples) -> np.ndarray:
        """(N, P) the states and the actions, both in the environment's own values."""
        return np.c_[samples.states, self.task.actions.values[samples.actions].reshape(len(samples), -1)]

    def log_shares(self, sources: dict[str, float]) -> None:
        """Record the part that the target and each source have of the total weight."""
        totals = {"target": len(self.target)} | sources
        self.metrics |= {f"weights/share/{name}": total / sum(totals.values()) for name, total in totals.items()}
