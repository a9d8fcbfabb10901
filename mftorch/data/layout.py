"""What the columns of an encoded state mean."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    """Facts about a state of D columns. Every array has shape (D,)."""

    names: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    discrete: np.ndarray  # the column holds a label from `low` to `high`
    periods: np.ndarray  # the column wraps around after this much; 0 where it does not

    def __len__(self) -> int:
        return len(self.names)

    def difference(self, after: np.ndarray, before: np.ndarray) -> np.ndarray:
        """`after - before`, the short way round in periodic columns."""
        return self._wrap(after - before, -self.periods / 2)

    def moved(self, states: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """`states + shift`, wrapped or clipped so that it leaves the bounds no further than `states` does."""
        moved = self._wrap(states + shift, np.where(np.isfinite(self.low), self.low, -self.periods / 2))
        clipped = np.clip(moved, np.minimum(self.low, states), np.maximum(self.high, states))
        return np.where(self.periods > 0, moved, clipped)

    def _wrap(self, values: np.ndarray, start: np.ndarray) -> np.ndarray:
        for column in np.flatnonzero(self.periods):
            values[..., column] = (values[..., column] - start[column]) % self.periods[column] + start[column]
        return values
