"""Extremely randomised trees (Geurts et al., 2006) as a Q-function. scikit-learn grows them."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from sklearn import config_context
from sklearn.tree import ExtraTreeRegressor
from torch import Tensor

from mftorch.data.layout import Layout
from mftorch.errors import InputError
from mftorch.models.q.forest import Forest, Nodes
from mftorch.models.q.q_function import ActionValues, Design, QFunction, Regression
from mftorch.settings import TreesSettings


class Trees(QFunction):
    """A forest for each action or, with `action_inputs`, one forest that takes the action as an input.

    Every Bellman iteration grows new trees, on the CPU. See TreesSettings for the options.
    """

    name = "trees"

    def __init__(self, **settings: Any):
        self.settings = TreesSettings.of(type(self).__name__, settings)

    def regression(self, design: Design, like: ActionValues | None = None) -> Regression:
        if (inputs := self.settings.action_inputs) is not None and len(inputs) != design.action_count:
            raise InputError(f"action_inputs has {len(inputs)} numbers, but there are {design.action_count} actions.")
        return _Regression(self.settings, design)

    def restore(self, state: dict[str, Any], layout: Layout, device: torch.device) -> ActionValues:
        forests = [
            Forest(Nodes(*(part.numpy() for part in saved["nodes"])), saved["sizes"].numpy()).checked(len(layout))
            for saved in state["forests"]
        ]
        return TreeValues(forests, state["centre"].numpy(), self.settings.action_inputs, state["offset"])

    def options(self) -> dict[str, Any]:
        return asdict(self.settings)


@dataclass
class TreeValues(ActionValues):
    forests: list[Forest]
    centre: np.ndarray  # trees work in float32, where 1e8 and 1e8 + 1 would be one level unless centred
    action_inputs: list[float] | None
    offset: float = 0.0

    def __call__(self, states: np.ndarray) -> np.ndarray:
        levels, columns = np.unique(np.array(self.action_inputs or [0], np.float32), return_inverse=True)
        inputs = np.ascontiguousarray(states - self.centre, np.float32)
        return np.hstack([forest(inputs, levels)[:, columns] for forest in self.forests]) + self.offset

    def state_dict(self) -> dict[str, Any]:
        forests = [{"nodes": list(forest.nodes), "sizes": forest.sizes} for forest in self.forests]
        return {"forests": forests, "centre": self.centre, "offset": self.offset}


class _Regression(Regression):
    """It grows the trees one by one, since on small data ExtraTreesRegressor spends half its time on set-up."""

    def __init__(self, settings: TreesSettings, design: Design):
        self.settings, self.design, self.centre = settings, design, np.median(design.states, 0)
        self.random = np.random.RandomState(design.rng.integers(2**32))
        # Neighbours take the same path through a tree, so in this order the processor foresees most branches.
        rows, self.order = _neighbourly(design.states), _neighbourly(design.queries)
        inputs = design.states - self.centre
        if settings.action_inputs is None:
            self.groups = [rows[design.actions[rows] == action] for action in range(design.action_count)]
        else:
            self.groups, inputs = [rows], np.c_[inputs, np.array(settings.action_inputs)[design.actions]]
        self.inputs = inputs.astype(np.float32)

    def fit(self, targets: Tensor) -> Tensor:
        goals = targets.cpu().numpy()
        # An action with no data is given the worst target.
        forests = [self._grow(rows if len(rows) else np.array([goals.argmin()]), goals) for rows in self.groups]
        self.values = TreeValues(forests, self.centre, self.settings.action_inputs)
        values = np.empty((len(self.order), self.design.action_count))
        values[self.order] = self.values(self.design.queries[self.order])
        return torch.as_tensor(values, device=targets.device)

    def result(self, offset: float = 0.0) -> ActionValues:
        return replace(self.values, offset=offset)

    def _grow(self, rows: np.ndarray, goals: np.ndarray) -> Forest:
        settings, data = self.settings, (self.inputs[rows], goals[rows], self.design.weights[rows])
        tree = ExtraTreeRegressor(
            min_samples_split=settings.min_split, min_samples_leaf=settings.min_leaf, random_state=self.random
        )
        with config_context(assume_finite=True, skip_parameter_validation=True):
            fits = (tree.fit(*data, check_input=False) for _ in range(settings.trees))
            return Forest.of([Nodes.of(fit, settings.min_variance) for fit in fits])


def _neighbourly(states: np.ndarray) -> np.ndarray:
    return KDTree(states / (states.std(0) + 1e-100)).indices
