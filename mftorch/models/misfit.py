"""What known equations miss, learned from the logs."""

import numpy as np

_FOLDS = 5  # of consecutive rows, since neighbouring rows share their errors
_RIDGES = 1e-4, 1e-2, 1.0  # for each row
_HUBER, _PASSES = 3.0, 4  # an error beyond this many typical ones counts as no larger, as a misread gauge should not
_WORTHWHILE = 0.98  # the share of the held-out error that a further set of features must get below


class Misfit:
    """A robust ridge regression of one column's errors on the first few features, as many as cross-validation bears
    out of the `sizes` offered. Features from `free` on are held to their logged range: the logs say nothing of more."""

    def __init__(self, features: np.ndarray, errors: np.ndarray, sizes: list[int], free: int):
        self.low, self.high = features.min(0), features.max(0)
        self.low[:free], self.high[:free] = -np.inf, np.inf
        self.centre, self.spread = features.mean(0), np.where(np.ptp(features, axis=0) > 0, features.std(0), np.inf)
        inputs = self._inputs(features)
        self.slopes, best = np.zeros(inputs.shape[1]), np.abs(errors).mean()
        folds = np.arange(len(errors)) * _FOLDS // len(errors)
        for size in sizes if len(errors) >= 2 * _FOLDS else ():
            some, losses = inputs[:, : 1 + size], []
            for ridge in _RIDGES:
                fits = np.array([_huber(some[folds != fold], errors[folds != fold], ridge) for fold in range(_FOLDS)])
                losses.append(np.abs(errors - (some * fits[folds]).sum(1)).mean())
            if min(losses) < _WORTHWHILE * best:
                self.slopes[: 1 + size], best = _huber(some, errors, _RIDGES[np.argmin(losses)]), min(losses)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self._inputs(features) @ self.slopes

    def _inputs(self, features: np.ndarray) -> np.ndarray:
        held = np.minimum(np.maximum(features, self.low), self.high)
        return np.hstack([np.ones((len(held), 1)), (held - self.centre) / self.spread])


def _huber(inputs: np.ndarray, errors: np.ndarray, ridge: float) -> np.ndarray:
    weights, penalty = np.ones(len(errors)), np.diag(np.r_[0, np.full(inputs.shape[1] - 1, ridge * len(errors))])
    for _ in range(_PASSES):
        slopes = np.linalg.solve((inputs.T * weights) @ inputs + penalty, (inputs.T * weights) @ errors)
        left = np.abs(errors - inputs @ slopes) + 1e-100
        weights = np.minimum(1, _HUBER * left.mean() / left)
    return slopes
