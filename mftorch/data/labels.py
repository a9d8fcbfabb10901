"""States whose columns are all labels, as the row numbers of a table."""

from math import prod

import numpy as np

from mftorch.data.layout import Layout
from mftorch.errors import InputError


class Labels:
    """Numbers the states from 0, with the last column changing fastest."""

    def __init__(self, layout: Layout):
        if not layout.discrete.all():
            raise InputError(
                f"A table needs discrete states, but '{layout.names[layout.discrete.argmin()]}' is continuous. "
                "Use a Discrete, MultiDiscrete or MultiBinary observation space, or q=network."
            )
        self.low, self.shape = layout.low, tuple(int(size) for size in layout.high - layout.low + 1)
        self.count = prod(self.shape)
        if self.count >= 2**63:
            raise InputError(f"There are about 10^{len(str(self.count)) - 1} states, too many for a table.")
        self._strides = self.count // np.cumprod(self.shape)

    def numbers(self, states: np.ndarray) -> np.ndarray:
        """(N,) for (N, D) states."""
        return (states - self.low).astype(np.int64) @ self._strides

    def states(self, numbers: np.ndarray) -> np.ndarray:
        return numbers[:, None] // self._strides % self.shape + self.low
