"""The Gaussian processes of Tirinzoni et al. (2018): zero mean, on the raw state and action, with their kernels."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Kernel, WhiteKernel

from mftorch.errors import InputError, NumericalError
from mftorch.models.gps.regression import TUNING_ROWS

type Prediction = tuple[np.ndarray, np.ndarray]  # means and their variances

_CHUNK_ROWS = 1024
_MOST_RANK = 3000


def paper_kernels(name: str, columns: int) -> dict[int, Kernel]:
    """The kernel of each outcome that is weighed: 0 is the reward, and the rest are the next state's columns."""
    if name in ("fitted", "reward_only"):
        kernel = ConstantKernel() * RBF(1.0, (0.01, 1000.0)) + WhiteKernel(1.0, (0.01, 1.0))
        return dict.fromkeys(range(1 + columns if name == "fitted" else 1), kernel)
    if columns != (expected := {"acrobot": 4, "dam": 2}[name]):
        raise InputError(f"The {name} kernels are for {expected} state columns, and the task has {columns}.")
    if name == "acrobot":
        pairs = [(2.03, 2.57), (2.74, 1.51), (2.14, 0.92), (2.42, 2.47), (3.14, 2.76)]
        return {outcome: _fixed(*pair) for outcome, pair in enumerate(pairs)}
    reward = _fixed(3.25, [3.2, 1e5, 0.0161]) + _fixed(29, [323, 1e5, 4.75e-5])
    return {0: reward, 1: _fixed(213, 215) + WhiteKernel(4.0, "fixed")}


def predict(
    kernel: Kernel, inputs: np.ndarray, outputs: np.ndarray, points: np.ndarray, rng: np.random.Generator
) -> Prediction:
    """The (M,) means and variances at `points`."""
    kernel = _tuned(kernel, inputs, outputs, rng)
    for jitter in (1e-10, 1e-7, 1e-4):
        try:
            model = GaussianProcessRegressor(kernel, alpha=jitter, optimizer=None).fit(inputs, outputs)
            break
        except np.linalg.LinAlgError:
            continue
    else:
        raise NumericalError(f"The kernel {kernel} is singular on these {len(inputs)} samples.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Predicted variances smaller than 0")
        chunks = range(0, len(points), _CHUNK_ROWS)
        mean, spread = np.hstack([model.predict(points[row : row + _CHUNK_ROWS], return_std=True) for row in chunks])
    return mean, _without_noise(spread, _noise(kernel))


def predict_own(kernel: Kernel, inputs: np.ndarray, outputs: np.ndarray, rng: np.random.Generator) -> Prediction:
    """`predict` at the inputs themselves, without the N by N covariance that a large source would need."""
    kernel = _tuned(kernel, inputs, outputs, rng)
    if not (noise := _noise(kernel)):
        return outputs, np.zeros(len(outputs))  # with no noise, the posterior passes through its data
    root, left = _low_rank_root(kernel.k1, inputs, 1e-6 * noise)
    directions, strengths, _ = np.linalg.svd(root.T, full_matrices=False)
    kept = strengths**2 / (strengths**2 + noise)
    variance = noise * (directions**2 @ kept) + left
    return directions @ (kept * (outputs @ directions)), _without_noise(np.sqrt(variance + noise), noise)


def _fixed(amplitude: float, length: float | list[float]) -> Kernel:
    return ConstantKernel(amplitude**2, "fixed") * RBF(length, "fixed")


def _noise(kernel: Kernel) -> float:
    return kernel.k2.noise_level if isinstance(kernel.k2, WhiteKernel) else 0.0


def _without_noise(spread: np.ndarray, noise: float) -> np.ndarray:
    """The authors subtract standard deviations, which leaves less than the variance of the mean."""
    return (spread - np.sqrt(noise)).clip(min=0) ** 2


def _tuned(kernel: Kernel, inputs: np.ndarray, outputs: np.ndarray, rng: np.random.Generator) -> Kernel:
    if not kernel.n_dims:
        return kernel
    rows = rng.permutation(len(inputs))[:TUNING_ROWS]
    start = kernel.clone_with_theta(np.r_[np.log(np.mean(outputs**2).clip(1e-4, 1e4)), kernel.theta[1:]])
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return GaussianProcessRegressor(start).fit(inputs[rows], outputs[rows]).kernel_


def _low_rank_root(kernel: Kernel, inputs: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Pivoted Cholesky: (R, N) `root` with `root.T @ root` the covariance, and the (N,) variances that it lacks."""
    left, rank = np.array(kernel.diag(inputs), float), 0
    root = np.empty((min(len(inputs), _MOST_RANK), len(inputs)))
    while rank < len(root) and left[pivot := left.argmax()] > tolerance:
        column = kernel(inputs[pivot, None], inputs)[0] - root[:rank, pivot] @ root[:rank]
        root[rank] = column / np.sqrt(left[pivot])
        left -= root[rank] ** 2
        rank += 1
    return root[:rank], left.clip(min=0)
