"""A ridge regression that finds nothing unless rows left out confirm it."""

import numpy as np

_FOLDS, _LEAST_BLOCKS = 5, 4
_RIDGES = np.logspace(-3, 2, 6)  # in rows of average size
_SURE = 2.5  # standard errors of the gain
_NOISES = 8  # the gain must exceed this many times a known noise variance, as a chi-square test would have it


class CrossValidatedRidge:
    """For many targets on one (N, P) `design`. Rows of one of the numbered `blocks` are left out together.

    `noise` is a variance that the targets are known to have. Rare events give it without showing in every sample.
    """

    def __init__(self, design: np.ndarray, blocks: np.ndarray, noise: float = 0.0):
        self.design, self.noise = design, noise
        self.blocks = np.unique(blocks, return_inverse=True)[1]
        self.ridges = _RIDGES * (np.square(design).sum(1).mean() + 1e-100)
        self.held = [np.flatnonzero(self.blocks % _FOLDS == fold) for fold in range(_FOLDS)]
        parts = [design[rows].T @ design[rows] for rows in self.held]
        self.spectra = [np.linalg.eigh(np.sum(parts, 0) - part) for part in (*parts, 0)]

    def fit(self, targets: np.ndarray) -> np.ndarray:
        """(P,) the coefficients at the best ridge, or zeros if that predicts no better than they do."""
        moments, count = self.design.T @ targets, int(self.blocks.max()) + 1
        predicted = np.zeros((len(targets), len(self.ridges)))
        for rows, spectrum in zip(self.held, self.spectra, strict=False):
            predicted[rows] = self.design[rows] @ self._solved(spectrum, moments - self.design[rows].T @ targets[rows])
        gains = np.array([np.bincount(self.blocks, targets**2 - (targets - one) ** 2) for one in predicted.T])
        best = int(gains.sum(1).argmax())
        gain, error = gains[best].sum(), gains[best].std() * count / max(count - 1, 1) ** 0.5
        sure = count >= _LEAST_BLOCKS and gain > max(_SURE * error, _NOISES * self.noise)
        return self._solved(self.spectra[-1], moments)[:, best] * sure

    def _solved(self, spectrum: tuple[np.ndarray, np.ndarray], moments: np.ndarray) -> np.ndarray:
        """(P, R) the coefficients at each ridge."""
        sizes, axes = spectrum
        return axes @ ((moments @ axes)[:, None] / (sizes.clip(min=0)[:, None] + self.ridges))
