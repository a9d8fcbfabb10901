"""Fitted iteration: regress on targets, compute new targets from the fit, and repeat."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mftorch.data.samples import Samples
from mftorch.errors import NumericalError
from mftorch.models.q.q_function import ActionValues, Design, QFunction
from mftorch.tasks.domain import legal_or_all

type Backup = Callable[[Tensor], Tensor]  # (M, A) values of the design's queries to (N,) targets


def thinned(samples: Samples, weights: np.ndarray, rows: float, rng: np.random.Generator) -> tuple[Samples, np.ndarray]:
    """About `rows` of the samples, with weights under which they stand for all."""
    chances = (weights * rows / weights.sum()).clip(max=1)
    kept = rng.random(len(samples)) < chances
    return samples[kept], weights[kept] / chances[kept]


class Iteration:
    """`allowed` (M, A) says which actions are legal at the design's queries, and `start` holds their first values.
    A further run goes on from the last, with the same features."""

    def __init__(
        self, q: QFunction, design: Design, start: np.ndarray, allowed: np.ndarray, like: ActionValues | None = None
    ):
        self.design, self.regression = design, q.regression(design, like)
        self.values = torch.tensor(start, device=design.device)
        barred = np.where(legal_or_all(allowed), 0, -np.inf)
        self.barred = torch.tensor(barred.T.copy(), device=design.device).T if barred.any() else None

    def run(
        self, backup: Backup, tail: float = 0.0, pessimistic: bool = True, most: int | None = None
    ) -> tuple[ActionValues, float]:
        """The final fit and its weighted mean squared error.

        `backup` sees minus infinity for illegal actions. Where no episode ends, what the iterations have left out
        is one constant, `tail` times the last change of the targets; that is added.
        """
        design, self.regression.pessimistic = self.design, pessimistic
        for _ in range(min(most or design.iterations, design.iterations)):
            targets = backup(self.legal_values())
            self.values = self.regression.fit(targets)
        if not bool(self.values.isfinite().all()):
            message = "The Q-function's values are no longer finite. Check the network and its learning rate."
            raise NumericalError(message)
        offset = tail * float((backup(self.legal_values()) - targets).median()) if tail else 0.0
        fitted, rows = self.regression.result(offset), np.arange(0, len(targets), max(1, len(targets) // 1000))
        errors = fitted(design.states[rows])[range(len(rows)), design.actions[rows]] - targets.cpu().numpy()[rows]
        return fitted, float(np.average((errors - offset) ** 2, weights=design.weights[rows]))

    def legal_values(self) -> Tensor:
        return self.values if self.barred is None else self.values + self.barred
