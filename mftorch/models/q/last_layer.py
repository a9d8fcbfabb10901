"""The last layer of a neural Q-function: weighted least squares, with pessimism away from the data.

Least squares extrapolates, and a Bellman maximum feeds on every error that is too optimistic. Two guards stop
that, and both fade as data arrive. Where the leverage is high, a value may not exceed the local average of
the targets. A pessimistic fit applies that sooner, and takes a local standard error off everywhere.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

_RIDGE = 0.01
_LOWEST_TARGET_WEIGHT = 0.02  # the local average counts the lowest target as this much of a sample
_OUTER_SLOPE = 1e-3  # beyond the range of the targets, this keeps the order of the actions
_SKETCH = 48  # random directions that measure a leverage
_BLOCK_ROWS = 2048


@dataclass
class Head:
    """Action values from F features. The weights are float32, for targets centred and scaled in float64."""

    weights: Tensor  # (F, 2 A + 1): least squares for each action, local averages for each, the local error
    roots: Tensor  # (A, F, K) a square root of each action's inverse Gram matrix, or a random projection of it
    mean: Tensor
    spread: Tensor
    lowest: Tensor
    highest: Tensor
    pessimistic: bool = True

    def __post_init__(self) -> None:
        self._actions, _, self._directions = self.roots.shape
        first, full = (0.0, 1 / 3) if self.pessimistic else (0.2, 1.0)  # the leverages between which the cap sets in
        self._kept, self._fall = self.weights.new_tensor(full / (full - first)), -1 / (full - first)
        self._range = float(self.lowest), float(self.highest)

    def __call__(self, features: Tensor, errors: Tensor | None = None) -> Tensor:
        """(N, A) the values. `errors` are the features' `standard_errors`, if they are known."""
        if errors is None:
            values = self.standardised(features)
        else:  # with each action's column in one piece of memory, many rows are several times faster to work on
            fitted, average, noise = (self.weights.T @ features.T).T.split(self._actions, 1)
            values = self._guarded(fitted, average, noise, errors)
        return values.double() * self.spread + self.mean

    def standardised(self, features: Tensor) -> Tensor:
        """(N, A) the values, centred and scaled. A single product gives all their parts."""
        sizes = [self._actions, self._actions, 1, self._actions * self._directions]
        fitted, average, noise, sketch = features.mm(self._matrix).split(sizes, 1)
        return self._guarded(fitted, average, noise, self._lengths(sketch))

    def standard_errors(self, features: Tensor) -> Tensor:
        """(N, A) of each fitted value, in units of one target's: the root of the leverage."""
        return self._lengths(features @ self._matrix[:, 2 * self._actions + 1 :])

    def linear(self, features: Tensor) -> Tensor:
        return (features @ self.weights[:, : self._actions]).double() * self.spread + self.mean

    @cached_property
    def _matrix(self) -> Tensor:
        return torch.cat([self.weights, self.roots.transpose(0, 1).flatten(1)], 1)

    def _lengths(self, sketch: Tensor) -> Tensor:
        return torch.linalg.vector_norm(sketch.view(-1, self._actions, self._directions), dim=2)

    def _guarded(self, fitted: Tensor, average: Tensor, noise: Tensor, errors: Tensor) -> Tensor:
        fitted = fitted.clamp(*self._range).lerp_(fitted, _OUTER_SLOPE)
        uncapped = torch.addcmul(self._kept, errors, errors, value=self._fall).clamp_(0.0, 1.0)
        values = fitted.minimum(average).lerp_(fitted, uncapped)
        return values.addcmul_(errors.clamp(max=1.0), noise.relu(), value=-1) if self.pessimistic else values

    def state_dict(self) -> dict[str, Any]:
        state = {item.name: getattr(self, item.name) for item in fields(self)}
        state["cautious"] = state.pop("pessimistic")  # as checkpoints name it
        return state

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Head:
        return cls(**{"pessimistic" if name == "cautious" else name: value for name, value in state.items()})


class LastLayer:
    """Solves for many targets on the same (N, F) features, whose rows come in one block an action.

    The first `local` features sum to 1 in every row.
    """

    def __init__(self, features: Tensor, sizes: list[int], weights: Tensor, local: int, caution: float):
        self.features, self.sizes, self.weights, self.local, self.caution = (features, sizes, weights, local, caution)
        self.blocks = features.split(sizes)
        size = features.shape[1]
        self.grams = features.new_zeros(len(sizes), size, size, dtype=torch.float64)
        for gram, block, block_weights in zip(self.grams, self.blocks, weights.split(sizes), strict=True):
            for rows, row_weights in zip(block.split(_BLOCK_ROWS), block_weights.split(_BLOCK_ROWS), strict=True):
                gram += (rows.T * row_weights) @ rows
        eye = torch.eye(size, dtype=torch.float64, device=features.device)
        grams = torch.cat([self.grams, self.grams.sum(0, keepdim=True)])
        # The second term outweighs the rounding of sums that were taken in single precision.
        grams = grams + (_RIDGE + 3e-6 * grams.diagonal(dim1=1, dim2=2)).diag_embed()
        roots = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(grams).L, eye, upper=False).mT
        inverses = roots @ roots.mT
        if size > 2 * _SKETCH:
            directions = torch.randn(size, _SKETCH, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
            roots = roots @ directions.to(roots) / _SKETCH**0.5
        self.roots, self.inverses, self.pooled = roots[:-1].float().contiguous(), inverses[:-1], inverses[-1]
        self.counts = self._moments(torch.ones_like(weights))[:, :local] + _LOWEST_TARGET_WEIGHT
        self.error = torch.zeros_like(eye[0])

    def _moments(self, values: Tensor) -> Tensor:
        """(A, F) the weighted sums of features times `values`."""
        parts = (values * self.weights).split(self.sizes)
        return torch.stack([part @ block for part, block in zip(parts, self.blocks, strict=True)]).double()

    def _coefficients(self, moments: Tensor) -> Tensor:
        """(A, F) each action's weights, shrunk toward those of one fit to all actions and not toward zero."""
        return (self.inverses @ (moments + _RIDGE * (self.pooled @ moments.sum(0)))[..., None])[..., 0]

    def _predictions(self, coefficients: Tensor) -> Tensor:
        return torch.cat([block @ row for block, row in zip(self.blocks, coefficients.float(), strict=True)])

    def fitted(self, targets: Tensor) -> Tensor:
        """(N,) the least-squares value of each row, with no guard."""
        scaled, mean, spread = _standardised(targets)
        return self._predictions(self._coefficients(self._moments(scaled))).double() * spread + mean

    def solve(self, targets: Tensor, measure: bool, pessimistic: bool = True) -> Head:
        """Fit the (N,) float64 targets. With `measure`, also renew the estimate of the local error."""
        scaled, mean, spread = _standardised(targets)
        moments, lowest = self._moments(scaled), scaled.min()
        fitted = self._coefficients(moments)
        averages = torch.zeros_like(fitted)
        averages[:, : self.local] = (moments[:, : self.local] + _LOWEST_TARGET_WEIGHT * lowest) / self.counts
        if measure and pessimistic and self.caution:
            residuals = (scaled - self._predictions(fitted)).abs()
            self.error = self.pooled @ self._moments(residuals).sum(0) * spread * self.caution
        weights = torch.cat([fitted, averages, self.error[None] / spread]).T.float()
        return Head(weights, self.roots, mean, spread, lowest, scaled.max(), pessimistic)


def _standardised(targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The targets from -1 to 1 in float32, and their mean and spread."""
    mean = targets.mean()
    spread = (targets - mean).abs().max().clamp(min=1e-30)
    return ((targets - mean) / spread).float(), mean, spread
