"""Gaussian process regression: exact on small data, sparse on large.

GPyTorch gives the kernels, the likelihood and the marginal likelihood. The posterior is kept as Cholesky
factors and applied in chunks, in float64. GPyTorch's own prediction turns to iterative solves above 800
points, whose variances are too rough for importance weights, and builds the whole test covariance.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import LinearKernel, MaternKernel, ScaleKernel
from linear_operator.utils.cholesky import psd_safe_cholesky
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from mftorch.errors import NumericalError
from mftorch.models.points import farthest_points

EXACT_ROWS = 1000
INDUCING_POINTS = 400
TUNING_ROWS = 300
CHUNK_ROWS = 256
_MOST_LENGTH_SCALES = 128


class GaussianProcess:
    """Independent Matern-5/2 processes for the B columns of `outputs`, with learned noise and length scales.

    `inputs` (N, P) should be standardised. The prior mean is 0. `features` (N, B, J), if given, enter through
    a linear kernel with `feature_variances` (J,) as the starting guess for their coefficients' variances.
    """

    def __init__(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        rng: np.random.Generator,
        device: torch.device | str = "cpu",
        features: np.ndarray | None = None,
        feature_variances: np.ndarray | None = None,
    ):
        self.device = torch.device(device)
        self.scale = np.sqrt((outputs**2).mean(0))
        self.active = np.flatnonzero(self.scale > 0)
        self.noise = np.zeros(outputs.shape[1])  # (B,) learned noise variance
        self.error = np.zeros(outputs.shape[1])  # (B,) mean squared error on rows left out
        if not len(self.active):
            return
        x, y = (
            self._points(inputs, features),
            self._tensor((outputs[:, self.active] / self.scale[self.active]).T),
        )
        order = torch.as_tensor(rng.permutation(len(inputs)), device=self.device)
        for least_noise in (1e-6, 1e-3):
            try:
                with _cholesky():
                    rows = order[:TUNING_ROWS]
                    self.model = _Model(x[:, rows], y[:, rows], inputs.shape[1], feature_variances)
                    _tune(self.model, least_noise)
                    self.model.requires_grad_(False)
                    error = self._exact(x, y) if len(inputs) <= EXACT_ROWS else self._sparse(x, y, order)
                break
            except (NanError, NotPSDError) as fault:
                cause = fault
        else:
            raise NumericalError(f"A Gaussian process could not be fitted to {len(inputs)} rows: {cause}")
        squared = self.scale[self.active] ** 2
        self.noise[self.active] = self.model.likelihood.noise.detach()[:, 0].cpu().numpy() * squared
        self.error[self.active] = error.cpu().numpy() * squared

    def predict(self, inputs: np.ndarray, features: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and its variance, without the noise: each (N, B)."""
        mean, variance = np.zeros((2, len(inputs), len(self.scale)))
        for cells, x, cross in self._chunks(inputs, features):
            left = self.model.kernel(x, diag=True) - (cross @ self._root).square_().sum(-1)
            mean[cells] = (cross @ self._weights)[..., 0].T.cpu().numpy()
            variance[cells] = left.clamp_(min=0).T.cpu().numpy()
        return mean * self.scale, variance * self.scale**2

    def mean(self, inputs: np.ndarray) -> np.ndarray:
        mean = np.zeros((len(inputs), len(self.scale)))
        for cells, _, cross in self._chunks(inputs, None):
            mean[cells] = (cross @ self._weights)[..., 0].T.cpu().numpy()
        return mean * self.scale

    def _chunks(self, inputs: np.ndarray, features: np.ndarray | None) -> Iterator[tuple[Any, Tensor, Tensor]]:
        """Each chunk's place in the result, its points, and their covariances with the basis."""
        for start in range(0, len(inputs) if len(self.active) else 0, CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            x = self._points(inputs[rows], None if features is None else features[rows])
            with _cholesky():
                cross = self.model.kernel(x, self._basis).to_dense()
            yield (rows, self.active), x, cross

    def _exact(self, x: Tensor, y: Tensor) -> Tensor:
        """Condition on every row, and return the leave-one-out error."""
        self._basis = x
        self._root = _inverse_root(self.model.kernel(x).to_dense(), self.model.likelihood.noise)
        self._weights = self._root @ (self._root.mT @ y[..., None])
        return (self._weights[..., 0] / self._root.square().sum(-1)).square().mean(-1)

    def _sparse(self, x: Tensor, y: Tensor, order: Tensor) -> Tensor:
        """Condition through inducing points (Titsias, 2009), and return the generalised cross-validation error."""
        candidates = x[:, order[:4000]]
        self._basis = candidates[:, farthest_points(candidates[0, :, : self.model.inputs], INDUCING_POINTS)]
        kernel = self.model.kernel
        prior = kernel(self._basis).to_dense()
        whiten = _inverse_root(prior, 1e-9 * prior.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True))
        gram, moment = torch.zeros_like(prior), torch.zeros_like(prior[..., :1])
        for x_part, y_part in zip(x.split(CHUNK_ROWS, 1), y.split(CHUNK_ROWS, 1), strict=True):
            white = kernel(x_part, self._basis).to_dense() @ whiten
            gram += white.mT @ white
            moment += white.mT @ y_part[..., None]
        strength, directions = torch.linalg.eigh(gram)
        strength = strength.clamp(min=0)
        # What the inducing points cannot express acts as further noise.
        missed = (kernel(candidates, diag=True).mean(-1) - strength.sum(-1) / y.shape[1]).clamp(min=0)
        total = strength + self.model.likelihood.noise + missed[:, None]
        projected = (directions.mT @ moment)[..., 0]
        self._weights = whiten @ directions @ (projected / total)[..., None]
        self._root = whiten @ directions * (strength / total).sqrt()[:, None]
        squares = y.square().sum(-1) - (projected.square() * (2 * total - strength) / total.square()).sum(-1)
        return squares.clamp(min=0) / y.shape[1] / (1 - (strength / total).sum(-1) / y.shape[1]).square()

    def _points(self, inputs: np.ndarray, features: np.ndarray | None) -> Tensor:
        """(B, N, P + J) for the active outputs."""
        x = self._tensor(inputs).expand(len(self.active), -1, -1)
        if features is None:
            return x
        scaled = features[:, self.active] / self.scale[self.active, None]
        return torch.cat([x, self._tensor(scaled).transpose(0, 1)], -1)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float64, device=self.device)


class _Model(gpytorch.models.ExactGP):
    """Every hyper-parameter is stored as its logarithm, and has a normal prior around its starting value."""

    def __init__(self, x: Tensor, y: Tensor, inputs: int, feature_variances: np.ndarray | None):
        batch = y.shape[:1]
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch, noise_constraint=_log()))
        self.inputs = inputs
        matern = MaternKernel(
            ard_num_dims=inputs if inputs <= _MOST_LENGTH_SCALES else None,
            active_dims=tuple(range(inputs)),
            batch_shape=batch,
            lengthscale_constraint=_log(),
        )
        smooth = ScaleKernel(matern, batch_shape=batch, outputscale_constraint=_log())
        self.kernel: gpytorch.kernels.Kernel = smooth
        # A parameter, its starting value, and the prior's standard deviation in its logarithm
        priors = [
            (self.likelihood.raw_noise, 0.02, 4.0),
            (matern.raw_lengthscale, math.sqrt(min(inputs, 16)), 1.5),
            (smooth.raw_outputscale, 1.0, 2.0),
        ]
        if feature_variances is not None:
            linear = LinearKernel(
                ard_num_dims=len(feature_variances),
                active_dims=tuple(range(inputs, x.shape[-1])),
                batch_shape=batch,
                variance_constraint=_log(),
            )
            self.kernel = smooth + linear
            priors.append((linear.raw_variance, feature_variances, 1.5))
        self.to(x)
        self.priors = [(raw, torch.as_tensor(np.log(start)).to(x), spread) for raw, start, spread in priors]
        for raw, start, _ in self.priors:
            raw.data.copy_(start)

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))


@torch.enable_grad()
def _tune(model: _Model, least_noise: float) -> None:
    """Maximise the marginal likelihood times the priors."""
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    (x,), y = model.train_inputs, model.train_targets
    raws = [raw for raw, _, _ in model.priors]

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        vector_to_parameters(torch.tensor(vector).to(x), raws)
        surprise = sum(((raw - start) / spread).square().sum() / 2 for raw, start, spread in model.priors)
        value = surprise / y.shape[-1] - likelihood(model(x), y).sum()
        return value.item(), parameters_to_vector(torch.autograd.grad(value, raws)).cpu().numpy()

    start = parameters_to_vector(raws).detach().cpu().numpy()
    bounds = [(math.log(least_noise), 1.0)] * len(y) + [(value - 7, value + 7) for value in start[len(y) :]]
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 30, "ftol": 5e-4})
    if not np.isfinite(best.fun):
        raise NanError("its marginal likelihood is not finite")
    vector_to_parameters(torch.tensor(best.x).to(x), raws)


def _log() -> Positive:
    return Positive(transform=torch.exp, inv_transform=torch.log)


def _inverse_root(matrix: Tensor, diagonal: Tensor) -> Tensor:
    """R with `R @ R.T` the inverse of `matrix + diagonal * I`, for a batch."""
    eye = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.solve_triangular(psd_safe_cholesky(matrix + diagonal[..., None] * eye), eye, upper=False).mT


@contextmanager
def _cholesky() -> Iterator[None]:
    with (
        gpytorch.settings.fast_computations(False, False, False),
        gpytorch.settings.lazily_evaluate_kernels(False),
        gpytorch.settings.debug(False),
        warnings.catch_warnings(action="ignore", category=NumericalWarning),
    ):
        yield
