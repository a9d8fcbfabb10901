"""A regression that knows its own errors: those that it makes on rows left out are kept, and played back as noise."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mftorch.models.ensemble import MEMBERS, Ensemble
from mftorch.models.gps.prior import DEFAULT_PRIOR, Prior
from mftorch.models.gps.regression import GaussianProcess

_BLOCKS, _LONGEST_BLOCK = 25, 50  # neighbouring steps are alike, so they are left out together
_FEW_OUTPUTS = 8  # more Gaussian processes than this are too slow to play in
_LEAST_STEPS, _MOST_STEPS = 300, 5000  # of training, which takes two for each row
_NARROW, _WIDE, _WIDE_ROWS = 48, 128, 1000  # from so many rows on, the wider network is the more accurate
_WIDEST_LOG = 3.0  # the local size of the errors stays within so many logarithms of their usual one
_UNSEEN = 100  # the noise of an entry that does not count, over the outputs' own size


class Luck(NamedTuple):
    """How each of N predictions departs from the mean."""

    members: np.ndarray  # of the ensemble
    rows: np.ndarray  # of the noise


def folds_of(steps: int) -> np.ndarray:
    """The fold of each of so many successive steps."""
    return np.arange(steps) // int(np.clip(steps // _BLOCKS, 1, _LONGEST_BLOCK)) % MEMBERS


class UncertainRegression:
    """Of (N, B) `outputs` in any units. `weights` (N, B) says which entries count. The `inputs` are standardised, and
    their last B columns are a guess at each output, up to a factor.

    Few outputs get Gaussian processes, which return to 0 away from the rows. Many get an ensemble, which is quicker,
    unless the `prior` is a user's own.

    The errors are kept as they came, each over their local size. So the noise has their tails, their correlations
    between outputs and, where its rows are played in order, their persistence.
    """

    def __init__(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        weights: np.ndarray,
        folds: np.ndarray,
        rng: np.random.Generator,
        device: torch.device,
        prior: Prior = DEFAULT_PRIOR,
    ):
        self.scale, self.device = 1.5 * np.abs(outputs).mean(0), device
        self._data = inputs, outputs / np.where(self.scale > 0, self.scale, 1), weights, folds
        self.steps, few = int(np.clip(2 * len(inputs), _LEAST_STEPS, _MOST_STEPS)), len(self.scale) <= _FEW_OUTPUTS
        width = _WIDE if len(inputs) > _WIDE_ROWS else _NARROW
        self.mean = (
            _Processes(*self._data, rng, device, prior)
            if few or prior.own
            else Ensemble(*self._data, self.steps, rng, device, width)
        )
        self.kept = np.ones(len(self.scale), bool)  # false for an output whose mean is left at 0
        self.noise, self.bias = np.zeros((1, len(self.scale))), np.zeros(len(self.scale))
        self.sizes: Ensemble | None = None

    def left_out(self, inputs: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """(N, B) the predictions of models that never saw these folds."""
        return self.mean.left_out(inputs, folds) * self.scale

    def model_errors(self, rng: np.random.Generator, known: np.ndarray | float = 0.0) -> None:
        """`known` (B,) is variance that something else supplies, and that the noise is to leave out."""
        inputs, outputs, weights, folds = self._data
        left = (outputs - self.mean.left_out(inputs, folds) * self.kept) * weights
        self.largest, sizes = np.abs(left).max(0), np.abs(left) / (np.abs(left).mean(0) + 1e-30)
        self.sizes = Ensemble(
            inputs, sizes, weights, folds, self.steps // 3, rng, self.device, _NARROW, _laplace, False
        )
        standard = left / self._size(inputs)
        excess = np.sqrt((1 - known / (left.var(0) * self.scale**2 + 1e-300)).clip(0, 1))
        self.noise = excess * (standard - standard.mean(0))
        # The networks' robust loss finds the usual output. What lopsided errors add to the mean is put back.
        self.bias = standard.mean(0) * self.kept * isinstance(self.mean, Ensemble)

    def __call__(self, inputs: np.ndarray, luck: Luck | None = None) -> np.ndarray:
        """(N, B) the outputs on average, or with this `luck`."""
        means = self.mean(inputs).astype(float) * self.kept
        found = means.mean(0) if luck is None else means[luck.members % len(means), np.arange(len(inputs))]
        noise = self.bias + (0 if luck is None else self.noise[luck.rows % len(self.noise)])
        if noise.any():
            found += (self._size(inputs) * noise).clip(-self.largest, self.largest)
        return found * self.scale

    def luck(self, count: int, rng: np.random.Generator) -> Luck:
        return Luck(rng.integers(MEMBERS, size=count), rng.integers(len(self.noise), size=count))

    def _size(self, inputs: np.ndarray) -> np.ndarray:
        assert self.sizes is not None
        return np.exp(self.sizes(inputs).mean(0).clip(-_WIDEST_LOG, _WIDEST_LOG))


class _Processes:
    """Gaussian processes as an ensemble of one. Two more, of the odd and of the even folds, predict rows left out."""

    def __init__(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        weights: np.ndarray,
        folds: np.ndarray,
        rng: np.random.Generator,
        device: torch.device,
        prior: Prior,
    ):
        self.count, noise = outputs.shape[1], (1 - weights) * _UNSEEN * (outputs**2).mean(0)

        def fitted(rows: np.ndarray) -> GaussianProcess:
            rows = rows if rows.any() else ~rows
            points, guesses = self._split(inputs[rows])
            return GaussianProcess(
                points, outputs[rows], rng, device, guesses, np.array([0.1]), noise[rows], prior=prior
            )

        self.whole, *self.halves = map(fitted, (folds >= 0, folds % 2 == 1, folds % 2 == 0))

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.whole.mean(*self._split(inputs))[None]

    def left_out(self, inputs: np.ndarray, folds: np.ndarray) -> np.ndarray:
        even, odd = (half.mean(*self._split(inputs)) for half in self.halves)
        return np.where(folds[:, None] % 2, odd, even)

    def _split(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return inputs[:, : -self.count], inputs[:, -self.count :, None]


def _laplace(log_sizes: Tensor, errors: Tensor) -> Tensor:
    """The negative log-likelihood of absolute errors under Laplace distributions of these sizes."""
    log_sizes = log_sizes.clamp(min=-2 * _WIDEST_LOG)
    return errors * (-log_sizes).exp() + log_sizes
