"""A stand-in for a system, made of its samples and a model that moves them to other states.

Values change far more sharply than dynamics do. With a few samples a regression cannot resolve the small gap
between advancing and standing still, while a model of the steps already can.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.models.outcomes import Forecast, TargetModel, can_model, ordinary_steps
from mftorch.models.termination import Termination

JITTER = 0.25  # of each column's standard deviation
_LEAST_SAMPLES, _MOST_SAMPLES, _NEIGHBOURS = 20, 30_000, 3
_HALF_WEIGHT_DOUBT = 0.05  # the share of an outcome's variance that the model leaves open


class Evidence(NamedTuple):
    samples: Samples
    weights: np.ndarray  # (N,)
    doubts: np.ndarray  # (N,) the standard error of each reward's mean

    def joined(self, other: "Evidence") -> "Evidence":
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
        self.rows = {action: np.flatnonzero(self.samples.actions == action) for action in np.unique(samples.actions)}
        self.trees = {a: KDTree(self.space.scaling(self.samples.states[r])) for a, r in self.rows.items() if len(r)}
        self.misfit = self._misfit()

    def _misfit(self) -> np.ndarray:
        """(N,) the share of an outcome's variance that the model misses around each sample, as at a kink. There
        moving a sample is guesswork. Only its neighbours count, or copies would lack the rare outcomes."""
        errors = (self.space.outcomes(self.samples) - self.forecast.mean) ** 2
        usual = 16 * np.median(errors, 0) + 6 * self.forecast.variance
        own = ((errors - usual) / np.maximum(self.model.variance, 1e-100)).max(1).clip(min=0)
        own, around = own * ordinary_steps(self.samples), np.zeros(len(own))
        for action, tree in self.trees.items():
            if own.any() and len(rows := self.rows[action]) > _NEIGHBOURS:
                around[rows] = np.median(own[rows][tree.query(tree.data, range(2, _NEIGHBOURS + 2), eps=1)[1]], 1)
        return around

    def copies(self, states: np.ndarray, actions: np.ndarray) -> Evidence:
        """The steps that there is evidence for. Each weighs the confidence in it, from 0 to 1."""
        layout = self.space.scaling.layout
        origin, distance = self._nearest(states, actions)
        # A smooth model can be sure of itself far from where an action was ever tried; that is no evidence.
        near = distance < 3 * JITTER * len(layout) ** 0.5
        near &= (states == self.samples.states[origin])[:, layout.discrete].all(1)
        states, actions = states[near], actions[near]
        mean, variance, _ = self.model.predict(states, actions)
        open_share = (variance / np.maximum(self.model.variance, 1e-100)).max(1) + self.misfit[origin[near]]
        copies = self._moved(origin[near], states, actions, mean)
        return Evidence(copies, (open_share < 0.5) / (1 + open_share / _HALF_WEIGHT_DOUBT), np.sqrt(variance[:, 0]))

    def step(self, states: np.ndarray, actions: np.ndarray) -> Samples:
        """One step from each state. It is quick, because the variances are those of the nearest sample."""
        origin, _ = self._nearest(states, actions)
        mean = self.model.mean(states, actions, self.forecast.source_variances[origin])
        return self._moved(origin, states, actions, mean)

    def risk(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """(N,) how much less each step may pay: a standard error, and the worst as far as the step is guesswork."""
        misfit = self.misfit[self._nearest(states, actions)[0]]
        mean, variance, _ = self.model.predict(states, actions)
        guessed = misfit / (misfit + 4 * _HALF_WEIGHT_DOUBT)
        return np.sqrt(variance[:, 0]) + guessed * (mean[:, 0] - self.worst).clip(min=0)

    def _nearest(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        origin, distance, points = np.zeros(len(states), int), np.full(len(states), np.inf), self.space.scaling(states)
        for action in self.trees.keys() & set(actions.tolist()):
            wanted = actions == action
            distance[wanted], nearest = self.trees[action].query(points[wanted], eps=0.3)
            origin[wanted] = self.rows[action][nearest]
        return origin, distance

    def _moved(self, origin: np.ndarray, states: np.ndarray, actions: np.ndarray, mean: np.ndarray) -> Samples:
        layout, originals = self.space.scaling.layout, self.samples[origin]
        shift = mean - self.forecast.mean[origin]
        shift[:, 1:] += layout.difference(states, originals.states)[:, ~layout.discrete]
        moved = self.space.moved(originals, shift, self.termination, ordinary=mean[:, 0], of_target=True)
        return replace(moved, states=states, actions=actions, last=np.ones(len(states), bool), behaviour=None)
