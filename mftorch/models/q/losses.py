"""Minimising any loss with a solver that only knows least squares."""

from collections.abc import Callable

import torch
from torch import Tensor

type Loss = Callable[[Tensor, Tensor], Tensor]  # of predictions and targets, entry by entry

_HALVINGS, _STEP_HALVINGS = 24, 8  # of the interval that holds a minimum. Later steps mend a step's own error.
_LEAST_REACH = 0.1  # of the mean residual


def is_squared_error(loss: Loss) -> bool:
    """Whether it gives the squared error on standardised values of every size."""
    sizes = torch.logspace(-3, 3, 13, dtype=torch.float32)
    predictions = torch.cartesian_prod(*[torch.cat([-sizes, 0 * sizes[:1], sizes])] * 2)
    wanted, found = (predictions - predictions.flip(1)).square(), loss(predictions, predictions.flip(1))
    return found.shape == wanted.shape and torch.allclose(found.to(wanted), wanted, atol=0)


def best_constant(loss: Loss, values: Tensor) -> Tensor:
    """The one prediction with the least loss for all (N,) `values`, such as their median under the absolute error."""
    return _root(
        lambda guess: _slopes(loss, guess.expand_as(values), values).sum(), values.min(), values.max(), _HALVINGS
    )


class WorkingTargets:
    """Targets whose least-squares fit is the fit of the real ones under a convex `loss`.

    They are found by Douglas-Rachford splitting, which alternates that fit with a step on each row's own loss. So a
    solver keeps its factorisation, and the loss may have kinks. Each call goes on from the last, so the real targets
    may change in between, as they do in a Bellman iteration.
    """

    def __init__(self, loss: Loss):
        self.loss = loss
        self.shift: Tensor | float = 0.0  # from the real targets to the working ones
        self.reach: Tensor | None = None  # about how far the last step moved a row

    def __call__(self, targets: Tensor, least_squares: Callable[[Tensor], Tensor], steps: int) -> Tensor:
        """(N,) for the (N,) real `targets`. `least_squares` gives the fitted value of each row."""
        level, spread = targets.mean(), targets.std(correction=0)
        if not spread > 0:
            return targets
        working, wanted = (targets + self.shift - level) / spread, (targets - level) / spread
        for _ in range(steps):
            fitted = (least_squares(working * spread + level) - level) / spread
            errors = (fitted - wanted).abs()
            # Steps as long as a typical residual converge fastest. The mean of the roots is deaf to outliers.
            reach = torch.maximum(errors.sqrt().mean().square(), _LEAST_REACH * errors.mean()).clamp(min=1e-9)
            slope = (errors * _slopes(self.loss, fitted, wanted).abs()).sum() / errors.sum()
            pull = (working - fitted) * (1 if self.reach is None else reach * spread / self.reach)
            working = pull + self._proximal(fitted - pull, wanted, (reach / slope).nan_to_num(0, 0))
            self.reach = reach * spread
        self.shift = (working - wanted) * spread
        return targets + self.shift

    def _proximal(self, start: Tensor, targets: Tensor, rate: Tensor) -> Tensor:
        """(N,) the predictions that minimise `rate` times their loss plus half their squared distance from `start`."""
        furthest = start - rate * _slopes(self.loss, start, targets)
        return _root(
            lambda guess: guess - start + rate * _slopes(self.loss, guess, targets), start, furthest, _STEP_HALVINGS
        )


def _slopes(loss: Loss, predictions: Tensor, targets: Tensor) -> Tensor:
    with torch.enable_grad():
        predictions = predictions.detach().requires_grad_()
        return torch.autograd.grad(loss(predictions[:, None], targets[:, None]).sum(), predictions)[0]


def _root(rising: Callable[[Tensor], Tensor], one: Tensor, other: Tensor, halvings: int) -> Tensor:
    """Where each entry of a `rising` function passes 0, between these two ends."""
    middle, width = (one + other) / 2, (one - other).abs() / 2
    for _ in range(halvings):
        width = width / 2
        middle = middle - width * rising(middle).sign()
    return middle
