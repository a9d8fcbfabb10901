"""The last layer of a neural Q-function: weighted least squares, with caution away from the data.

Least squares extrapolates, and a Bellman maximum feeds on every error that is too hopeful. Two guards stop
that, and both fade as data arrive. Where the leverage is high, a value may not exceed the local average of
the targets. Everywhere, a local standard error is taken off.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_RIDGE = 0.01
_LOWEST_TARGET_WEIGHT = 0.02  # the local average counts the lowest target as this much of a sample
_FULL_CAP_LEVERAGE = 1 / 3


@dataclass
class Head:
    """Action values from F features. The weights are float32, for targets centred and scaled in float64."""

    weights: Tensor  # (F, 2 A + 1): least squares for each action, local averages for each, the local error
    roots: Tensor  # (A, F, F) a square root of each action's inverse Gram matrix
    mean: Tensor
    spread: Tensor
    lowest: Tensor
    highest: Tensor

    def leverage(self, features: Tensor) -> Tensor:
        """(A, N) the variance of each fitted value, in units of one target's variance."""
        if len(features) <= 256:
            return (features @ self.roots).square_().sum(-1)
        return torch.stack([(features @ root).square_().sum(1) for root in self.roots])

    def linear(self, features: Tensor) -> Tensor:
        return (features @ self.weights[:, : len(self.roots)]).double() * self.spread + self.mean

    def __call__(self, features: Tensor, leverage: Tensor) -> Tensor:
        """(N, A) the values. One row an action, as here, is several times faster to work on."""
        fitted, average, error = (self.weights.T @ features.T).split(len(self.roots))
        # The tiny slope beyond the range of the targets keeps the order of the actions there.
        fitted = torch.lerp(fitted.clamp(self.lowest, self.highest), fitted, 1e-3)
        capped = fitted - (leverage / _FULL_CAP_LEVERAGE).clamp_(max=1) * (fitted - average).clamp_(min=0)
        values = capped - leverage.clamp(max=1).sqrt_() * error.clamp(min=0)
        return values.T.double() * self.spread + self.mean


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
            for rows, row_weights in zip(block.split(4096), block_weights.split(4096), strict=True):
                scaled = rows.double() * row_weights.double().sqrt()[:, None]
                gram.addmm_(scaled.T, scaled)
        eye = torch.eye(size, dtype=torch.float64, device=features.device)
        grams = torch.cat([self.grams, self.grams.sum(0, keepdim=True)]) + _RIDGE * eye
        roots = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(grams).L, eye, upper=False).mT
        inverses = roots @ roots.mT
        self.roots, self.inverses, self.pooled = roots[:-1].float().contiguous(), inverses[:-1], inverses[-1]
        self.counts = self._moments(torch.ones_like(weights))[:, :local] + _LOWEST_TARGET_WEIGHT
        self.error = torch.zeros_like(eye[0])

    def _moments(self, values: Tensor) -> Tensor:
        """(A, F) the weighted sums of features times `values`."""
        parts = (values * self.weights).split(self.sizes)
        return torch.stack([part @ block for part, block in zip(parts, self.blocks, strict=True)]).double()

    def solve(self, targets: Tensor, measure: bool) -> Head:
        """Fit the (N,) float64 targets. With `measure`, also renew the estimate of the local error."""
        mean = targets.mean()
        spread = (targets - mean).abs().max().clamp(min=1e-30)
        scaled = ((targets - mean) / spread).float()
        moments, lowest = self._moments(scaled), scaled.min()
        # Each action's weights are shrunk toward those of one fit to all actions, not toward zero.
        shared = self.pooled @ moments.sum(0)
        fitted = (self.inverses @ (moments + _RIDGE * shared)[..., None])[..., 0]
        averages = torch.zeros_like(fitted)
        averages[:, : self.local] = (moments[:, : self.local] + _LOWEST_TARGET_WEIGHT * lowest) / self.counts
        if measure and self.caution:
            predictions = torch.cat([block @ row for block, row in zip(self.blocks, fitted.float(), strict=True)])
            self.error = self.pooled @ self._moments((scaled - predictions).abs()).sum(0) * spread * self.caution
        weights = torch.cat([fitted, averages, self.error[None] / spread]).T.float()
        return Head(weights, self.roots, mean, spread, lowest, scaled.max())
