"""How much of a step's outcome is owed to the gap between its action and the nearest level of a grid."""

import numpy as np
from scipy.spatial.distance import cdist

from mftorch.estimators.cross_validation import CrossValidatedRidge

_MOST_ROWS, _MOST_CENTRES, _MOST_SLOPES, _BLOCKS = 4000, 60, 12, 20
_LEAST_FREE = 0.03  # of a term's variance, which the state and the level must leave open


def gap_effects(states: np.ndarray, levels: np.ndarray, gaps: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """(N, B) by how much the (N, K) `gaps` raised the `outcomes`. The `states` and `levels` are standardised.

    The slopes are fitted to what the state and the level explain of neither (Robinson, 1988). They are 0 where the
    state alone decided the action, and where rows left out do not confirm them.
    """
    rows = np.sort(np.random.default_rng(0).permutation(len(gaps))[:_MOST_ROWS])
    points, gaps = np.c_[levels, states], gaps / (gaps.std(0) + 1e-100)
    factors = np.c_[np.ones(len(gaps)), gaps, points[:, :_MOST_SLOPES]]
    centres = points[rows[:: max(10, len(rows) // _MOST_CENTRES)]]
    bumps = np.exp(-cdist(points[rows], centres, "sqeuclidean") / points.shape[1])
    known = np.c_[np.ones(len(rows)), points[rows], bumps]

    def unexplained(values: np.ndarray) -> np.ndarray:
        return values - known @ np.linalg.lstsq(known, values, rcond=1e-6)[0]

    terms = (gaps[rows, :, None] * factors[rows, None]).reshape(len(rows), -1)
    design = unexplained(terms)
    free = (design.var(0) > _LEAST_FREE * terms.var(0)).reshape(gaps.shape[1], -1)
    design = design * (free & free[:, :1]).ravel()
    ridge = CrossValidatedRidge(design, np.arange(len(rows)) * _BLOCKS // len(rows))
    slopes = np.stack([ridge.fit(column) for column in unexplained(outcomes[rows]).T], 1).reshape(*free.shape, -1)
    return np.sum([gap[:, None] * (factors @ slope) for gap, slope in zip(gaps.T, slopes, strict=True)], 0)
