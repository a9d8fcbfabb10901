"""Gaussian process models of what a step yields: its reward and its change of state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from mftorch.data.cache import NO_CACHE, Cache
from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.models.gps.prior import DEFAULT_PRIOR, Prior
from mftorch.models.gps.regression import GaussianProcess
from mftorch.models.scaling import Scaling
from mftorch.models.termination import Termination

# With more continuous columns than the first, a model that is made of Gaussian processes is too slow to play in. With
# more than the second, as in images, they learn nothing in useful time.
MAX_MODELLED_COLUMNS, MAX_COMPARED_COLUMNS = 64, 256
_ROUNDING = 1e-9
_RARE_ENDINGS = 0.25


class Forecast(NamedTuple):
    mean: np.ndarray  # (N, B)
    variance: np.ndarray  # (N, B) of the mean
    source_variances: np.ndarray  # (N, B, J)

    @classmethod
    def join(cls, parts: Sequence[Forecast]) -> Forecast:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def can_model(layout: Layout) -> bool:
    return int((~layout.discrete).sum()) <= MAX_MODELLED_COLUMNS


def can_compare(layout: Layout) -> bool:
    return int((~layout.discrete).sum()) <= MAX_COMPARED_COLUMNS


@dataclass(frozen=True)
class StepSpace:
    """The inputs and the B outcomes of a step. Outcome 0 is the reward; the rest are the changes of the
    continuous columns. A reward that `pay` knows is left at 0, so that nothing models it."""

    scaling: Scaling
    actions: Any  # the task's codec
    device: torch.device
    pay: Callable[[Samples], Samples] | None = None
    prior: Prior = DEFAULT_PRIOR  # of every Gaussian process on these inputs

    @classmethod
    def of(cls, layout: Layout, states: np.ndarray, task: Any, device: torch.device, prior: Prior) -> StepSpace:
        return cls(Scaling.of(layout, states), task.actions, device, task.reward, prior)

    def inputs(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.hstack([self.scaling(states), self.actions.coordinates(actions)])

    def outcomes(self, samples: Samples) -> np.ndarray:
        layout, rewards = self.scaling.layout, samples.rewards * (self.pay is None)
        return np.c_[rewards, layout.difference(samples.next_states, samples.states)[:, ~layout.discrete]]

    def moved(self, samples: Samples, shift: np.ndarray, termination: Termination, **known: Any) -> Samples:
        """`samples` with `shift` (N, B) added to their outcomes. `known` is for `Termination.settled`."""
        layout = self.scaling.layout
        change = np.zeros_like(samples.states)
        change[:, ~layout.discrete] = shift[:, 1:]
        next_states = layout.moved(samples.next_states, change)
        moved = termination.settled(samples, samples.rewards + shift[:, 0], next_states, **known)
        return moved if self.pay is None else self.pay(moved)


def ordinary_steps(samples: Samples) -> np.ndarray:
    """(N,) the steps to learn a smooth model from. No such model fits a rare event, or a rare ending's prize."""
    ordinary = (samples.terminated == 0) | (samples.terminated.mean() > _RARE_ENDINGS)
    return ordinary if samples.rare is None else ordinary & ~samples.rare


def screened_steps(target: Samples, codec: Any) -> tuple[Samples, np.ndarray, np.ndarray, np.ndarray]:
    """The real steps by which to screen cheap data, and for each the place of its own action among several that stand
    for all. Then follow the states and the actions of all those alternatives in turn."""
    real, rng = target[ordinary_steps(target)], np.random.default_rng(0)
    real = real[:: 1 + len(real) // min(300, 10_000 // codec.alternatives(1, rng).shape[1])]
    actions, taken = codec.alternatives(len(real), rng), real.actions
    if codec.continuous:
        actions, taken = np.concatenate([taken[:, None], actions], 1), np.zeros(len(real), int)
    return real, taken, real.states.repeat(actions.shape[1], 0), actions.reshape(-1, *actions.shape[2:])


class OutcomeModel:
    """One system's outcomes, from its own samples."""

    def __init__(self, space: StepSpace, samples: Samples, rng: np.random.Generator, cache: Cache = NO_CACHE):
        samples = samples[ordinary_steps(samples)]
        outcomes, inputs = space.outcomes(samples), space.inputs(samples.states, samples.actions)
        self.space, self.centre, self.variance = space, outcomes.mean(0), outcomes.var(0)
        centred = without_rounding(outcomes - self.centre, outcomes)
        self.gp = GaussianProcess(inputs, centred, rng, space.device, cache=cache, prior=space.prior)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """(2, N, B) the means and their variances."""
        mean, variance = self.gp.predict(inputs)
        return np.stack([mean + self.centre, variance])

    def mean(self, inputs: np.ndarray) -> np.ndarray:
        return self.gp.mean(inputs) + self.centre


class TargetModel:
    """The target's outcomes, with the sources' models as the prior.

    The prior mean is the sources' consensus, each counted where it has data. A linear kernel over their
    departures from it learns which sources the target resembles, and a smooth kernel learns what none has.
    `passed` (B, J) says which sources inform which outcomes. `misfit` holds the (N, B) mean and variance of the
    sources' own errors near each target sample. Left in, a kink that no model resolves would spoil the fit everywhere.
    """

    def __init__(
        self,
        space: StepSpace,
        target: Samples,
        rng: np.random.Generator,
        sources: Sequence[OutcomeModel] = (),
        passed: np.ndarray | None = None,
        misfit: tuple[np.ndarray, np.ndarray] | None = None,
    ):
        rows = ordinary_steps(target)
        outcomes, inputs = space.outcomes(target[rows]), space.inputs(target.states[rows], target.actions[rows])
        self.space, self.sources = space, sources
        self._passed = np.ones((outcomes.shape[1], len(sources)), bool) if passed is None else passed
        self._alone = self._passed.sum(1) == 0
        share = self._passed / np.maximum(self._passed.sum(1, keepdims=True), 1)
        centres, variances = np.reshape([(s.centre, s.variance) for s in sources], (-1, 2, len(share))).transpose(
            1, 2, 0
        )
        self._centre = (share * centres).sum(1) + self._alone * outcomes.mean(0)
        self._variance = (share * variances).sum(1)
        mean, doubt, features = self._prior(*self._opinions(inputs))
        guesses = np.r_[np.full(len(sources), 1 / len(sources)), 0.01] if sources else None
        if misfit is not None:
            mean, doubt = mean + misfit[0][rows] * ~self._alone, doubt + misfit[1][rows] * ~self._alone
        residuals = without_rounding(outcomes - mean, outcomes)
        self.gp = GaussianProcess(inputs, residuals, rng, space.device, features, guesses, doubt, prior=space.prior)
        sizes = np.abs(self._centre) + np.r_[0, space.scaling.scale[~space.scaling.layout.discrete]]
        self.variance = np.maximum(self._variance, outcomes.var(0)) + (_ROUNDING * sizes) ** 2

    def predict(self, states: np.ndarray, actions: np.ndarray, known: np.ndarray | None = None) -> Forecast:
        """`known` holds the sources' opinions at these points, if they have been computed before."""
        inputs = self.space.inputs(states, actions)
        means, variances = self._opinions(inputs) if known is None else known
        mean, variance, features = self._prior(means, variances)
        change, doubt = self.gp.predict(inputs, features)
        return Forecast(mean + change, variance + doubt, variances)

    def forecast(self, samples: Samples, known: np.ndarray | None = None) -> Forecast:
        return self.predict(samples.states, samples.actions, known)

    def mean(self, states: np.ndarray, actions: np.ndarray, source_variances: np.ndarray) -> np.ndarray:
        inputs, means = self.space.inputs(states, actions), np.empty_like(source_variances)
        for index, source in enumerate(self.sources):
            means[..., index] = source.mean(inputs)
        mean, _, features = self._prior(means, source_variances)
        return mean + self.gp.mean(inputs, features)

    def _opinions(self, inputs: np.ndarray) -> np.ndarray:
        return opinions(self.sources, inputs) if self.sources else np.zeros((2, len(inputs), len(self._centre), 0))

    def _prior(self, means: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        tolerance = 0.02 * self._variance[:, None] + 1e-100
        say = self._passed * tolerance / (tolerance + variances)
        share = say / (say.sum(-1, keepdims=True) + self._alone[:, None])
        mean = (share * means).sum(-1) + self._alone * self._centre
        departures = say / (say.max(-1, keepdims=True, initial=0) + self._alone[:, None]) * (means - mean[..., None])
        # The consensus itself is a feature too, so that a wrong scale is learned from a few steps.
        features = np.dstack([departures, mean - self._centre]) if self.sources else None
        return mean, (share**2 * variances).sum(-1), features


def opinions(sources: Sequence[OutcomeModel], inputs: np.ndarray) -> np.ndarray:
    """(2, N, B, J) the means and variances of the J sources."""
    return np.stack([source.predict(inputs) for source in sources], -1)


def without_rounding(residuals: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """`residuals`, with the columns that hold nothing but rounding error set to 0."""
    return residuals * (np.abs(residuals).max(0) > _ROUNDING * np.abs(outcomes).max(0))
