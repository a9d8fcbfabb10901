"""The interface between learners and Q-functions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mftorch.data.layout import Layout
from mftorch.errors import InputError
from mftorch.models.q.losses import Loss

_CHUNK_ROWS = 1024


def in_chunks(function: Callable[[slice], Tensor], count: int) -> np.ndarray:
    """What `function` gives for each slice of `count` rows, as one float64 array."""
    with torch.inference_mode():
        parts = [function(slice(row, row + _CHUNK_ROWS)).cpu().numpy() for row in range(0, count or 1, _CHUNK_ROWS)]
    return parts[0].astype(float, copy=False) if len(parts) == 1 else np.concatenate(parts, dtype=float)


def outputs_of(
    forward: Callable[[Tensor], Tensor], inputs: Callable[[np.ndarray], Tensor], states: np.ndarray
) -> np.ndarray:
    """`forward(inputs(states))` as an array. For a single state, chunks would cost as much as the arithmetic."""
    if len(states) == 1:
        return forward(inputs(states)).numpy(force=True)
    return in_chunks(lambda rows: forward(inputs(states[rows])), len(states))


@dataclass(frozen=True)
class Design:
    """The part of a weighted regression that stays the same while its targets are iterated."""

    layout: Layout
    action_count: int
    states: np.ndarray  # (N, D)
    actions: np.ndarray  # (N,)
    weights: np.ndarray  # (N,) positive
    queries: np.ndarray  # (M, D) the states whose values the next targets need
    iterations: int  # how often `fit` will be called
    rng: np.random.Generator
    device: torch.device
    rough: bool = False  # speed matters more than accuracy


class ActionValues(ABC):
    """A fitted Q-function."""

    @abstractmethod
    def __call__(self, states: np.ndarray) -> np.ndarray:
        """(N, A) float64 values of the (N, D) states."""

    def ranking(self, states: np.ndarray) -> np.ndarray:
        """Scores that order each state's actions as the values do, and may be quicker to compute."""
        return self(states)

    def of_tensor(self, states: Any) -> Tensor:
        """The values of float64 states on the network's device, for tracing and for rollouts that stay there."""
        raise InputError("Beyond small discrete spaces, only q=network can be exported to ONNX. Export a table.")

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values from which `QFunction.restore` rebuilds this."""


class Regression(ABC):
    """A fit in progress. It can prepare once whatever depends on the design alone."""

    pessimistic = True  # whether the next fits lower the values that they are unsure of

    @abstractmethod
    def fit(self, targets: Tensor) -> Tensor:
        """Fit the (N,) targets, and return the (M, A) values of the design's queries."""

    @abstractmethod
    def result(self, offset: float = 0.0) -> ActionValues:
        """The last fit, with `offset` added to every value."""


class QFunction(ABC):
    """A kind of Q-function with its options. It holds nothing fitted, so learners can share one."""

    name: ClassVar[str]
    has_backup_rules: ClassVar[bool] = False  # its regressions heed `pessimistic`, and further iterations are cheap
    # With more than twice this many rows, a fit starts on this many and is then refined on all through `like`.
    warm_up_rows: ClassVar[float] = math.inf
    most_rows: ClassVar[float] = math.inf  # more are drawn from by their weights

    @property
    def own_loss(self) -> Loss | None:
        """The loss that its fits minimise, unless that is the squared error."""
        return None

    @abstractmethod
    def regression(self, design: Design, like: ActionValues | None = None) -> Regression:
        """Start a fit. `like` is an earlier fit on the same space, whose representation may be kept."""

    def mean_regression(self, design: Design) -> Regression:
        """Start a fit of plain conditional means, with none of the pessimism that values need."""
        return self.regression(design)

    @abstractmethod
    def restore(self, state: dict[str, Any], layout: Layout, device: torch.device) -> ActionValues: ...

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """Plain keyword arguments that rebuild this."""

    def check(self, layout: Layout) -> None:
        """Raise InputError if states of this layout cannot be fitted."""
