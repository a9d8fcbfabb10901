"""One output's Gaussian process posterior, kept as factors that are cheap to apply.

GPyTorch's own prediction turns to iterative solves above 800 points, whose variances are too rough for
importance weights, and builds the whole test covariance.
"""

import math
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

CHUNK_ROWS = 512
EXACT_ROWS = 500
INDUCING_POINTS = 400
_CANDIDATES, _BLOCK = 2000, 40


def squared_distances(first: Tensor, second: Tensor) -> Tensor:
    """(..., N, M) between the rows of (..., N, P) and (..., M, P), as one matrix product."""
    own, other = first.square().sum(-1, keepdim=True), second.square().sum(-1, keepdim=True)
    return torch.cat([first, own, torch.ones_like(own)], -1) @ torch.cat([-2 * second, other**0, other], -1).mT


def matern(squared: Tensor) -> tuple[Tensor, Tensor]:
    """The Matern-5/2 correlation at `squared`, which is 5 times the squared distance, and minus 6 times its slope."""
    squared = squared.clamp(min=1e-20, max=1600)  # beyond that, products would be subnormal and slow
    distance = squared.rsqrt().mul_(squared)
    decay = (distance * -math.log2(math.e)).exp2_()
    slope = distance.add_(1).mul_(decay)
    return torch.addcmul(slope, squared, decay, value=1 / 3), slope


def inverse_root(matrix: Tensor, diagonal: Tensor) -> Tensor:
    """R with `R @ R.T` the inverse of `matrix + diag(diagonal)`."""
    eye = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.solve_triangular(psd_safe_cholesky(matrix + diagonal * eye), eye, upper=False).T


@dataclass
class Posterior:
    """A point has P columns under a Matern kernel, then J under a linear one."""

    smooth: Tensor  # (P,) the square root of 5 over each length scale
    linear: Tensor  # (J,) the variance of each linear coefficient
    amplitude: Tensor
    basis: Tensor  # (M, P + J)
    weights: Tensor  # (M,) the mean is these times the covariances with the basis
    root: Tensor  # (M, M) the data explain the squared norm of those covariances times this

    def covariance(self, first: Tensor, second: Tensor) -> Tensor:
        split = len(self.smooth)
        squared = squared_distances(first[:, :split] * self.smooth, second[:, :split] * self.smooth)
        result = matern(squared)[0].mul_(self.amplitude)
        return result.addmm_(first[:, split:] * self.linear, second[:, split:].T) if len(self.linear) else result

    def prior_variance(self, points: Tensor) -> Tensor:
        return self.amplitude + points[:, len(self.smooth) :].square() @ self.linear

    def __call__(self, points: Tensor, variance: bool = True) -> Tensor:
        """(2, N) the mean and its variance, or (1, N) the mean."""
        parts = []
        for chunk in points.to(self.basis).split(CHUNK_ROWS):
            cross = self.covariance(chunk, self.basis)
            moments = [cross @ self.weights]
            if variance:
                moments.append((self.prior_variance(chunk) - (cross @ self.root).square_().sum(1)).clamp_(min=0))
            parts.append(torch.stack(moments))
        return torch.cat(parts, 1).double()

    def given(
        self, x: Tensor, y: Tensor, noise: Tensor, extra: Tensor, rng: np.random.Generator
    ) -> tuple["Posterior", Tensor]:
        """This kernel's posterior on rows in random order, and its mean squared error on rows left out."""
        if len(x) <= EXACT_ROWS:
            root = inverse_root(self.covariance(x, x), noise + extra)
            weights = root @ (y @ root)
            fitted, left_out = replace(self, basis=x, weights=weights, root=root), weights / root.square().sum(1)
        else:
            fitted, left_out = self._sparse(x, y, noise, extra, rng)
        error = left_out.square().mean()
        single = Posterior(*(getattr(fitted, item.name).float() for item in fields(self)))
        probes = (x[:200] + 0.2 * x[:200].roll(1, 0)) / 1.2
        (mean, variance), (rough_mean, rough_variance) = fitted(probes), single(probes)
        loss = ((mean - rough_mean).square() + (variance - rough_variance).abs()) / (variance + noise + 1e-4)
        # Single precision is three times faster, and is used where it makes no difference.
        return single if loss.max() < 0.05 else fitted, error

    def _sparse(
        self, x: Tensor, y: Tensor, noise: Tensor, extra: Tensor, rng: np.random.Generator
    ) -> tuple["Posterior", Tensor]:
        """Condition through inducing points (Titsias, 2009). What they cannot express acts as further noise."""
        basis, missed = self._inducing(x[:_CANDIDATES], y[:_CANDIDATES], noise, rng)
        prior = self.covariance(basis, basis)
        whiten = inverse_root(prior, 1e-10 * prior.diagonal().mean())
        precision = (noise + missed + extra).rsqrt()
        gram, moment = torch.zeros_like(prior), torch.zeros_like(prior[0])
        kept: list[Tensor] = []
        for rows, values, say in zip(*(part.split(CHUNK_ROWS) for part in (x, y, precision)), strict=True):
            white = (self.covariance(rows, basis) @ whiten).mul_(say[:, None])
            gram.addmm_(white.T, white)
            moment.addmv_(white.T, values * say)
            kept += [white] * (len(kept) * CHUNK_ROWS < _CANDIDATES)
        strength, directions = torch.linalg.eigh(gram)
        total, axes, seen = strength.clamp(min=0) + 1, whiten @ directions, torch.cat(kept) @ directions
        coefficients, count = moment @ directions / total, len(seen)
        left_out = (y[:count] - seen @ coefficients / precision[:count]) / (1 - seen.square() @ (1 / total))
        return replace(self, basis=basis, weights=axes @ coefficients, root=axes * (1 - 1 / total).sqrt()), left_out

    def _inducing(self, x: Tensor, y: Tensor, noise: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Points that cover the rows, and the mean variance that they leave open.

        Each block is drawn where those before it leave the most open (Chen et al., 2022) and fit the worst. So a
        smooth output gets few points, and a kink gets many.
        """
        left, errors, tolerance = self.prior_variance(x), y.square(), max(0.03 * float(noise), 5e-5)
        factor, gram, jitter = x[:, :0], x[:0, :0], 1e-10 * left.mean()
        chosen: list[Tensor] = []
        while factor.shape[1] < INDUCING_POINTS and (not chosen or left.mean() > tolerance):
            chances = left * (errors + errors.mean() + noise)
            rows = (chances / torch.as_tensor(rng.exponential(size=len(x))).to(x)).topk(_BLOCK).indices
            columns = self.covariance(x, x[rows]).addmm_(factor, factor[rows].T, alpha=-1)
            columns = columns @ inverse_root(columns[rows], jitter)
            factor, left = torch.cat([factor, columns], 1), (left - columns.square().sum(1)).clamp_(min=0)
            products = columns.T @ factor
            gram = torch.cat([torch.cat([gram, products[:, :-_BLOCK].T], 1), products])
            ridged = psd_safe_cholesky(gram + (noise + left.mean()).expand(len(gram)).diag())
            errors = (y - factor @ torch.cholesky_solve((y @ factor)[:, None], ridged)[:, 0]).square()
            chosen.append(rows)
        return x[torch.cat(chosen).unique()], left.mean()
