"""Control variates, and how far to trust one whose mean may not be zero."""

import numpy as np
from scipy.optimize import nnls
from scipy.spatial import KDTree


def coefficients(values: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """(K,) the alpha that minimises the variance of `values - controls @ alpha`, for controls (N, K).

    Each control is a part of the values' own noise, so alpha is kept from 0 to 2; beyond that it is an accident.
    """
    if len(values) <= controls.shape[1] + 1:
        return np.zeros(controls.shape[1])
    return nnls(controls - controls.mean(0), values - values.mean())[0].clip(max=2)


def cross_fitted(values: np.ndarray, controls: np.ndarray, episode: np.ndarray, folds: int = 5) -> np.ndarray:
    """(N, K) coefficients for each row, fitted without that row's episode so that they add no bias."""
    alpha, fold = np.zeros(controls.shape), episode % folds
    for held in np.unique(fold):
        alpha[fold == held] = coefficients(values[fold != held], controls[fold != held])
    return alpha


def correlation(values: np.ndarray, control: np.ndarray) -> float:
    """Pearson's correlation, or 0 where either side is constant."""
    spread = values.std() * control.std()
    return float(np.mean((values - values.mean()) * (control - control.mean())) / spread) if spread > 0 else 0.0


def variance_ratio(corrected: np.ndarray, plain: np.ndarray) -> float:
    return float(corrected.var() / plain.var()) if plain.var() > 0 else 1.0


def squared_bias_mass(errors: np.ndarray, points: np.ndarray, actions: np.ndarray) -> float:
    """An estimate of k * bias**2, where `errors` (N,) should have mean zero at every point and action.

    An error times the sum of its k nearest neighbours' errors has that expectation: noise cancels, and biases
    of opposite sign in different places do not. k grows as N**(2/3), so any fixed bias comes to dominate.
    """
    total = 0.0
    for action in np.unique(actions):
        near, own = points[actions == action], errors[actions == action]
        if len(own) > 1:
            rows = np.arange(0, len(own), max(1, len(own) // 500))
            _, neighbours = KDTree(near).query(near[rows], min(len(own), 1 + round(len(own) ** (2 / 3))))
            others = np.where(neighbours == rows[:, None], 0, own[neighbours])
            total += len(own) * np.mean(own[rows] * others.sum(1))
    return max(float(total) / len(errors), 0.0)


def trust(bias_mass: float, variance: float) -> float:
    """The share from 0 to 1 of a biased estimate that minimises the squared error of a local average."""
    return variance / (variance + bias_mass) if bias_mass > 0 else 1.0
