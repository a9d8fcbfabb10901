"""Where logs hold evidence, and what the operators did there."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree

from mftorch.data.arrays import beside
from mftorch.data.layout import Layout
from mftorch.models.points import farthest_points
from mftorch.models.scaling import Scaling
from mftorch.models.subset import some_rows

_CENTRES, _CANDIDATES = 1000, 6000
_REACH = 0.35  # standard deviations in each column
_LEAST_STEPS = 5  # with an action, within reach of a state, for its effect there to count as seen
_NEIGHBOURS = 10  # the logged steps that show what is usual in a state
_LIKELY = 0.3  # of the commonest action's count, as in discrete BCQ (Fujimoto et al., 2019)
_CHUNK_ROWS, _QUANTILES = 2048, 201


@dataclass
class Support:
    """Facts about M states that cover the logs. Any other state goes by the nearest. Actions are numbered from 0."""

    scaling: Scaling
    centres: np.ndarray  # (M, F) scaled
    quantiles: np.ndarray  # (Q, D) of each column, from its least value to its greatest
    known: np.ndarray  # (M, A) whether the action was logged often enough nearby
    likely: np.ndarray  # (M, A) whether the target's operators often take it
    usual: np.ndarray  # (M,) their usual action, in its own values

    @classmethod
    def of(cls, layout: Layout, states: np.ndarray, actions: np.ndarray, count: int) -> Support:
        """With no behaviour yet."""
        points = (scaling := Scaling.of(layout, states))(states)
        some = points[some_rows(len(points), _CANDIDATES)]
        centres = some[farthest_points(torch.from_numpy(some), _CENTRES).numpy()]
        known = np.zeros((len(centres), count), bool)
        support = cls(
            scaling,
            centres,
            np.quantile(states, np.linspace(0, 1, _QUANTILES), axis=0),
            known,
            known.copy(),
            np.zeros(len(centres)),
        )
        for action in np.unique(actions):
            known[:, action] = (
                KDTree(points[actions == action]).query(centres, [_LEAST_STEPS])[0][:, 0] <= support.reach
            )
        return support

    def imitate(self, states: np.ndarray, actions: np.ndarray, values: np.ndarray, ordered: bool) -> None:
        """Learn the behaviour from steps with these numbered actions, whose own `values` may be `ordered`."""
        ranks = np.arange(1, 1 + min(_NEIGHBOURS, len(states)))
        nearest = KDTree(self.scaling(states)).query(self.centres, ranks)[1]
        counts = (actions[nearest][:, :, None] == np.arange(self.known.shape[1])).sum(1)
        self.likely = counts >= _LIKELY * counts.max(1, keepdims=True)
        commonest = np.take_along_axis(counts, actions[nearest], 1).argmax(1)
        median = values[nearest].argsort(1)[:, (len(ranks) - 1) // 2]
        self.usual = values[nearest[np.arange(len(nearest)), median if ordered else commonest]]

    @property
    def reach(self) -> float:
        return _REACH * len(self.scaling.layout) ** 0.5

    def __call__(self, states: Any) -> tuple[Any, Any, Any]:
        """`known`, `likely` and `usual` at the (N, D) states, which are an array or a tensor."""
        if isinstance(states, np.ndarray) and len(states) > _CHUNK_ROWS:
            parts = [self(states[row : row + _CHUNK_ROWS]) for row in range(0, len(states), _CHUNK_ROWS)]
            known, likely, usual = map(np.concatenate, zip(*parts, strict=True))
            return known, likely, usual
        points, centres = self.scaling(states), beside(states, self.centres)
        points = points if isinstance(points, np.ndarray) else points.double()
        nearest = ((centres * centres).sum(1) - 2 * points @ centres.T).argmin(1)
        near = ((points - centres[nearest]) ** 2).sum(1) <= self.reach**2
        known, likely, usual = (beside(states, facts)[nearest] for facts in (self.known, self.likely, self.usual))
        return known & near[:, None], likely, usual

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"scaling": [self.scaling.centre, self.scaling.scale]}

    @classmethod
    def restore(cls, state: dict[str, Any], layout: Layout) -> Support:
        arrays = {name: part.numpy() for name, part in state.items() if name != "scaling"}
        return cls(Scaling(layout, *(part.numpy() for part in state["scaling"])), **arrays)
