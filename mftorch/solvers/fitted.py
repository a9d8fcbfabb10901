"""Weighted fitted Q-iteration (Ernst et al., 2005) on a fixed batch of samples, among the legal actions."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mftorch.data.samples import Samples
from mftorch.errors import NumericalError
from mftorch.estimators.returns import iterations_for
from mftorch.models.q.q_function import ActionValues, Design
from mftorch.solvers.bellman import EPSILON_SOFT, PESSIMISTIC, PLAIN, PREFERRED, Bellman
from mftorch.solvers.iteration import Iteration, thinned
from mftorch.solvers.model_rollouts import PolicySelection
from mftorch.solvers.solver import Problem, Solver

REFINING_ITERATIONS = 60  # for a fit that starts from an earlier one
_ROUGH_ROWS, _ROUGH_ITERATIONS = 8000, 100


class FittedQ(Solver):
    """Each round fits afresh. The last policy only shows where to gather the samples."""

    name, title = "fitted", "fitted Q-iteration"
    rule = PESSIMISTIC  # of the latest fit

    def solve(self, problem: Problem, rng: np.random.Generator) -> ActionValues:
        samples, weights, selection, optimistic = problem.batch(
            lambda rows, weights: self.policy or self.rough(rows, weights, rng), rng
        )
        values, self.optimistic = self.iterate(samples, weights, rng, selection), None
        if optimistic is not None:
            self.optimistic, _ = self.equation(optimistic, weights, rng, values).solve(self.rule, REFINING_ITERATIONS)
        self.backup_epsilon = self.rule.epsilon
        return values

    def design(self, samples: Samples, weights: np.ndarray, rng: np.random.Generator) -> Design:
        """The regression on `samples` that asks for the values of their next states."""
        learner, domain = self.learner, self.domain
        iterations = learner.settings.iterations or iterations_for(domain.gamma, len(samples))
        rows = (samples.states, samples.actions, weights, samples.next_states)
        return Design(domain.layout, len(domain.actions), *rows, iterations, rng, learner.device)

    def tensors(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """The (N,) rewards and discounts."""
        device = self.learner.device
        return torch.tensor(samples.rewards, device=device), torch.tensor(self.domain.discounts(samples), device=device)

    def iterate(
        self,
        samples: Samples,
        weights: np.ndarray,
        rng: np.random.Generator,
        selection: PolicySelection | None = None,
        rough: bool = False,
    ) -> ActionValues:
        """The fit is pessimistic, unless a `selection` can choose among the backup rules."""
        q, metrics = self.learner.q, self.learner.metrics
        if not np.isfinite(weights).all() or not (weights > 0).any():
            raise NumericalError("The samples' weights must be finite, and at least one must be positive.")
        if len(samples) > 2 * q.warm_up_rows and not rough:
            like = self.iterate(*thinned(samples, weights, q.warm_up_rows, rng), rng, selection)
            if len(samples) > q.most_rows:
                samples, weights = thinned(samples, weights, q.most_rows, rng)
            values, metrics["train/loss"] = self.equation(samples, weights, rng, like).solve(
                self.rule, REFINING_ITERATIONS
            )
            return values
        equation = self.equation(samples, weights, rng, rough=rough)
        selection = selection if q.has_backup_rules else None
        first = PLAIN if rough or selection else PESSIMISTIC
        fits = {first: equation.solve(first)}
        if selection:
            # Where endings are failures, values are flat wherever all is well, and greed alone keeps no margin.
            for rule in [EPSILON_SOFT, PESSIMISTIC] if equation.endings_are_failures() else [PESSIMISTIC]:
                fits[rule] = equation.solve(rule, REFINING_ITERATIONS)
        rules = [rule for rule in PREFERRED if rule in fits]
        legal = [partial(self.domain.modelled_values, values=fits[rule][0]) for rule in rules]
        self.rule = rules[selection.winner(legal, rng) if selection else 0]
        values, metrics["train/loss"] = fits[self.rule]
        metrics |= {"train/cautious": float(self.rule.pessimistic), "train/slip": self.rule.epsilon}
        return values

    def rough(self, samples: Samples, weights: np.ndarray, rng: np.random.Generator) -> ActionValues:
        """Values that are good enough to show where a policy will go."""
        return self.iterate(*thinned(samples, weights, _ROUGH_ROWS, rng), rng, None, True)

    def equation(
        self,
        samples: Samples,
        weights: np.ndarray,
        rng: np.random.Generator,
        like: ActionValues | None = None,
        rough: bool = False,
    ) -> Bellman:
        """The Bellman equation on these samples. With `like`, it keeps that fit's features and starts from it."""
        samples, weights = samples[weights > 0], weights[weights > 0]
        design = self.design(samples, weights, rng)
        if rough:
            design = replace(design, rough=True, iterations=min(design.iterations, _ROUGH_ITERATIONS))
        start = np.zeros((len(samples), design.action_count)) if like is None else like(samples.next_states)
        iteration = Iteration(self.learner.q, design, start, self.domain.allowed(design.queries), like)
        return Bellman(iteration, self.learner, *self.tensors(samples), self.domain.gamma)
