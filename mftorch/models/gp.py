"""Gaussian process regression. GPyTorch's models learn the hyper-parameters."""

import math
import warnings
from dataclasses import fields
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import MaternKernel
from linear_operator.utils.cholesky import psd_safe_cholesky
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from scipy.optimize import minimize
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from mftorch.data.cache import NO_CACHE, Arrays, Cache
from mftorch.errors import NumericalError
from mftorch.models.gp_posterior import CHUNK_ROWS, EXACT_ROWS, Posterior, matern, squared_distances

TUNING_ROWS = 256
MOST_ROWS = 20_000  # more would not improve what the inducing points can express
_MOST_NUMBERS = 30_000_000  # rows times inputs times outputs, which the time and the memory of a fit follow
_MOST_LENGTH_SCALES, _LARGEST_FEATURE = 128, 100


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
        self.posteriors: list[Posterior] = []  # of the active outputs, each divided by its scale
        if not len(active):
            return
        most = int(np.clip(_MOST_NUMBERS // (len(active) * inputs.shape[1]), EXACT_ROWS, MOST_ROWS))
        rows, squared = rng.permutation(len(inputs))[:most], self.scale[active] ** 2
        if features is not None:
            # Features far larger than the outputs would make the covariance singular.
            sizes = np.sqrt((features[:, active] ** 2).mean(0))
            self._feature_scale = np.maximum(self.scale[active, None], sizes / _LARGEST_FEATURE)
        x = self._points(inputs[rows], None if features is None else features[rows])
        y = self._tensor((outputs[rows][:, active] / self.scale[active]).T)
        extra = 0 * y if extra_noise is None else self._tensor((extra_noise[rows][:, active] / squared).T)

        def compute() -> Arrays:
            few = np.s_[:, :TUNING_ROWS]
            return _fit(_Model(x[few], y[few], extra[few], inputs.shape[1], feature_variances), x, y, extra)

        with warnings.catch_warnings(action="ignore", category=NumericalWarning):
            fit = cache.get(compute, "posteriors", inputs, outputs, rows, features, extra_noise)
        self.noise[active], self.error[active] = fit["noise"] * squared, fit["error"] * squared
        for index in range(len(active)):
            parts = (torch.as_tensor(fit[f"{item.name}{index}"], device=self.device) for item in fields(Posterior))
            self.posteriors.append(Posterior(*parts))

    def predict(self, inputs: np.ndarray, features: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and its variance, without the noise: each (N, B)."""
        mean, variance = self._moments(inputs, features, True)
        return mean * self.scale, variance * self.scale**2

    def mean(self, inputs: np.ndarray, features: np.ndarray | None = None) -> np.ndarray:
        return self._moments(inputs, features, False)[0] * self.scale

    def _moments(self, inputs: np.ndarray, features: np.ndarray | None, variance: bool) -> np.ndarray:
        moments = np.zeros((1 + variance, len(inputs), len(self.scale)))
        size = max(CHUNK_ROWS, _MOST_NUMBERS // (len(self.scale) * inputs.shape[1]))
        for rows in (slice(start, start + size) for start in range(0, len(inputs) * bool(self.posteriors), size)):
            every = self._points(inputs[rows], None if features is None else features[rows])
            for column, posterior, points in zip(self.active, self.posteriors, every, strict=True):
                moments[:, rows, column] = posterior(points, variance).cpu().numpy()
        return moments

    def _points(self, inputs: np.ndarray, features: np.ndarray | None) -> Tensor:
        """(B, N, P + J) for the active outputs."""
        x = self._tensor(inputs).expand(len(self.active), -1, -1)
        if features is None:
            return x
        scaled = features[:, self.active] / self._feature_scale
        return torch.cat([x, self._tensor(scaled).transpose(0, 1)], -1)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float64, device=self.device)


class _Model(gpytorch.models.ExactGP):
    """Every hyper-parameter is stored as its logarithm, and has a normal prior around its starting value.

    The two kernels are summed here, because GPyTorch's compound kernels spend half a second on an import.
    """

    def __init__(self, x: Tensor, y: Tensor, extra: Tensor, inputs: int, feature_variances: np.ndarray | None):
        batch = y.shape[:1]
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch, noise_constraint=_log()))
        self.inputs, self.extra = inputs, extra
        scales = inputs if inputs <= _MOST_LENGTH_SCALES else None
        self.smooth = _Matern(ard_num_dims=scales, batch_shape=batch, lengthscale_constraint=_log())
        self.raw_amplitude = Parameter(torch.zeros(*batch, 1, 1))
        self.raw_linear = Parameter(torch.zeros(*batch, 1, x.shape[-1] - inputs))
        self.to(x)
        # A parameter, its starting value, and the prior's standard deviation in its logarithm
        priors: list[tuple[Tensor, Any, float]] = [
            (self.likelihood.raw_noise, 0.02, 4.0),
            (self.smooth.raw_lengthscale, math.sqrt(min(inputs, 16)), 1.5),
            (self.raw_amplitude, 1.0, 2.0),
            (self.raw_linear, 1.0 if feature_variances is None else feature_variances, 1.5),
        ]
        self.priors = [(raw, torch.as_tensor(np.log(start)).to(x), spread) for raw, start, spread in priors]
        for raw, start, _ in self.priors:
            raw.data.copy_(start)

    def covariance(self, x: Tensor) -> Tensor:
        points, features = x[..., : self.inputs], x[..., self.inputs :]
        smooth = self.smooth.forward(points, points) * self.raw_amplitude.exp()
        return smooth.baddbmm(features * self.raw_linear.exp(), features.mT) if features.numel() else smooth

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        covariance = self.covariance(x) + self.extra.diag_embed()
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), covariance)

    def prior(self, output: int) -> Posterior:
        """One output's kernel, with no data."""
        rates = (5**0.5 / self.smooth.lengthscale[output, 0]).expand(self.inputs).contiguous()
        return Posterior(
            rates, self.raw_linear[output, 0].exp(), self.raw_amplitude[output, 0, 0].exp(), *[rates[:0]] * 3
        )

    def vector(self) -> np.ndarray:
        return parameters_to_vector(raw for raw, _, _ in self.priors).detach().cpu().numpy()

    def load(self, vector: np.ndarray) -> None:
        vector_to_parameters(torch.tensor(vector).to(self.extra), [raw for raw, _, _ in self.priors])


class _Correlation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, squared: Tensor) -> Tensor:
        value, context.slope = matern(squared)
        return value

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return (gradient * context.slope).div_(-6)


class _Matern(MaternKernel):
    """GPyTorch's kernel with its derivative in closed form, which is several times faster."""

    def forward(self, x1: Tensor, x2: Tensor, **_: Any) -> Tensor:
        rates = 5**0.5 / self.lengthscale
        return _Correlation.apply(squared_distances(x1 * rates, x2 * rates))


def _fit(model: _Model, x: Tensor, y: Tensor, extra: Tensor) -> Arrays:
    start, rng = model.vector(), np.random.default_rng(0)
    for least_noise in (1e-6, 1e-3):
        try:
            _tune(model, start, least_noise)
            noise = model.requires_grad_(False).likelihood.noise[:, 0]
            fits = [model.prior(n).given(x[n], y[n], noise[n], extra[n], rng) for n in range(len(y))]
        except (NanError, NotPSDError, torch.linalg.LinAlgError) as fault:
            cause = fault
        else:
            parts = {f"{name}{n}": part for n, (fit, _) in enumerate(fits) for name, part in vars(fit).items()}
            parts |= {"noise": noise, "error": torch.stack([error for _, error in fits])}
            return {name: part.contiguous().cpu().numpy() for name, part in parts.items()}
    raise NumericalError(f"A Gaussian process could not be fitted to {y.shape[1]} rows: {cause}")


@torch.enable_grad()
def _tune(model: _Model, start: np.ndarray, least_noise: float) -> None:
    """Maximise the marginal likelihood times the priors."""
    (x,), y = model.requires_grad_().train_inputs, model.train_targets[..., None]
    raws = [raw for raw, _, _ in model.priors]

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        model.load(vector)
        surprise = sum(((raw - mean) / spread).square().sum() / 2 for raw, mean, spread in model.priors)
        covariance = model.covariance(x)
        noise = model.likelihood.noise + model.extra
        with torch.no_grad():
            factor = psd_safe_cholesky(covariance + noise.diag_embed())
            inverse = torch.cholesky_inverse(factor)
            weights = inverse @ y
            value = surprise + (weights * y).sum() / 2 + factor.diagonal(dim1=1, dim2=2).log().sum()
            slope = inverse.baddbmm_(weights, weights.mT, beta=0.5, alpha=-0.5)  # of the value, in the covariance
        tangent = surprise + covariance.flatten() @ slope.flatten() + (noise * slope.diagonal(dim1=1, dim2=2)).sum()
        gradient = parameters_to_vector(torch.autograd.grad(tangent, raws, materialize_grads=True))
        return value.item() / y.shape[1], gradient.cpu().numpy() / y.shape[1]

    bounds = [(math.log(least_noise), 1.0)] * len(y) + [(value - 7, value + 7) for value in start[len(y) :]]
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 30, "ftol": 5e-4})
    if not np.isfinite(best.fun):
        raise NanError("its marginal likelihood is not finite")
    model.load(best.x)


def _log() -> Positive:
    return Positive(transform=torch.exp, inv_transform=torch.log)
