"""Linear regression on rows that follow one another in time, with a posterior over its weights."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.stats import t as student

_FREEDOM = 4.0  # of the Student's t distribution that a robust fit gives the errors
_ITERATIONS, _REWEIGHTINGS = 12, 3
_RIDGE = 1e-5  # for each row, with features of unit size
_MOST_PERSISTENCE = 0.9
_FINEST = 1e-3  # of the outputs' size: no noise is taken to be smaller


class Posterior(NamedTuple):
    mean: np.ndarray  # (P,)
    root: np.ndarray  # (P, P) times its transpose, the covariance
    evidence: float  # about the log marginal likelihood


def posterior(
    features: np.ndarray, outputs: np.ndarray, groups: np.ndarray, least: np.ndarray, robust: bool, finest: float = 0.0
) -> Posterior:
    """The weights have independent priors around 0. Those of one of the (P,) `groups` share a variance, which is
    fitted by the evidence (MacKay, 1992) but stays above `least` (P,).

    Errors that persist from row to row carry less information, and the noise is widened by that factor. Its
    standard deviation is at least `finest`.
    """
    if not (size := float(np.sqrt(np.square(outputs).sum() / max(len(outputs), 1)))):
        return Posterior(np.zeros(len(least)), np.diag(np.sqrt(least)), 0.0)
    energy = np.bincount(groups, np.square(features).mean(0))[groups]
    variances, errors, fitted = np.maximum(size**2 / (energy + 1e-12 * size**2 + 1e-300), least), outputs, 0.0
    for _ in range(_ITERATIONS):
        weights, noise = _weights(errors, robust, max(finest, _FINEST * size))
        noise *= len(outputs) / max(len(outputs) - fitted, 1)
        left = errors * np.sqrt(weights)
        persistence = np.clip(left[1:] @ left[:-1] / (left @ left + 1e-300), 0, _MOST_PERSISTENCE) * bool(fitted)
        precisions = weights / noise * (1 - persistence) / (1 + persistence)
        scaled = features * np.sqrt(variances)
        factor = cholesky(np.eye(len(least)) + (scaled.T * precisions) @ scaled)
        root = solve_triangular(factor, np.eye(len(least)))
        standard = root @ (root.T @ (scaled.T @ (precisions * outputs)))
        mean, root, known = np.sqrt(variances) * standard, np.sqrt(variances)[:, None] * root, 1 - (root**2).sum(1)
        errors, fitted = outputs - features @ mean, known.sum()
        variances = np.maximum(
            np.bincount(groups, mean**2)[groups] / (np.bincount(groups, known)[groups] + 1e-9), least
        )
    likelihood = student.logpdf(errors, _FREEDOM if robust else np.inf, scale=np.sqrt(noise)).sum()
    return Posterior(mean, root, float(likelihood - standard @ standard / 2 - np.log(factor.diagonal()).sum()))


def robust_ridge(features: np.ndarray, outputs: np.ndarray, robust: bool = True) -> np.ndarray:
    """(P, B) weights by iteratively reweighted least squares. The features are standardised, and the last is 1."""
    found, ridge = [], np.diag(np.full(features.shape[1], max(_RIDGE * len(features), 0.1)))
    for column in outputs.T:
        weights, level = np.ones(len(column)), np.median(column)
        for _ in range(1 + _REWEIGHTINGS * robust):
            weighed = features.T * weights
            solved = np.linalg.solve(weighed @ features + ridge, weighed @ (column - level))
            weights = _weights(column - level - features @ solved, robust, _FINEST * column.std() + 1e-100)[0]
        found.append(solved + level * (np.arange(len(solved)) == len(solved) - 1))
    return np.stack(found, 1)


def _weights(errors: np.ndarray, robust: bool, finest: float) -> tuple[np.ndarray, float]:
    """Each row's weight, and the variance of the noise."""
    noise = max(1.35 * np.median(np.abs(errors)) if robust else np.sqrt(np.square(errors).mean()), finest) ** 2
    return ((_FREEDOM + 1) / (_FREEDOM + errors**2 / noise) if robust else np.ones(len(errors))), float(noise)
