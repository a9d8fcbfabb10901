"""The tabular Q-function: one value for each pair of a discrete state and an action."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mftorch.data.labels import Labels
from mftorch.data.layout import Layout
from mftorch.models.q.q_function import ActionValues, Design, QFunction, Regression
from mftorch.settings import TableSettings


class Table(QFunction):
    """A pair's value is the weighted mean of its targets. Only states with data take up memory.

    See TableSettings for the value of a pair with none. Unless that is set, the default learners fill the table of a
    small enough task by counting, with each pair shrunk toward what the others suggest.
    """

    name = "table"

    def __init__(self, **settings: Any):
        self.settings = TableSettings.of(type(self).__name__, settings)

    def check(self, layout: Layout) -> None:
        Labels(layout)

    def regression(self, design: Design, like: ActionValues | None = None) -> Regression:
        return _Regression(design, self.settings.unseen)

    def mean_regression(self, design: Design) -> Regression:
        return _Regression(design, None)

    def restore(self, state: dict[str, Any], layout: Layout, device: torch.device) -> ActionValues:
        return TableValues(Labels(layout), state["known"].numpy(), state["rows"].numpy())

    def options(self) -> dict[str, Any]:
        return asdict(self.settings)


@dataclass
class TableValues(ActionValues):
    labels: Labels
    known: np.ndarray  # (K,) the ascending numbers of the states that have a row
    rows: np.ndarray  # (K + 1, A); the last is for every other state

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return self.rows[_places(self.known, self.labels.numbers(states))]

    def state_dict(self) -> dict[str, Any]:
        return {"known": self.known, "rows": self.rows}


@dataclass
class WholeTable(ActionValues):
    """A view of an (S, A) array that its owner goes on changing."""

    labels: Labels
    rows: np.ndarray

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return self.rows[self.labels.numbers(states)]

    def state_dict(self) -> dict[str, Any]:
        known = np.flatnonzero(self.rows.any(1))
        return TableValues(self.labels, known, np.pad(self.rows[known], ((0, 1), (0, 0)))).state_dict()


class CountedValues(WholeTable):
    """The values that counting gave every state, whatever the learner's Q-function."""

    def state_dict(self) -> dict[str, Any]:
        return {"counted": self.rows}


class _Regression(Regression):
    def __init__(self, design: Design, unseen: float | None):
        self.labels, self.unseen, self.weights = Labels(design.layout), unseen, design.weights
        self.known, row = np.unique(self.labels.numbers(design.states), return_inverse=True)
        self.cells, self.shape = row * design.action_count + design.actions, (len(self.known) + 1, design.action_count)
        self.mass = self._sums(self.weights)
        self.asked = _places(self.known, self.labels.numbers(design.queries))

    def fit(self, targets: Tensor) -> Tensor:
        seen = self.mass > 0
        means = self._sums(self.weights * targets.cpu().numpy()) / np.where(seen, self.mass, 1)
        if self.unseen is None:
            others = np.r_[means[:-1].sum(1) / seen[:-1].sum(1), means.sum() / seen.sum()][:, None]
        self.rows = np.where(seen, means, others if self.unseen is None else self.unseen)
        return torch.as_tensor(self.rows[self.asked], device=targets.device)

    def result(self, offset: float = 0.0) -> ActionValues:
        return TableValues(self.labels, self.known, self.rows + offset)

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.cells, values, self.shape[0] * self.shape[1]).reshape(self.shape)


def _places(known: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Where each of `numbers` is in `known`, or just past its end."""
    places = np.searchsorted(known, numbers)
    return np.where(np.r_[known, -1][places] == numbers, places, len(known))
