"""Filling out a small data set with moved copies of its samples.

Values change far more sharply than dynamics do. With a few samples a regression cannot resolve the small gap
between advancing and standing still, while a model of the steps already can.
"""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.models.outcomes import OutcomeModel, TargetModel, can_model
from mftorch.models.termination import Termination

_LEAST_SAMPLES = 20
_JITTER = 0.25  # of each column's standard deviation
_HALF_WEIGHT_DOUBT = 0.05  # the share of an outcome's variance that the model leaves open


def can_copy(samples: Samples, layout: Layout) -> bool:
    """Whether the states vary continuously, so that there are states between those seen."""
    if layout.discrete.all() or not can_model(layout) or len(samples) < _LEAST_SAMPLES:
        return False
    return len(np.unique(samples.states, axis=0)) > len(samples) / 2


def moved_copies(
    samples: Samples,
    weights: np.ndarray,
    count: int,
    model: OutcomeModel | TargetModel,
    termination: Termination,
    rng: np.random.Generator,
) -> tuple[Samples, np.ndarray, np.ndarray]:
    """At most `count` copies near the samples, each one's original row, and the model's confidence in each.

    A copy is the nearest sample of its action, moved by the difference of the model's means, so it keeps
    that sample's noise.
    """
    space, layout = model.space, model.space.scaling.layout
    near = samples.states[rng.choice(len(samples), count, p=weights / weights.sum())]
    states = layout.moved(near, rng.normal(0, _JITTER, near.shape) * samples.states.std(0) * ~layout.discrete)
    taken = np.unique(samples.actions)
    actions, origin, distance = rng.choice(taken, count), np.zeros(count, int), np.zeros(count)
    for action in taken:
        rows, wanted = np.flatnonzero(samples.actions == action), actions == action
        distance[wanted], nearest = KDTree(space.scaling(samples.states[rows])).query(space.scaling(states[wanted]))
        origin[wanted] = rows[nearest]
    used, inverse = np.unique(origin, return_inverse=True)
    after, doubt = model.predict(states, actions)
    before, _ = model.predict(samples.states[used], samples.actions[used])
    shift = after - before[inverse]
    shift[:, 0] -= np.sqrt(doubt[:, 0])
    originals = samples[origin]
    shift[:, 1:] += layout.difference(states, originals.states)[:, ~layout.discrete]
    copies = space.moved(originals, shift, termination)
    copies = replace(copies, states=states, last=np.ones(count, bool), behaviour=None)
    open_share = (doubt / np.maximum(model.variance, 1e-100)).max(1)
    # A smooth model can be sure of itself far from where an action was ever tried; that is no evidence.
    near_original = distance < 3 * _JITTER * len(layout) ** 0.5
    keep = near_original & (open_share < 0.5) & (states == originals.states)[:, layout.discrete].all(1)
    return copies[keep], origin[keep], 1 / (1 + open_share[keep] / _HALF_WEIGHT_DOUBT)
