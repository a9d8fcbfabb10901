"""Gaussian process models of what a step yields: its reward and its change of state."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mftorch.data.cache import NO_CACHE, Cache
from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.models.gp import GaussianProcess
from mftorch.models.scaling import Scaling
from mftorch.models.termination import Termination

# With more continuous columns than this, as in images, a Gaussian process learns nothing in useful time.
MAX_MODELLED_COLUMNS = 64
_ROUNDING = 1e-9
Prediction = tuple[np.ndarray, np.ndarray]  # (N, B) means and their variances


def can_model(layout: Layout) -> bool:
    return int((~layout.discrete).sum()) <= MAX_MODELLED_COLUMNS


@dataclass(frozen=True)
class StepSpace:
    """The inputs and the B outcomes of a step. Outcome 0 is the reward; the rest are the changes of the
    continuous columns."""

    scaling: Scaling
    action_coordinates: np.ndarray
    device: torch.device

    def inputs(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.hstack([self.scaling(states), self.action_coordinates[actions]])

    def outcomes(self, samples: Samples) -> np.ndarray:
        layout = self.scaling.layout
        return np.c_[samples.rewards, layout.difference(samples.next_states, samples.states)[:, ~layout.discrete]]

    def moved(self, samples: Samples, shift: np.ndarray, termination: Termination) -> Samples:
        """`samples` with `shift` (N, B) added to their outcomes."""
        layout = self.scaling.layout
        change = np.zeros_like(samples.states)
        change[:, ~layout.discrete] = shift[:, 1:]
        return termination.settled(samples, samples.rewards + shift[:, 0], layout.moved(samples.next_states, change))


class OutcomeModel:
    """One system's outcomes, from its own samples."""

    def __init__(self, space: StepSpace, samples: Samples, rng: np.random.Generator, cache: Cache = NO_CACHE):
        outcomes = space.outcomes(samples)
        self.space, self.centre, self.variance = space, outcomes.mean(0), outcomes.var(0)
        centred = without_rounding(outcomes - self.centre, outcomes)
        self.gp = GaussianProcess(
            space.inputs(samples.states, samples.actions), centred, rng, space.device, cache=cache
        )

    def predict(self, states: np.ndarray, actions: np.ndarray) -> Prediction:
        mean, variance = self.gp.predict(self.space.inputs(states, actions))
        return mean + self.centre, variance


class TargetModel:
    """The target's outcomes, with the sources' models as the prior.

    The prior mean is the sources' consensus, each counted where it has data. A linear kernel over their
    departures from it learns which sources the target resembles, and a smooth kernel learns what none has.
    `misfit` (N, B) is the sources' own squared error near each target sample. It counts as noise there, or a
    kink that no model resolves would shorten the length scales everywhere.
    """

    def __init__(
        self,
        space: StepSpace,
        target: Samples,
        sources: Sequence[OutcomeModel],
        misfit: np.ndarray,
        rng: np.random.Generator,
    ):
        self.space, self.sources = space, sources
        self._centre = np.mean([source.centre for source in sources], 0)
        self._variance = np.mean([source.variance for source in sources], 0)
        outcomes = space.outcomes(target)
        mean, doubt, features = self._prior(opinions(sources, target.states, target.actions))
        guesses = np.r_[np.full(len(sources), 1 / len(sources)), 0.01]
        inputs, residuals = (space.inputs(target.states, target.actions), without_rounding(outcomes - mean, outcomes))
        self.gp = GaussianProcess(inputs, residuals, rng, space.device, features, guesses, doubt + misfit)
        sizes = np.abs(self._centre) + np.r_[0, space.scaling.scale[~space.scaling.layout.discrete]]
        self.variance = np.maximum(self._variance, outcomes.var(0)) + (_ROUNDING * sizes) ** 2

    def predict(self, states: np.ndarray, actions: np.ndarray, known: np.ndarray | None = None) -> Prediction:
        """`known` holds the sources' opinions at these points, if they have been computed before."""
        mean, variance, features = self._prior(opinions(self.sources, states, actions) if known is None else known)
        change, doubt = self.gp.predict(self.space.inputs(states, actions), features)
        return mean + change, variance + doubt

    def _prior(self, views: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        means, variances = views
        tolerance = 0.02 * self._variance[:, None] + 1e-100
        say = tolerance / (tolerance + variances)
        share = say / say.sum(-1, keepdims=True)
        mean = (share * means).sum(-1)
        departures = say / say.max(-1, keepdims=True) * (means - mean[..., None])
        # The consensus itself is a feature too, so that a wrong scale or sign is learned from a few steps.
        return mean, (share**2 * variances).sum(-1), np.dstack([departures, mean - self._centre])


def opinions(sources: Sequence[OutcomeModel], states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """(2, N, B, J) the means and variances of the J sources."""
    return np.stack([np.stack(source.predict(states, actions)) for source in sources], -1)


def without_rounding(residuals: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """`residuals`, with the columns that hold nothing but rounding error set to 0."""
    return residuals * (np.abs(residuals).max(0) > _ROUNDING * np.abs(outcomes).max(0))
