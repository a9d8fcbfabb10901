"""Whether logged actions vary in a way that shows their effect.

Each test correlates the residuals of two cross-fitted regressions (Shah and Peters, 2020).
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

_FOLDS, _TREES, _LEAF = 4, 24, 5
LEAST_ROWS = 40
_FREE_SHARE = 0.05  # of the actions' variance; the trees leave about half as much of a fixed rule unexplained
# A correlation counts if it is too large for chance among several columns, and for the regressions' own errors.
_SIGNIFICANT, _NOTICEABLE = 3.5, 0.12


class Confounding(NamedTuple):
    """Each correlation is 0 unless it counts."""

    fixed: bool  # the state all but decides the action
    foresight: float  # of the action with the next value of an input that it cannot change
    memory: float  # of the action with the step before, if that step also foretells the outcome


def confounding(
    states: np.ndarray, actions: np.ndarray, pasts: np.ndarray, outcomes: np.ndarray, inputs: np.ndarray
) -> Confounding:
    """For N steps in the order of time: their (N, F) states as features, their (N,) actions, the state and action of
    the step before, what they changed, and the next values of their exogenous inputs."""
    action, past, coming = np.split(_residuals(states, np.c_[actions, pasts, inputs]), [1, 1 + pasts.shape[1]], 1)
    earlier, outcome = np.split(
        _residuals(np.c_[states, _standard(actions)], np.c_[pasts, outcomes]), [pasts.shape[1]], 1
    )
    # Operators who are merely slow to change a setting do no harm. Their past must also tell of the system.
    memory = _strongest(action, past) * bool(_strongest(earlier, outcome))
    return Confounding(bool(action.var() < _FREE_SHARE), _strongest(action, coming), memory)


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / np.where(np.ptp(values, axis=0) > 0, values.std(0), np.inf)


def _residuals(features: np.ndarray, values: np.ndarray) -> np.ndarray:
    """What a linear fit, and trees on top of it, leave of the standardised values in rows that they did not see."""
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.linear_model import Ridge

    left, values = np.zeros(values.shape), _standard(values)
    for held in np.array_split(np.arange(len(values)), _FOLDS):
        seen, known = np.delete(features, held, 0), np.delete(values, held, 0)
        line = Ridge(1e-3).fit(seen, known)
        trees = ExtraTreesRegressor(_TREES, min_samples_leaf=_LEAF, random_state=0).fit(
            seen, known - line.predict(seen)
        )
        left[held] = values[held] - line.predict(features[held]) - trees.predict(features[held])
    # Of a column that the features decide, only the fits' own errors are left.
    return left * (left.var(0) > _FREE_SHARE / 50)


def _strongest(first: np.ndarray, second: np.ndarray) -> float:
    """The largest rank correlation of a column of one with a column of the other."""
    one, other = (_standard(stats.rankdata(values, axis=0)) for values in (first, second))
    found = float(np.abs(one.T @ other).max(initial=0)) / len(one)
    return found * (found > max(_NOTICEABLE, _SIGNIFICANT / len(one) ** 0.5))
