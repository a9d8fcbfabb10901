"""Whether the past of an episode predicts its next step, beyond what the present does."""

from typing import Any

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from mftorch.data.layout import Layout
from mftorch.data.samples import Samples

_MOST_LAGS, _MOST_ROWS, _MOST_COLUMNS = 16, 4000, 32
_FEATURES = 200  # random ones of the present, so that a curve is not mistaken for a memory
_ROWS_PER_INPUT = 3
_OF_ALL, _OF_THE_REST = 0.05, 0.15  # shares of a change's variance that the past must explain
_ENOUGH = 0.9  # of that gain


def memory_length(steps: Samples, layout: Layout, actions: Any) -> int:
    """How many past observations and actions are worth seeing, or 0. `actions` is the task's codec.

    Nested linear regressions add one lag after another to a flexible regression on the present.
    """
    numeric = ~layout.discrete
    if not len(steps) or not 0 < numeric.sum() <= len(layout) <= _MOST_COLUMNS:
        return 0
    ages, changes = steps.ages, _standardised(layout.difference(steps.next_states, steps.states)[:, numeric])
    taken = _standardised(actions.coordinates(steps.actions))
    lags, width = int(min(_MOST_LAGS, np.median(ages))), changes.shape[1] + taken.shape[1]
    rows = np.flatnonzero((ages >= lags) & (steps.terminated == 0))
    rows, rng = rows[:: 1 + len(rows) // _MOST_ROWS], np.random.default_rng(0)
    present = np.c_[_standardised(steps.states), taken][rows]
    count = min(_FEATURES, len(rows) // 10)
    if (lags := min(lags, (len(rows) // _ROWS_PER_INPUT - count - present.shape[1]) // width)) < 1:
        return 0
    directions = rng.normal(size=(present.shape[1], count)) * rng.uniform(0.5, 3, count) / present.shape[1] ** 0.5
    curves = np.cos(present @ directions + rng.uniform(0, 2 * np.pi, count))
    past = np.c_[changes, taken][rows[:, None] - np.arange(1, lags + 1)].reshape(len(rows), -1)
    design, wanted = np.c_[np.ones(len(rows)), present, curves, past], changes[rows]
    factor = cholesky(design.T @ design + 1e-6 * len(rows) * np.eye(design.shape[1]), lower=True)
    explained = np.square(solve_triangular(factor, design.T @ wanted, lower=True)).cumsum(0)
    sizes = design.shape[1] - width * np.arange(lags, -1, -1)
    left = (np.square(wanted).sum(0) - explained[sizes - 1]) / (len(rows) - sizes)[:, None]
    gains = left[0] - left
    telling = gains[-1] > np.maximum(_OF_ALL * wanted.var(0), _OF_THE_REST * left[0]) + 1e-9
    return int((gains >= _ENOUGH * gains[-1])[:, telling].argmax(0).max(initial=0))


def _standardised(values: np.ndarray) -> np.ndarray:
    return ((values - values.mean(0)) / (values.std(0) + 1e-12 * np.abs(values).max(0) + 1e-300)).clip(-4, 4)
