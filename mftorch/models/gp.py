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

from mftorch.data.cache import NO_CACHE, Arrays, Cache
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
    `extra_noise` (N, B) is known variance that adds to the learned noise.
    """

    def __init__(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        rng: np.random.Generator,
        device: torch.device | str = "cpu",
        features: np.ndarray | None = None,
        feature_variances: np.ndarray | None = None,
        extra_noise: np.ndarray | None = None,
        cache: Cache = NO_CACHE,
    ):
        self.device = torch.device(device)
        self.scale = np.sqrt((outputs**2).mean(0))
        self.active = active = np.flatnonzero(self.scale > 0)
        self.noise = np.zeros(outputs.shape[1])  # (B,) learned noise variance
        self.error = np.zeros(outputs.shape[1])  # (B,) mean squared error on rows left out
        if not len(active):
            return
        squared = self.scale[active] ** 2
        x, y = self._points(inputs, features), self._tensor((outputs[:, active] / self.scale[active]).T)
        extra = torch.zeros_like(y) if extra_noise is None else self._tensor((extra_noise[:, active] / squared).T)
        order = rng.permutation(len(inputs))
        rows = order[:TUNING_ROWS]
        with _cholesky():
            self.model = _Model(x[:, rows], y[:, rows], extra[:, rows], inputs.shape[1], feature_variances)
            fit = cache.get(lambda: self._fit(x, y, extra, order), inputs, outputs, order, features, extra_noise)
        self.model.requires_grad_(False).load(fit["parameters"])
        self._basis, self._root, self._weights = (self._tensor(fit[name]) for name in ("basis", "root", "weights"))
        self.noise[active] = self.model.likelihood.noise[:, 0].cpu().numpy() * squared
        self.error[active] = fit["error"] * squared

    def _fit(self, x: Tensor, y: Tensor, extra: Tensor, order: np.ndarray) -> Arrays:
        start = self.model.vector()
        for least_noise in (1e-6, 1e-3):
            try:
                parameters = _tune(self.model, start, least_noise)
                with torch.no_grad():
                    parts = self._exact(x, y, extra) if y.shape[1] <= EXACT_ROWS else self._sparse(x, y, extra, order)
            except (NanError, NotPSDError, torch.linalg.LinAlgError) as fault:
                cause = fault
            else:
                arrays = (part.contiguous().cpu().numpy() for part in parts)
                return dict(zip(("basis", "root", "weights", "error"), arrays, strict=True), parameters=parameters)
        raise NumericalError(f"A Gaussian process could not be fitted to {y.shape[1]} rows: {cause}")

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

    def _exact(self, x: Tensor, y: Tensor, extra: Tensor) -> tuple[Tensor, ...]:
        """Condition on every row. The error is that of leaving one out."""
        root = _inverse_root(self.model.kernel(x).to_dense(), self.model.likelihood.noise + extra)
        weights = root @ (root.mT @ y[..., None])
        return x, root, weights, (weights[..., 0] / root.square().sum(-1)).square().mean(-1)

    def _sparse(self, x: Tensor, y: Tensor, extra: Tensor, order: np.ndarray) -> tuple[Tensor, ...]:
        """Condition through inducing points (Titsias, 2009). The error is by generalised cross-validation."""
        kernel, candidates = self.model.kernel, x[:, order[:4000]]
        basis = candidates[:, farthest_points(candidates[0, :, : self.model.inputs], INDUCING_POINTS)]
        prior = kernel(basis).to_dense()
        whiten = _inverse_root(prior, 1e-9 * prior.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True))
        # What the inducing points cannot express acts as further noise.
        probes = candidates[:, :1000]
        missed = kernel(probes, diag=True) - (kernel(probes, basis).to_dense() @ whiten).square().sum(-1)
        noise = self.model.likelihood.noise + missed.clamp(min=0).mean(-1, keepdim=True)
        say = (noise / (noise + extra)).sqrt()
        y = y * say
        gram, moment = torch.zeros_like(prior), torch.zeros_like(prior[..., :1])
        for x_part, y_part, say_part in zip(*(part.split(CHUNK_ROWS, 1) for part in (x, y, say)), strict=True):
            white = kernel(x_part, basis).to_dense() @ whiten * say_part[..., None]
            gram += white.mT @ white
            moment += white.mT @ y_part[..., None]
        strength, directions = torch.linalg.eigh(gram)
        strength, axes = strength.clamp(min=0), whiten @ directions
        total, projected = strength + noise, (directions.mT @ moment)[..., 0]
        squares = y.square().sum(-1) - (projected.square() * (2 * total - strength) / total.square()).sum(-1)
        error = squares.clamp(min=0) / y.shape[1] / (1 - (strength / total).sum(-1) / y.shape[1]).square()
        return basis, axes * (strength / total).sqrt()[:, None], axes @ (projected / total)[..., None], error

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

    def __init__(self, x: Tensor, y: Tensor, extra: Tensor, inputs: int, feature_variances: np.ndarray | None):
        batch = y.shape[:1]
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch, noise_constraint=_log()))
        self.inputs, self.extra = inputs, extra
        matern = MaternKernel(
            ard_num_dims=inputs if inputs <= _MOST_LENGTH_SCALES else None,
            active_dims=tuple(range(inputs)),
            batch_shape=batch,
            lengthscale_constraint=_log(),
        )
        smooth = ScaleKernel(matern, batch_shape=batch, outputscale_constraint=_log())
        self.kernel: gpytorch.kernels.Kernel = smooth
        # A parameter, its starting value, and the prior's standard deviation in its logarithm
        priors: list[tuple[Tensor, Any, float]] = [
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
        covariance = self.kernel(x).add_diagonal(self.extra)
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), covariance)

    def vector(self) -> np.ndarray:
        return parameters_to_vector(raw for raw, _, _ in self.priors).detach().cpu().numpy()

    def load(self, vector: np.ndarray) -> None:
        vector_to_parameters(torch.tensor(vector).to(self.extra), [raw for raw, _, _ in self.priors])


@torch.enable_grad()
def _tune(model: _Model, start: np.ndarray, least_noise: float) -> np.ndarray:
    """Maximise the marginal likelihood times the priors."""
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    (x,), y = model.train_inputs, model.train_targets
    raws = [raw for raw, _, _ in model.priors]

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        model.load(vector)
        surprise = sum(((raw - mean) / spread).square().sum() / 2 for raw, mean, spread in model.priors)
        value = surprise / y.shape[-1] - likelihood(model(x), y).sum()
        return value.item(), parameters_to_vector(torch.autograd.grad(value, raws)).cpu().numpy()

    bounds = [(math.log(least_noise), 1.0)] * len(y) + [(value - 7, value + 7) for value in start[len(y) :]]
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 30, "ftol": 5e-4})
    if not np.isfinite(best.fun):
        raise NanError("its marginal likelihood is not finite")
    model.load(best.x)
    return best.x


def _log() -> Positive:
    return Positive(transform=torch.exp, inv_transform=torch.log)


def _inverse_root(matrix: Tensor, diagonal: Tensor) -> Tensor:
    """R with `R @ R.T` the inverse of `matrix + diag(diagonal)`, for a batch."""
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
