"""What every learner can do with samples: fitted Q-iteration, among the legal actions."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.errors import InputError, NumericalError
from mftorch.estimators.returns import iterations_for
from mftorch.learners.bellman import BOLD, CAUTIOUS, PREFERRED, WARY, Bellman, greedy_targets
from mftorch.learners.iteration import Iteration, thinned
from mftorch.learners.policies import legal_or_all
from mftorch.learners.rehearsal import Trial
from mftorch.models.q_function import ActionValues, Design, QFunction
from mftorch.tasks.task import Task

Metrics = dict[str, float | np.ndarray]  # an array is shown as a histogram

REFINING_ITERATIONS = 60  # for a fit that starts from an earlier one
_ROUGH_ROWS, _ROUGH_ITERATIONS = 8000, 100


class Fitting:
    """The part of a Learner that needs no loop."""

    task: Task
    q: QFunction
    settings: Any
    device: torch.device
    usable: np.ndarray
    metrics: Metrics
    style = CAUTIOUS  # of the latest fitted Q-iteration

    def targets(self, rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
        """(N,) one-step targets. `discounts` is 0 at terminal steps; `next_values` is (N, A)."""
        return greedy_targets(rewards, discounts, next_values)

    def allowed(self, states: np.ndarray) -> np.ndarray:
        return self.task.allowed(states) & self.usable

    def legal_values(self, states: np.ndarray, values: ActionValues | None) -> np.ndarray:
        """(N, A) the `values` of the states, or zeros, with minus infinity for illegal actions."""
        if values is not None and self.task.action_mask is None and all(self.usable.tolist()):
            return values(states)
        allowed = self.allowed(states)
        if not (possible := allowed.any(1)).all():
            stuck = self.task.observations.decode(states[possible.argmin()])
            raise InputError(f"action_mask leaves no action that there is data for at the observation {stuck}.")
        return np.where(allowed, 0.0 if values is None else values(states), -np.inf)

    def modelled_values(self, states: np.ndarray, values: ActionValues) -> np.ndarray:
        """`legal_values` at states that a model made up. Where none is legal, the model has missed an ending."""
        return np.where(legal_or_all(self.allowed(states)), values(states), -np.inf)

    def design(
        self, samples: Samples, weights: np.ndarray, rng: np.random.Generator, layout: Layout | None = None
    ) -> Design:
        """The regression on `samples` that asks for the values of their next states."""
        iterations = self.settings.iterations or iterations_for(self.task.gamma, len(samples))
        rows = (samples.states, samples.actions, weights, samples.next_states)
        return Design(layout or self.task.layout, len(self.task.actions), *rows, iterations, rng, self.device)

    def tensors(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """The (N,) rewards and discounts. Only a true ending stops the discounted sum; a time limit does not."""
        discounts = self.task.gamma * (1 - samples.terminated)
        return torch.tensor(samples.rewards, device=self.device), torch.tensor(discounts, device=self.device)

    def fitted_q_iteration(
        self,
        samples: Samples,
        weights: np.ndarray,
        rng: np.random.Generator,
        layout: Layout | None = None,
        trial: Trial | None = None,
        rough: bool = False,
    ) -> ActionValues:
        """Weighted fitted Q-iteration. `layout` is that of the samples, where it is not the task's.

        The fit is cautious, unless a `trial` can choose among the styles.
        """
        if not np.isfinite(weights).all() or not (weights > 0).any():
            raise NumericalError("The samples' weights must be finite, and at least one must be positive.")
        if len(samples) > 2 * self.q.warm_up_rows and not rough:
            like = self.fitted_q_iteration(*thinned(samples, weights, self.q.warm_up_rows, rng), rng, layout, trial)
            if len(samples) > self.q.most_rows:
                samples, weights = thinned(samples, weights, self.q.most_rows, rng)
            problem = self.problem(samples, weights, rng, layout, like)
            values, self.metrics["train/loss"] = problem.solve(self.style, REFINING_ITERATIONS)
            return values
        problem, trial = self.problem(samples, weights, rng, layout, rough=rough), trial if self.q.has_styles else None
        first = BOLD if rough or trial else CAUTIOUS
        fits = {first: problem.solve(first)}
        if trial:
            # Where endings are failures, values are flat wherever all is well, and greed alone keeps no margin.
            for style in [WARY, CAUTIOUS] if problem.endings_are_failures() else [CAUTIOUS]:
                fits[style] = problem.solve(style, REFINING_ITERATIONS)
        styles = [style for style in PREFERRED if style in fits]
        policies = [fits[style][0] for style in styles]
        legal = [
            values if self._foreign(layout) else partial(self.modelled_values, values=values) for values in policies
        ]
        self.style = styles[trial.winner(legal, rng) if trial else 0]
        values, self.metrics["train/loss"] = fits[self.style]
        self.metrics |= {"train/cautious": float(self.style.cautious), "train/slip": self.style.slip}
        return values

    def rough_fit(
        self, samples: Samples, weights: np.ndarray, rng: np.random.Generator, layout: Layout | None = None
    ) -> ActionValues:
        """Values that are good enough to show where a policy will go."""
        return self.fitted_q_iteration(*thinned(samples, weights, _ROUGH_ROWS, rng), rng, layout, None, True)

    def problem(
        self,
        samples: Samples,
        weights: np.ndarray,
        rng: np.random.Generator,
        layout: Layout | None = None,
        like: ActionValues | None = None,
        rough: bool = False,
    ) -> Bellman:
        """The Bellman equation on these samples. With `like`, it keeps that fit's features and starts from it."""
        samples, weights = samples[weights > 0], weights[weights > 0]
        design = self.design(samples, weights, rng, layout)
        if rough:
            design = replace(design, rough=True, iterations=min(design.iterations, _ROUGH_ITERATIONS))
        start = np.zeros((len(samples), design.action_count)) if like is None else like(samples.next_states)
        allowed = np.isfinite(start) if self._foreign(layout) else self.allowed(design.queries)
        return Bellman(
            Iteration(self.q, design, start, allowed, like), self.targets, *self.tensors(samples), self.task.gamma
        )

    def _foreign(self, layout: Layout | None) -> bool:
        return layout is not None and layout is not self.task.layout
