"""Whether one function takes the inputs to the outcomes throughout, or another one has taken over.

A Gaussian process's evidence says where a change would be. That is believed only if episodes left out of the fit bear
it out. Where a policy has merely moved on to other inputs, one model serves both sides as well as two do.
"""

import numpy as np
from scipy.linalg import cholesky, solve_triangular

_EPISODES_BEFORE, _EPISODES_AFTER, _SIDE_ROWS = 3, 2, 20
LEAST_EPISODES, LEAST_ROWS = _EPISODES_BEFORE + _EPISODES_AFTER, 2 * _SIDE_ROWS
_RIDGES, _GATE = np.array([3e-4, 1e-2, 0.3, 5]), 2  # and which of them serves to tell the sides apart
_FOLDS, _MOST_CHECKED = 4, 3
_TAIL = 0.02  # this share of an outcome's values is clipped at either end
_FLOOR = 0.02  # of an outcome's spread: errors below this say nothing
_EVIDENCE, _TIE = 20, 3  # log Bayes factors
_CROSSED, _POOLED = 0.3, 0.05  # mean log ratios of squared errors
_SURE, _FEW = 6, 20  # standard errors among episodes, and how many more it takes where those are few


def change_point(inputs: np.ndarray, past: np.ndarray, outcomes: np.ndarray, episode: np.ndarray) -> int | None:
    """The first row of the first whole episode after a change, or None. The cost is cubic in the rows.

    The (N, F) `inputs`, (N, B) `outcomes` and (N,) ascending `episode` numbers are in the order of time. The (N, P)
    `past` holds what led up to each row. It enters linearly, and so explains delays and hidden state but no change.
    """
    rows, episode = np.arange(len(episode)), np.unique(episode, return_inverse=True)[1]
    possible = (episode >= _EPISODES_BEFORE) & (episode <= episode.max(initial=0) + 1 - _EPISODES_AFTER)
    possible &= (rows >= _SIDE_ROWS) & (rows <= len(rows) - _SIDE_ROWS)
    if not possible.any():
        return None
    outcomes = _standardised(outcomes.clip(*np.quantile(outcomes, [_TAIL, 1 - _TAIL], axis=0)))
    covariances = _kernel(_standardised(inputs), _standardised(past)) + _RIDGES[:, None, None] * np.eye(len(rows))
    costs = np.array([_split_costs(covariance, outcomes) for covariance in covariances])
    gains = costs[:, 0].min(0) - costs.min(0)
    total = np.where(possible, gains.clip(min=0).sum(1), -np.inf)
    row = int(total.argmax())
    begins, ends = np.searchsorted(episode, episode[row] + np.arange(2)).tolist()
    row, start = (begins, begins) if total[begins] > total[row] - _TIE else (row, ends)
    if episode[-1] + 1 - episode[start] < _EPISODES_AFTER:
        return None
    sides = rows < row, rows >= start
    for column in np.argsort(-gains[row])[:_MOST_CHECKED]:
        if gains[row, column] > _EVIDENCE:
            models = [*costs[:, [row, 0], column].argmin(0), _GATE]
            if _borne_out(covariances[models], outcomes[:, column], episode, *sides):
                return start
    return None


def _borne_out(
    models: np.ndarray, values: np.ndarray, episode: np.ndarray, early: np.ndarray, late: np.ndarray
) -> bool:
    """Whether each side's model fails on the other side's episodes, and no one function does as well as the two.

    The rivals are a model of both sides, and a gate that picks a side's model by the inputs. `models` holds the
    covariances for a side, for both, and for the gate.
    """
    (apart, together, gate), both, signs = models, early | late, np.where(late, 1.0, -1.0)
    errors, mistaken = np.zeros((3, len(values))), np.zeros(len(values), bool)
    for side, other in ((early, late), (late, early)):
        errors[0, side], errors[1, other] = _errors(apart, values, episode, side, other)
    errors[2, both] = _errors(together, values, episode, both, ~both)[0]
    mistaken[both] = _errors(gate, signs, episode, both, ~both)[0] * signs[both] > 1
    # Logarithms keep rare large errors from deciding.
    own, crossed, pooled = np.log(errors**2 + 2 * np.median(errors[0, both] ** 2) + _FLOOR**2)
    worse = crossed - own
    if min(crossed[late].mean() - own[early].mean(), worse[early].mean(), worse[late].mean()) < _CROSSED:
        return False
    if min(loss[early].mean() + loss[late].mean() for loss in (pooled - own, worse * mistaken)) / 2 < _POOLED:
        return False
    # An episode can have luck of its own, so its rows count as one.
    groups = [np.array([worse[episode == one].mean() for one in np.unique(episode[side])]) for side in (early, late)]
    counts = np.array([len(group) for group in groups])
    variance = counts @ [group.var() for group in groups] / (counts.sum() - 2) * (1 / counts).sum()
    return bool(sum(group.mean() for group in groups) > (_SURE + _FEW / (counts.sum() - 3)) * variance**0.5)


def _errors(
    covariance: np.ndarray, values: np.ndarray, episode: np.ndarray, fitted: np.ndarray, other: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of a fit to the `fitted` rows: on those, each with its episode left out, and on the `other` rows."""
    inverse, folds = np.linalg.inv(covariance[fitted][:, fitted]), episode[fitted] % _FOLDS
    weights, errors = inverse @ values[fitted], np.zeros(len(folds))
    for held in folds == np.unique(folds)[:, None]:
        errors[held] = np.linalg.solve(inverse[held][:, held], weights[held])
    return errors, values[other] - covariance[other][:, fitted] @ weights


def _split_costs(covariance: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """(N, B) minus the log evidence if a new function starts at each row, with one scale for both sides.

    A Cholesky factor holds that of every leading block, so one for each direction of time serves all splits.
    """
    squares, volumes = np.zeros((len(outcomes) + 1, outcomes.shape[1])), np.zeros((len(outcomes) + 1, 1))
    for order in (slice(None), slice(None, None, -1)):
        root = cholesky(covariance[order, order], lower=True)
        squares[order][1:] += np.square(solve_triangular(root, outcomes[order], lower=True)).cumsum(0)
        volumes[order][1:, 0] += np.log(root.diagonal()).cumsum()
    return (len(outcomes) / 2 * np.log(squares) + volumes)[:-1]


def _kernel(inputs: np.ndarray, past: np.ndarray) -> np.ndarray:
    """A linear model whose slopes vary with the inputs, some local detail, and a table for inputs that recur."""
    present, earlier = (part @ part.T / max(part.shape[1], 1) for part in (inputs, past))
    distances = present.diagonal() + present.diagonal()[:, None] - 2 * present
    same = distances < 1e-12
    slopes = (1 + present + earlier / 2) * (1 + 0.3 * np.exp(-distances / 2))
    return slopes + 0.1 * np.exp(-4 * distances) + same * (same.sum(1) > 1)


def _standardised(values: np.ndarray) -> np.ndarray:
    """Without the columns that are constant."""
    values = values[:, np.ptp(values, axis=0) > 1e-12 * np.abs(values).max(0)]
    return (values - values.mean(0)) / values.std(0)
