"""The last layer of a neural Q-function: weighted least squares, with caution away from the data.

Least squares extrapolates, and a Bellman maximum feeds on every error that is too hopeful. Two guards stop
that, and both fade as data arrive. Where the leverage is high, a value may not exceed the local average of
the targets. A cautious fit applies that sooner, and takes a local standard error off everywhere.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_RIDGE = 0.01
_LOWEST_TARGET_WEIGHT = 0.02  # the local average counts the lowest target as this much of a sample
OUTER_SLOPE = 1e-3  # beyond the range of the targets, this keeps the order of the actions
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
    cautious: bool = True

    @property
    def cap(self) -> tuple[float, float]:
        """The leverages at which the cap begins and is complete."""
        return (0.0, 1 / 3) if self.cautious else (0.2, 1.0)

    def leverage(self, features: Tensor) -> Tensor:
        """(A, N) the variance of each fitted value, in units of one target's variance."""
        return (features @ self.roots).square_().sum(-1)

    def linear(self, features: Tensor) -> Tensor:
        return (features @ self.weights[:, : len(self.roots)]).double() * self.spread + self.mean

    def shares(self, leverage: Tensor) -> tuple[Tensor, Tensor]:
        """(A, N) how much of the cap applies, and how much of the local error."""
        first, full = self.cap
        return ((leverage - first) / (full - first)).clamp_(0, 1), leverage.clamp(max=1).sqrt_()

    def __call__(self, features: Tensor, shares: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """(N, A) the values. One row an action, as here, is several times faster to work on."""
        cap, doubt = shares or self.shares(self.leverage(features))
        fitted, average, error = (self.weights.T @ features.T).split(len(self.roots))
        fitted = torch.lerp(fitted.clamp(self.lowest, self.highest), fitted, OUTER_SLOPE)
        values = fitted.addcmul(cap, (average - fitted).clamp_(max=0))
        if self.cautious:
            values = values - doubt * error.clamp(min=0)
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

    def solve(self, targets: Tensor, measure: bool, cautious: bool = True) -> Head:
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
        if measure and cautious and self.caution:
            predictions = torch.cat([block @ row for block, row in zip(self.blocks, fitted.float(), strict=True)])
            self.error = self.pooled @ self._moments((scaled - predictions).abs()).sum(0) * spread * self.caution
        weights = torch.cat([fitted, averages, self.error[None] / spread]).T.float()
        return Head(weights, self.roots, mean, spread, lowest, scaled.max(), cautious)
