"""Gaussian process regression with GPyTorch's models, one for each output."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, LinearKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from gpytorch.utils.memoize import clear_cache_hook
from linear_operator import to_dense, to_linear_operator
from linear_operator.operators import CholLinearOperator
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from mftorch.data.cache import NO_CACHE, Arrays, Cache
from mftorch.errors import NumericalError
from mftorch.models.gps.inducing import summarised
from mftorch.models.gps.prior import DEFAULT_PRIOR, Prior, bounds, log_normal

TUNING_ROWS = 256  # enough for a few hyper-parameters, and each step of tuning costs the cube of this
EXACT_ROWS = 500  # beyond this, inducing points are quicker
MOST_ROWS = 20_000  # more would not improve what the inducing points can express
_CHUNK_ENTRIES = 80_000  # of a covariance between new and training points, which so fits in a processor's cache
CHUNK_ROWS = 2048  # predicted at a time, since a kernel may make their whole covariance to give its diagonal
_MOST_NUMBERS = 30_000_000  # rows times inputs times outputs, which the time of a fit follows
_LARGEST_FEATURE = 100  # over the outputs' size; larger ones would make the covariance singular
_STOPPING = {"maxfun": 30, "ftol": 5e-4}  # smaller gains in the log-likelihood of a row do not show in predictions
_LEAST_NOISES = (1e-6, 1e-3)  # over the outputs' mean square: at first, and if that fit fails


class GaussianProcess:
    """Independent processes for the B columns of `outputs`, with the `prior`'s kernel and mean and a learned noise.

    `inputs` (N, P) should be standardised. `features` (N, B, J), if given, enter through a linear kernel with
    `feature_variances` (J,) as the starting guess for their coefficients' variances. `extra_noise` (N, B) is known
    variance that adds to the learned noise.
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
        prior: Prior = DEFAULT_PRIOR,
    ):
        self.device = torch.device(device)
        self.scale = np.sqrt((outputs**2).mean(0))
        self.noise = np.zeros(outputs.shape[1])  # (B,) learned noise variance
        self.error = np.zeros(outputs.shape[1])  # (B,) mean squared error on rows left out
        self.models: dict[int, Model] = {}  # of each output that is not all zeros, divided by its scale
        if not len(active := np.flatnonzero(self.scale > 0)):
            return
        most = int(np.clip(_MOST_NUMBERS // (len(active) * inputs.shape[1]), EXACT_ROWS, MOST_ROWS))
        rows = rng.permutation(len(inputs))[:most]
        if features is not None:
            self._feature_scale = np.maximum(self.scale[:, None], np.sqrt((features**2).mean(0)) / _LARGEST_FEATURE)
        for column, scale in zip(active.tolist(), self.scale[active], strict=True):
            x, y = self._points(inputs, features, rows, column), self._tensor(outputs[rows, column] / scale)
            extra = 0 * y if extra_noise is None else self._tensor(extra_noise[rows, column] / scale**2)
            with _exactly(), warnings.catch_warnings(action="ignore", category=NumericalWarning):
                self.models[column] = model = Model(prior, inputs.shape[1], feature_variances).to(x)
                fit = cache.get(partial(model.fit, x, y, extra), "gp", *(part.cpu().numpy() for part in (x, y, extra)))
                if model.prediction_strategy is None:  # another run has made the fit
                    model.load({name: self._tensor(part) for name, part in fit.items()})
            self.noise[column], self.error[column] = model.likelihood.noise.item() * scale**2, model.error * scale**2

    def predict(self, inputs: np.ndarray, features: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and its variance, without the noise: each (N, B)."""
        mean, variance = self._moments(inputs, features, True)
        return mean * self.scale, variance * self.scale**2

    def mean(self, inputs: np.ndarray, features: np.ndarray | None = None) -> np.ndarray:
        return self._moments(inputs, features, False)[0] * self.scale

    def _moments(self, inputs: np.ndarray, features: np.ndarray | None, variance: bool) -> np.ndarray:
        moments = np.zeros((1 + variance, len(inputs), len(self.scale)))
        with _exactly():
            for column, model in self.models.items():
                for rows in (slice(start, start + CHUNK_ROWS) for start in range(0, len(inputs), CHUNK_ROWS)):
                    points = self._points(inputs, features, rows, column)
                    moments[:, rows, column] = model.marginals(points, variance).cpu().numpy()
        return moments

    def _points(self, inputs: np.ndarray, features: np.ndarray | None, rows: slice | np.ndarray, column: int) -> Tensor:
        """(N, P + J) the inputs and one output's features."""
        if features is None:
            return self._tensor(inputs[rows])
        return self._tensor(np.hstack([inputs[rows], features[rows, column] / self._feature_scale[column]]))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float64, device=self.device)


class Model(ExactGP):
    """One output. A point has `inputs` columns for the prior's kernel and mean, and then its features."""

    def __init__(self, prior: Prior, inputs: int, feature_variances: np.ndarray | None):
        super().__init__(None, None, _Likelihood())
        self.inputs, self.mean_module = inputs, prior.mean(inputs)
        self.covar_module = _WithFeatures(prior.kernel(inputs), inputs, feature_variances)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x[:, : self.inputs]), self.covar_module(x))

    def marginals(self, x: Tensor, variance: bool) -> Tensor:
        """(2, N) the posterior's means and variances, or (1, N) its means.

        Calling the model gives the same, but spends most of its time on the covariances among the N points.
        """
        if self.prediction_strategy is None:  # as in a copy
            self._factorise()
        (seen,), size = self.train_inputs, _CHUNK_ENTRIES // len(self.train_targets)
        means, explained = [], []
        for points, prior in zip(x.split(size), self.mean_module(x[:, : self.inputs]).split(size), strict=True):
            cross = self.covar_module.forward(points, seen)
            means.append(self.prediction_strategy.exact_predictive_mean(prior, cross))
            if variance:
                explained.append(self.observed.inv_quad(cross.T, reduce_inv_quad=False))
        if not variance:
            return torch.cat(means)[None]
        left = self.covar_module.forward(x, x, diag=True) - torch.cat(explained)
        return torch.stack([torch.cat(means), left.clamp(min=0)])

    def fit(self, x: Tensor, y: Tensor, extra: Tensor) -> Arrays:
        """What `load` takes: the hyper-parameters, and the rows or their summary. The rows are in random order."""
        start = parameters_to_vector(self.parameters())
        for least_noise in _LEAST_NOISES:
            try:
                vector_to_parameters(start.clone(), self.parameters())
                self._tune(x[:TUNING_ROWS], y[:TUNING_ROWS], extra[:TUNING_ROWS], least_noise)
                noise, fit = self.eval().likelihood.noise[0], {"parameters": parameters_to_vector(self.parameters())}
                if len(x) <= EXACT_ROWS:
                    fit |= {"x": x, "y": y, "known": extra}
                else:
                    mean = self.mean_module(x[:, : self.inputs])
                    points, values, known, left_out = summarised(self.covar_module, x, y - mean, noise, extra)
                    values = values + self.mean_module(points[:, : self.inputs])
                    fit |= {"x": points, "y": values, "known": known, "left_out": left_out}
                self.load(fit)
                return {name: part.cpu().numpy() for name, part in fit.items()}
            except (NanError, NotPSDError, torch.linalg.LinAlgError) as fault:
                cause = fault
        raise NumericalError(f"A Gaussian process could not be fitted to {len(y)} rows: {cause}")

    def load(self, fit: dict[str, Tensor]) -> None:
        vector_to_parameters(fit["parameters"], self.parameters())
        self._observe(fit["x"], fit["y"], fit["known"])
        self._factorise()
        if (left_out := fit.get("left_out")) is None:
            precisions = self.observed.inv_quad(torch.ones_like(fit["y"]).diag(), reduce_inv_quad=False)
            left_out = self.prediction_strategy.mean_cache / precisions
        self.error = left_out.square().mean().item()

    def _observe(self, x: Tensor, y: Tensor, known: Tensor) -> None:
        self.set_train_data(x, y, strict=False)
        self.likelihood.known = known

    def _factorise(self) -> None:
        """A first prediction makes GPyTorch's caches. `observed` is the training values' covariance, as its factor."""
        with settings.lazily_evaluate_kernels(), settings.skip_posterior_variances(), settings.debug(False):
            self.eval()(self.train_inputs[0][:1])
        strategy = self.prediction_strategy
        self.observed = CholLinearOperator(strategy.lik_train_train_covar.cholesky())
        # Nothing reads the covariance itself again, and two copies of it would triple the memory of a model.
        strategy.lik_train_train_covar = None
        clear_cache_hook(strategy.train_prior_dist.lazy_covariance_matrix)

    @torch.enable_grad()
    def _tune(self, x: Tensor, y: Tensor, extra: Tensor, least_noise: float) -> None:
        """Maximise the marginal likelihood times the priors."""
        self.train()._observe(x, y, extra)
        self.likelihood.noise_covar.raw_noise_constraint.bounds = math.log(least_noise), 1  # past the outputs' size
        objective = ExactMarginalLogLikelihood(self.likelihood, self)
        free = {raw: limit for _, raw, limit in self.named_parameters_and_constraints() if raw.requires_grad}

        def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
            vector_to_parameters(torch.tensor(vector).to(x), free)
            value = -objective(self(x), y)
            gradient = torch.autograd.grad(value, list(free), materialize_grads=True)
            return value.item(), torch.cat([part.flatten() for part in gradient]).cpu().numpy()

        start = parameters_to_vector(free).detach().cpu().numpy()
        box = np.concatenate([bounds(raw, limit) for raw, limit in free.items()])
        best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=box, options=_STOPPING)
        if not np.isfinite(best.fun):
            raise NanError("its marginal likelihood is not finite")
        vector_to_parameters(torch.tensor(best.x).to(x), free)


class _WithFeatures(Kernel):
    """`kernel` on the first `inputs` columns, plus a linear kernel on the rest."""

    def __init__(self, kernel: Kernel, inputs: int, variances: np.ndarray | None):
        super().__init__()
        self.kernel, self.inputs = kernel, inputs
        self.linear = None
        if variances is not None:
            self.linear = log_normal(LinearKernel(len(variances)), "variance", variances, 1.5)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        result = to_dense(self.kernel(x1[:, : self.inputs], x2[:, : self.inputs], diag=diag))
        if self.linear is None:
            return result
        # Building the linear kernel's lazy product would take a fifth of a small prediction's time.
        first, second = x1[:, self.inputs :] * self.linear.variance, x2[:, self.inputs :]
        return result + (first * second).sum(1) if diag else result.addmm(first, second.T)


class _Likelihood(GaussianLikelihood):
    """`known` holds (N,) variances that add to the learned noise, or the (N, N) covariance of a summary."""

    known: Tensor

    def __init__(self) -> None:
        super().__init__()
        log_normal(self.noise_covar, "noise", 0.02, 4.0)  # wide, since steps may be noise-free or mostly noise

    def marginal(self, function: MultivariateNormal, *_: Any, **__: Any) -> MultivariateNormal:
        noise = self.known if self.known.ndim > 1 else (self.known + self.noise).diag()
        return MultivariateNormal(function.mean, to_linear_operator(function.lazy_covariance_matrix.to_dense() + noise))


@contextmanager
def _exactly() -> Iterator[None]:
    """Cholesky factors at any size, since iterative solves give variances too rough for importance weights."""
    with torch.no_grad(), settings.max_cholesky_size(math.inf), settings.lazily_evaluate_kernels(False):
        yield
