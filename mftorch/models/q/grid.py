"""Action values at the nodes of a grid, with multilinear interpolation between them."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from torch import Tensor

from mftorch.data.arrays import beside, namespace
from mftorch.models.q.q_function import ActionValues

_CHUNK_ROWS = 16_384


@dataclass
class Grid:
    """A column whose period is not 0 wraps around. Beyond the ends of another, the end counts."""

    axes: list[np.ndarray]
    periods: np.ndarray

    def __len__(self) -> int:
        return prod(map(len, self.axes))

    def of(self, columns: np.ndarray) -> Grid:
        return Grid([self.axes[column] for column in columns], self.periods[columns])

    def nodes(self) -> np.ndarray:
        """(len(self), D), with the last column changing fastest."""
        return np.reshape(np.meshgrid(*self.axes, indexing="ij"), (len(self.axes), len(self))).T

    def corners(self, states: Any) -> tuple[Any, Any]:
        """(N, 2 ** D) the nodes around each state and their weights, for an array or a tensor."""
        xp = namespace(states)
        weights = 1 + 0 * states.sum(1)[:, None]
        nodes = _whole(0 * weights)
        for column, (axis, period) in enumerate(zip(self.axes, self.periods.tolist(), strict=True)):
            values = states[:, column]
            if period:
                values = values - xp.floor((values - float(axis[0])) / period) * period
            edges = beside(states, np.r_[axis, axis[0] + (period or 1)] if period or len(axis) == 1 else axis)
            inner = edges[1:-1]
            below = np.searchsorted(inner, values, "right") if xp is np else (values[:, None] >= inner).sum(1)
            share = ((values - edges[below]) / (edges[below + 1] - edges[below])).clip(0, 1)[:, None]
            nodes = xp.concatenate([nodes * len(axis) + (node % len(axis))[:, None] for node in (below, below + 1)], 1)
            weights = xp.concatenate([weights * (1 - share), weights * share], 1)
        return nodes, weights


def _whole(values: Any) -> Any:
    return values.astype(np.int64) if isinstance(values, np.ndarray) else values.long()


@dataclass
class GridValues(ActionValues):
    grid: Grid
    table: np.ndarray  # (len(grid), A)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        parts = [self.of_tensor(states[row : row + _CHUNK_ROWS]) for row in range(0, len(states) or 1, _CHUNK_ROWS)]
        return np.concatenate(parts)

    def of_tensor(self, states: Any) -> Tensor:
        nodes, weights = self.grid.corners(states)
        return (beside(states, self.table)[nodes] * weights[:, :, None]).sum(1)

    def state_dict(self) -> dict[str, Any]:
        return {"kind": "grid", "axes": self.grid.axes, "table": self.table}
