"""Robust non-linear least squares on the unit cube, with a covariance that does not trust the model."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import least_squares

# A (P,) point, and the number of a set of random draws, to (W, L, B) errors, with NaN wherever there is no row
type Errors = Callable[[np.ndarray, int], np.ndarray]

PRIOR_SPREAD = 12**-0.5  # that of a uniform draw from the range
_PASSES, _EVALUATIONS = 3, 8
# Errors count quadratically up to so many times their usual size, and linearly beyond. A random model's mean is wanted,
# and an early knee would find its mode.
_SMOOTH_KNEE, _RANDOM_KNEE = 2.0, 8.0
_FINE_STEP, _COARSE_STEP = 1e-3, 0.04  # of the finite differences


class Fit(NamedTuple):
    point: np.ndarray
    covariance: np.ndarray
    groups: int  # independent groups of errors
    errors: np.ndarray  # (W, L, B) what is left, in units of each column's usual error

    def intervals(self, level: float = 0.95) -> np.ndarray:
        """(2, P) the least and the most that each coordinate may be."""
        reach = stats.t.ppf(0.5 + level / 2, max(self.groups - 1, 1)) * np.diag(self.covariance) ** 0.5
        return np.array([self.point - reach, self.point + reach]).clip(0, 1)

    def draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, P) the point, and then others that are as plausible."""
        drawn = rng.multivariate_normal(self.point, self.covariance, 100 * count, method="eigh", check_valid="ignore")
        inside_first = np.argsort(((drawn < 0) | (drawn > 1)).any(1), kind="stable")
        return np.r_[[self.point], drawn[inside_first[: count - 1]].clip(0, 1)]


def robust_fit(errors: Errors, start: np.ndarray, prior: np.ndarray, floor: np.ndarray, smooth: bool) -> Fit:
    """The point with the least errors, by SciPy's trust-region method under a pseudo-Huber loss.

    Each column is measured by its own median error, but by no less than its `floor`. That is found again between
    passes, so a model that can be exact gets there in spite of outliers. A weak pull toward `prior` decides what the
    errors do not. Unless they are `smooth` in the point, they are differenced coarsely and on both sides.
    """
    point, left = start, errors(start, 0)
    rows, knee = ~np.isnan(left[..., 0]), _SMOOTH_KNEE if smooth else _RANDOM_KNEE

    def residuals(shifted: np.ndarray, luck: int = 0) -> np.ndarray:
        return np.r_[(errors(shifted - 1, luck)[rows] / scale).ravel(), (shifted - 1 - prior) / PRIOR_SPREAD]

    scale = np.full(len(floor), np.inf)
    for _ in range(_PASSES):
        usual = np.abs(left[rows])
        usual = np.maximum(1.48 * np.median(usual, 0) if smooth else np.sqrt(np.mean(usual**2, 0)), floor)
        if (usual > 0.7 * scale).all():
            break
        scale = usual
        # SciPy's differences are relative to the point, so it is kept away from 0.
        options = {"diff_step": _FINE_STEP if smooth else _COARSE_STEP, "jac": "2-point" if smooth else "3-point"}
        options |= {"loss": "soft_l1", "f_scale": knee, "max_nfev": _EVALUATIONS, "ftol": 1e-3, "xtol": 1e-5}
        found = least_squares(residuals, 1 + point, bounds=(1, 2), **options)
        point, left = found.x - 1, np.full_like(left, np.nan)
        left[rows] = found.fun[: -len(point)].reshape(-1, len(scale)) * scale

    # SciPy has scaled the slopes by the root of the loss's curvature, which is 1 / stretch**3.
    stretch = np.sqrt(1 + (found.fun / knee) ** 2)
    least, weights = 0.0 if smooth else _COARSE_STEP, stretch[:, None] ** -1.5
    first = _along_axes(partial(residuals, luck=1), found.x, found.jac, least) * weights
    slopes = _along_axes(partial(residuals, luck=2), found.x, first, least) * weights
    slopes, information = (slopes, slopes.T @ slopes) if smooth else _without_noise(slopes, first)
    final, inverse = found.fun if smooth else residuals(found.x, 3), np.linalg.inv(information)
    pulls = slopes / weights * (final / np.sqrt(1 + (final / knee) ** 2))[:, None]
    # The loss of a random model favours values that make it less random. Its gradient on fresh draws does not.
    if not smooth:
        point = (point - inverse @ pulls.sum(0)).clip(0, 1)
    groups = np.nonzero(rows)[0].repeat(len(scale))
    sums = np.stack([np.bincount(groups, column) for column in pulls[: -len(point)].T], 1)
    count = int(rows.any(1).sum())
    meat = sums.T @ sums * count / max(count - len(point), 1) + np.eye(len(point)) / PRIOR_SPREAD**2
    covariance = inverse @ meat @ inverse
    # A few groups can agree by luck, so no variance falls below that of independent errors.
    widening = np.sqrt(np.maximum(np.diag(inverse) / np.diag(covariance), 1))
    return Fit(point, covariance * np.outer(widening, widening), count, left / scale)


def _along_axes(
    residuals: Callable[[np.ndarray], np.ndarray], shifted: np.ndarray, slopes: np.ndarray, least: float
) -> np.ndarray:
    """The slopes again, along the axes of their ellipsoid: a standard error to each side, or the `least` step. Those
    along single coordinates err a little, which is enough to hide that two coordinates only matter together."""
    strengths, axes = np.linalg.eigh(slopes.T @ slopes)
    reach = (axes * (strengths**-0.5).clip(least, PRIOR_SPREAD)).T
    # A point near a bound moves inward, so that no difference is cut short.
    room = np.abs(reach)
    centres = shifted.clip(1 + room, 2 - room)
    changes = [
        (residuals(centre + way) - residuals(centre - way)) / 2 for centre, way in zip(centres, reach, strict=True)
    ]
    return np.linalg.solve(reach, changes).T


def _without_noise(slopes: np.ndarray, again: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of two measurements of the slopes, and their information. Noise would pass for that, so only what the
    two share counts, and the errors are taken to be flat along each axis on which chance explains as much."""
    count = slopes.shape[1]
    (first, prior), second = np.split(slopes, [-count]), again[:-count]
    shared, axes = np.linalg.eigh((first.T @ second + second.T @ first) / 2)
    real = shared > 3 * np.square((first - second) @ axes).sum(0) / 2 / len(first) ** 0.5
    return np.r_[(first + second) / 2 @ (axes * real) @ axes.T, prior], axes * (
        shared * real
    ) @ axes.T + prior.T @ prior
