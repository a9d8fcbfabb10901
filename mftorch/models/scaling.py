"""States as model inputs."""

import numpy as np

from mftorch.data.layout import Layout


class Scaling:
    """Standardises numbers, turns periodic columns into a sine and a cosine, and labels into one-hot columns.

    It works in float64, so that levels such as 1e8 and 1e8 + 1 are still distinct when a network casts them.
    """

    def __init__(self, layout: Layout, centre: np.ndarray, scale: np.ndarray):
        self.layout, self.centre, self.scale = layout, centre, scale
        self._labels = np.flatnonzero(layout.discrete)
        self._angles = np.flatnonzero(~layout.discrete & (layout.periods > 0))
        self._plain = np.flatnonzero(~layout.discrete & (layout.periods == 0))
        self._counts = (layout.high[self._labels] - layout.low[self._labels] + 1).astype(int)
        self.width = len(self._plain) + 2 * len(self._angles) + int(self._counts.sum())

    @classmethod
    def of(cls, layout: Layout, states: np.ndarray) -> "Scaling":
        centre, spread = states.mean(0), states.std(0)
        constant = spread <= 1e-13 * np.abs(centre)
        return cls(layout, centre, np.where(constant, np.maximum(np.abs(centre), 1), spread))

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """(N, D) states to (N, width) inputs."""
        scaled = (states - self.centre) / self.scale
        if len(self._plain) == len(self.centre):
            return scaled
        parts = [scaled[:, self._plain]]
        if len(self._angles):
            angles = 2 * np.pi * states[:, self._angles] / self.layout.periods[self._angles]
            parts += [np.sin(angles), np.cos(angles)]
        for column, count in zip(self._labels, self._counts, strict=True):
            parts.append(states[:, column, None] == self.layout.low[column] + np.arange(count))
        return np.hstack(parts, dtype=float)
