"""Finding the rare events, such as a large loss in one step of fifty, among samples that do not repeat."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from mftorch.data.samples import Samples
from mftorch.estimators.exchangeability import rare_events
from mftorch.models.gps.outcomes import StepSpace

_NEIGHBOURS, _MOST_SUSPECTS = 16, 50_000
_SPREADS = 16  # of the neighbours' outcomes, or half that many of all outcomes' middle range


def marking_rare_events(samples: Samples, space: StepSpace) -> Samples:
    """The samples, with those marked whose outcome is of another kind than their neighbours' are."""
    outcomes = space.outcomes(samples)
    # Only an outcome that is far from the bulk of all outcomes can be one.
    suspects = np.flatnonzero(rare_events(outcomes, np.median(outcomes, 0)).any(1))[:_MOST_SUSPECTS]
    if len(samples) < 4 * _NEIGHBOURS or not len(suspects):
        return samples
    inputs, rare = space.inputs(samples.states, samples.actions), np.zeros(len(samples), bool)
    near = outcomes[KDTree(inputs).query(inputs[suspects], range(2, _NEIGHBOURS + 2), eps=1)[1]]
    middle, (low, high) = np.median(near, 1), np.quantile(outcomes, [0.25, 0.75], axis=0)
    spread = np.maximum(np.quantile(np.abs(near - middle[:, None]), 0.6, axis=1), (high - low) / 2)
    rare[suspects] = (np.abs(outcomes[suspects] - middle) > _SPREADS * spread + 1e-6 * np.abs(outcomes).max(0)).any(1)
    return replace(samples, rare=rare) if rare.any() else samples
