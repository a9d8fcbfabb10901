"""Many rows, summarised at a few inducing points.

An exact Gaussian process on the summary has the posterior of sparse regression (Titsias, 2009) on all the rows.
GPyTorch's own prediction for that model visits every row again in each call, which takes several times as long.
"""

from typing import NamedTuple

import numpy as np
import torch
from gpytorch import settings
from gpytorch.kernels import InducingPointKernel, Kernel
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

CHUNK_ROWS = 256  # their covariances with the inducing points fit in a processor's cache
INDUCING_POINTS = 400  # a variance costs the square of this
_CANDIDATES, _BLOCK = 2000, 40  # rows from which the points are drawn, and how many at a time
_NOISE_SHARE, _LEAST_LEFT = 0.03, 5e-5  # no more points are drawn once they leave less variance open than either
_JITTER = 1e-10  # of the prior variance
_LEAST_PRECISION = 1e-6  # over the prior's; a direction that no row shows gets this in place of none


class Summary(NamedTuple):
    points: Tensor  # (M, P)
    values: Tensor  # (M,) the generalised least squares estimate of the function there
    covariance: Tensor  # (M, M) of that estimate's errors
    left_out: Tensor  # the errors on some of the rows, each left out of the fit


def summarised(kernel: Kernel, x: Tensor, y: Tensor, noise: Tensor, extra: Tensor) -> Summary:
    """Of rows in random order. What the inducing points cannot express acts as further noise."""
    points, missed = _inducing(kernel, x[:_CANDIDATES], y[:_CANDIDATES], noise)
    sparse, precision = InducingPointKernel(kernel, points, None).eval(), (noise + missed + extra).rsqrt()

    def root(rows: Tensor) -> Tensor:
        with settings.sgpr_diagonal_correction(False):
            return sparse.forward(rows, rows).root.to_dense()

    gram, moment = x.new_zeros(len(points), len(points)), x.new_zeros(len(points))
    kept: list[Tensor] = []
    for rows, values, weights in zip(*(part.split(CHUNK_ROWS) for part in (x, y, precision)), strict=True):
        white = root(rows) * weights[:, None]
        gram.addmm_(white.T, white)
        moment.addmv_(white.T, values * weights)
        kept += [white] * (len(kept) * CHUNK_ROWS < _CANDIDATES)
    strength, directions = torch.linalg.eigh(gram)
    strength, moment, seen = strength.clamp(min=_LEAST_PRECISION), moment @ directions, torch.cat(kept) @ directions
    errors = y[: len(seen)] - seen @ (moment / (1 + strength)) / precision[: len(seen)]
    axes = root(points) @ directions / strength.sqrt()
    return Summary(
        points, axes @ (moment / strength.sqrt()), axes @ axes.T, errors / (1 - seen.square() @ (1 / (1 + strength)))
    )


def _inducing(kernel: Kernel, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Points that cover the rows, and the mean variance that they leave open.

    Each block is drawn where those before it leave the most open (Chen et al., 2022) and fit the worst. So a
    smooth output gets few points, and a kink gets many.
    """
    left, errors, rng = kernel(x, diag=True), y.square(), np.random.default_rng(0)
    factor, gram = x[:, :0], x[:0, :0]
    chosen: list[Tensor] = []
    jitter, tolerance = _JITTER * left.mean(), max(_NOISE_SHARE * float(noise), _LEAST_LEFT)
    while factor.shape[1] < INDUCING_POINTS and (not chosen or left.mean() > tolerance):
        chances = left * (errors + errors.mean() + noise)
        rows = (chances / torch.as_tensor(rng.exponential(size=len(x))).to(x)).topk(_BLOCK).indices
        columns = kernel(x, x[rows]).to_dense().addmm(factor, factor[rows].T, alpha=-1)
        pivots = psd_safe_cholesky(columns[rows] + jitter.expand(_BLOCK).diag())
        columns = torch.linalg.solve_triangular(pivots.T, columns, upper=True, left=False)
        factor, left = torch.cat([factor, columns], 1), (left - columns.square().sum(1)).clamp_(min=0)
        products = columns.T @ factor
        gram = torch.cat([torch.cat([gram, products[:, :-_BLOCK].T], 1), products])
        ridged = psd_safe_cholesky(gram + (noise + left.mean()).expand(len(gram)).diag())
        errors = (y - factor @ torch.cholesky_solve((y @ factor)[:, None], ridged)[:, 0]).square()
        chosen.append(rows[pivots.diagonal().square() > 10 * jitter])  # the others repeat a point
    return x[torch.cat(chosen)], left.mean()
