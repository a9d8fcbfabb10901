"""The interface of a transfer."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.solvers.solver import Owner, Problem, Solver
from mftorch.tasks.deadline import Deadline
from mftorch.tasks.domain import Domain


class Transfer(ABC):
    """Sets the cheap data against the real samples, and gives `solver` the problem that follows from both."""

    def __init__(self, learner: Owner, solver: Solver):
        self.learner, self.solver = learner, solver
        self.domain: Domain = solver.domain

    def prepare(self) -> None:
        """Gather and check the cheap data, unless that has been done."""

    @abstractmethod
    def fit(self, target: Samples, rng: np.random.Generator) -> Problem | None:
        """`target` holds the real samples, in the domain's states. None says that no cheap data is fit to use."""

    def deadlines(self) -> list[Deadline]:
        """Those that the cheap data shows."""
        return []

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
