"""Fitted iteration: regress on targets, compute new targets from the fit, and repeat."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mftorch.errors import NumericalError
from mftorch.models.q_function import ActionValues, Design, QFunction

Backup = Callable[[Tensor], Tensor]  # (M, A) values of the design's queries to (N,) targets


def greedy_targets(rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    return rewards + discounts * next_values.amax(1)


def iterate(
    q: QFunction,
    design: Design,
    backup: Backup,
    start: np.ndarray,
    allowed: np.ndarray,
    like: ActionValues | None = None,
    tail: float = 0.0,
) -> tuple[ActionValues, float]:
    """The final fit and its weighted mean squared error, from the (M, A) values `start` of the queries.

    `backup` sees minus infinity where an action is not `allowed`. Where no episode ends, what the iterations
    have left out is one constant, `tail` times the last change of the targets; that is added.
    """
    tensor = partial(torch.tensor, device=design.device)
    regression = q.regression(design, like)
    # A state with no legal action is usually terminal, and there any finite value will do.
    barred = tensor(np.where(allowed | ~allowed.any(1, keepdims=True), 0, -np.inf).T.copy()).T
    values = tensor(start)
    for _ in range(design.iterations):
        targets = backup(values + barred)
        values = regression.fit(targets)
    if not bool(values.isfinite().all()):
        raise NumericalError("The Q-function's values are no longer finite. Check the network and its learning rate.")
    offset = tail * float((backup(values + barred) - targets).median()) if tail else 0.0
    fitted = regression.result(offset)
    rows = np.arange(0, len(targets), max(1, len(targets) // 2000))
    errors = fitted(design.states[rows])[range(len(rows)), design.actions[rows]] - offset - targets.cpu().numpy()[rows]
    return fitted, float(np.average(errors**2, weights=design.weights[rows]))
