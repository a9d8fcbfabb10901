"""States as model inputs."""

from typing import Any

import numpy as np

from mftorch.data.arrays import beside, namespace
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
    def of(cls, layout: Layout, states: np.ndarray) -> Scaling:
        return cls.with_moments(layout, states.mean(0), states.std(0))

    @classmethod
    def with_moments(cls, layout: Layout, centre: np.ndarray, spread: np.ndarray) -> Scaling:
        constant = spread <= 1e-13 * np.abs(centre)
        return cls(layout, centre, np.where(constant, np.maximum(np.abs(centre), 1), spread))

    def __call__(self, states: Any) -> Any:
        """(N, D) states to (N, width) inputs, as an array or as a tensor."""
        scaled = (states - beside(states, self.centre)) / beside(states, self.scale)
        if len(self._plain) == len(self.centre):
            return scaled
        xp, parts = namespace(states), [scaled[:, beside(states, self._plain)]] if len(self._plain) else []
        if len(self._angles):
            turns = states[:, beside(states, self._angles)] / beside(states, self.layout.periods[self._angles])
            # ONNX Runtime has no cosine in float64.
            angles = 2 * np.pi * turns if xp is np else (2 * np.pi * (turns - turns.round())).float()
            parts += [xp.sin(angles), xp.cos(angles)]
        for column, count in zip(self._labels.tolist(), self._counts, strict=True):
            parts.append(states[:, column : column + 1] == beside(states, self.layout.low[column] + np.arange(count)))
        return np.hstack(parts, dtype=float) if xp is np else xp.cat([part.float() for part in parts], 1)
