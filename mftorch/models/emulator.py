"""A stand-in for a system, made of its samples and a model that moves them to other states.

Values change far more sharply than dynamics do. With a few samples a regression cannot resolve the small gap
between advancing and standing still, while a model of the steps already can.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.models.gps.outcomes import Forecast, TargetModel, can_model, ordinary_steps
from mftorch.models.termination import Termination

JITTER = 0.25  # of each column's standard deviation
_LEAST_SAMPLES, _MOST_SAMPLES, _NEIGHBOURS, _PLAYED_NEIGHBOURS = 20, 30_000, 3, 6
_HALF_WEIGHT_DOUBT = 0.05  # the share of an outcome's variance that the model leaves open


class Evidence(NamedTuple):
    samples: Samples
    weights: np.ndarray  # (N,)
    doubts: np.ndarray  # (N,) the standard error of each reward's mean

    def joined(self, other: Evidence) -> Evidence:
        samples = Samples.join([self.samples, other.samples])
        return Evidence(samples, np.r_[self.weights, other.weights], np.r_[self.doubts, other.doubts])


def can_emulate(samples: Samples, layout: Layout) -> bool:
    """Whether the states vary continuously, so that there are states between those seen."""
    if layout.discrete.all() or not can_model(layout) or len(samples) < _LEAST_SAMPLES:
        return False
    states = samples.states[:_MOST_SAMPLES]
    return len(np.unique(states, axis=0)) > len(states) / 10


class Emulator:
    """A step is a copy of the nearest sample of its action, moved by the difference of the model's means, so it
    keeps that sample's noise. A sample is kept for this with its weight as the chance.

    `forecast` is what the model says about the samples.
    """

    def __init__(
        self,
        samples: Samples,
        weights: np.ndarray,
        forecast: Forecast,
        model: TargetModel,
        termination: Termination,
        rng: np.random.Generator,
    ):
        self.given = Evidence(samples, weights, np.sqrt(forecast.variance[:, 0]))
        kept = rng.permutation(np.flatnonzero(rng.random(len(weights)) < weights))[:_MOST_SAMPLES]
        self.samples, self.forecast = samples[kept], Forecast(*(part[kept] for part in forecast))
        self.model, self.termination, self.space = model, termination, model.space
        self.worst = self.samples.rewards[ordinary_steps(self.samples)].min()
        points, groups = self._places(self.samples.states, self.samples.actions)
        self.rows = {group: np.flatnonzero(groups == group) for group in np.unique(groups).tolist()}
        self.trees = {group: KDTree(points[rows]) for group, rows in self.rows.items()}
        self.misfit = self._misfit()
        self._reach = (
            3
            * JITTER
            * (len(self.space.scaling.layout) + math.prod(samples.actions.shape[1:]) * (samples.actions.ndim > 1))
            ** 0.5
        )

    def _misfit(self) -> np.ndarray:
        """(N,) the share of an outcome's variance that the model misses around each sample, as at a kink. There
        moving a sample is guesswork. Only its neighbours count, or synthetic samples would lack the rare outcomes."""
        errors = (self.space.outcomes(self.samples) - self.forecast.mean) ** 2
        usual = 16 * np.median(errors, 0) + 6 * self.forecast.variance
        own = ((errors - usual) / np.maximum(self.model.variance, 1e-100)).max(1).clip(min=0)
        own, around = own * ordinary_steps(self.samples), np.zeros(len(own))
        for action, tree in self.trees.items():
            if own.any() and len(rows := self.rows[action]) > _NEIGHBOURS:
                around[rows] = np.median(own[rows][tree.query(tree.data, range(2, _NEIGHBOURS + 2), eps=1)[1]], 1)
        return around

    def synthetic(self, states: np.ndarray, actions: np.ndarray) -> Evidence:
        """The steps that there is evidence for. Each weighs the confidence in it, from 0 to 1."""
        layout = self.space.scaling.layout
        origin, distance = self._nearest(states, actions)
        # A smooth model can be sure of itself far from where an action was ever tried; that is no evidence.
        near = distance < self._reach
        near &= (states == self.samples.states[origin])[:, layout.discrete].all(1)
        states, actions = states[near], actions[near]
        mean, variance, _ = self.model.predict(states, actions)
        open_share = (variance / np.maximum(self.model.variance, 1e-100)).max(1) + self.misfit[origin[near]]
        synthetic = self._moved(origin[near], states, actions, mean)
        return Evidence(synthetic, (open_share < 0.5) / (1 + open_share / _HALF_WEIGHT_DOUBT), np.sqrt(variance[:, 0]))

    def step(self, states: np.ndarray, actions: np.ndarray) -> Samples:
        """One step from each state. It is quick, because the variances are those of the nearest sample."""
        origin, _ = self._nearest(states, actions)
        mean = self.model.mean(states, actions, self.forecast.source_variances[origin])
        return self._moved(origin, states, actions, mean)

    def play(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator, doubt: float) -> Samples:
        """`step` for a solver, which would learn where each sample's luck lies if it always met the nearest one.

        With `doubt`, each reward loses that many standard errors, and a step far from all samples pays the worst.
        """
        origin, distance = self._nearest(states, actions, rng)
        mean = self.model.mean(states, actions, self.forecast.source_variances[origin])
        steps = self._moved(origin, states, actions, mean)
        if not doubt:
            return steps
        rewards = steps.rewards - doubt * np.sqrt(self.forecast.variance[origin, 0])
        guessed = np.maximum(
            self.misfit[origin] / (self.misfit[origin] + 4 * _HALF_WEIGHT_DOUBT),
            (distance / self._reach - 1).clip(0, 1),
        )
        rewards -= guessed * (rewards - self.worst).clip(min=0) * (steps.terminated == 0)
        return replace(steps, rewards=rewards)

    def risk(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """(N,) how much less each step may pay: a standard error, and the worst as far as the step is guesswork."""
        misfit = self.misfit[self._nearest(states, actions)[0]]
        mean, variance, _ = self.model.predict(states, actions)
        guessed = misfit / (misfit + 4 * _HALF_WEIGHT_DOUBT)
        return np.sqrt(variance[:, 0]) + guessed * (mean[:, 0] - self.worst).clip(min=0)

    def _places(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points, and the group among which each has its neighbours. Each listed action is a group of its own."""
        if actions.ndim > 1:
            return self.space.inputs(states, actions), np.zeros(len(states), int)
        return self.space.scaling(states), actions

    def _nearest(
        self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The nearest sample and its distance. With `rng`, the sample is one of the few nearest."""
        origin, distance = np.zeros(len(states), int), np.full(len(states), np.inf)
        points, groups = self._places(states, actions)
        for group in self.trees.keys() & set(groups.tolist()):
            wanted, count = groups == group, 1 if rng is None else min(_PLAYED_NEIGHBOURS, len(self.rows[group]))
            distances, nearest = self.trees[group].query(points[wanted], range(1, count + 1), eps=0.3)
            picked = 0 if rng is None else rng.integers(count, size=len(nearest))
            origin[wanted], distance[wanted] = self.rows[group][nearest[range(len(nearest)), picked]], distances[:, 0]
        return origin, distance

    def _moved(self, origin: np.ndarray, states: np.ndarray, actions: np.ndarray, mean: np.ndarray) -> Samples:
        layout, originals = self.space.scaling.layout, self.samples[origin]
        shift = mean - self.forecast.mean[origin]
        shift[:, 1:] += layout.difference(states, originals.states)[:, ~layout.discrete]
        synthetic = replace(originals, states=states, actions=actions, last=np.ones(len(states), bool), behaviour=None)
        return self.space.moved(synthetic, shift, self.termination, ordinary=mean[:, 0], of_target=True)
