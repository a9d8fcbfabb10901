"""A regression that knows its own errors: an ensemble for the mean, and its errors on rows left out as the noise."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mftorch.models.ensemble import MEMBERS, Ensemble

_BLOCKS, _LONGEST_BLOCK = 25, 50  # neighbouring steps are alike, so they are left out together
_LEAST_STEPS, _MOST_STEPS = 300, 5000  # of training, which takes two for each row
_NARROW, _WIDE, _WIDE_ROWS = 48, 128, 1000  # from so many rows on, the wider network is the more accurate
_WIDEST_LOG = 3.0  # the local size of the errors stays within so many logarithms of their usual one


class Luck(NamedTuple):
    """How each of N predictions departs from the mean."""

    members: np.ndarray  # of the ensemble
    rows: np.ndarray  # of the noise


def folds_of(steps: int) -> np.ndarray:
    """The fold of each of so many successive steps."""
    return np.arange(steps) // int(np.clip(steps // _BLOCKS, 1, _LONGEST_BLOCK)) % MEMBERS


class UncertainRegression:
    """Of (N, B) `outputs` in any units on standardised `inputs`. `weights` (N, B) says which entries count.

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
    ):
        self.scale, self.device = 1.5 * np.abs(outputs).mean(0), device
        outputs = outputs / np.where(self.scale > 0, self.scale, 1)
        self.steps, self._data = (
            int(np.clip(2 * len(inputs), _LEAST_STEPS, _MOST_STEPS)),
            (inputs, outputs, weights, folds),
        )
        self.mean = Ensemble(*self._data, self.steps, rng, device, width=_WIDE if len(inputs) > _WIDE_ROWS else _NARROW)
        self.kept = np.ones(len(self.scale), bool)  # false for an output whose mean is left at 0
        self.noise = np.zeros((1, len(self.scale)))
        self.sizes: Ensemble | None = None

    def model_errors(self, rng: np.random.Generator, known: np.ndarray | float = 0.0) -> None:
        """`known` (B,) is variance that something else supplies, and that the noise is to leave out."""
        inputs, outputs, weights, folds = self._data
        left = (outputs - self.mean(inputs)[folds, np.arange(len(folds))] * self.kept) * weights
        self.largest, sizes = np.abs(left).max(0), np.abs(left) / (np.abs(left).mean(0) + 1e-30)
        self.sizes = Ensemble(
            inputs, sizes, weights, folds, self.steps // 3, rng, self.device, _laplace, False, _NARROW
        )
        standard = left / self._size(inputs)
        excess = np.sqrt((1 - known / (left.var(0) * self.scale**2 + 1e-300)).clip(0, 1))
        self.noise = standard.mean(0) + excess * (standard - standard.mean(0))

    def __call__(self, inputs: np.ndarray, luck: Luck | None = None) -> np.ndarray:
        """(N, B) the outputs on average, or with this `luck`."""
        means = self.mean(inputs).astype(float) * self.kept
        found = means.mean(0) if luck is None else means[luck.members, np.arange(len(inputs))]
        noise = self.noise.mean(0) if luck is None else self.noise[luck.rows % len(self.noise)]
        if self.sizes is not None:
            found += (self._size(inputs) * noise).clip(-self.largest, self.largest)
        return found * self.scale

    def luck(self, count: int, rng: np.random.Generator) -> Luck:
        return Luck(rng.integers(MEMBERS, size=count), rng.integers(len(self.noise), size=count))

    def _size(self, inputs: np.ndarray) -> np.ndarray:
        assert self.sizes is not None
        return np.exp(self.sizes(inputs).mean(0).clip(-_WIDEST_LOG, _WIDEST_LOG))


def _laplace(log_sizes: Tensor, errors: Tensor) -> Tensor:
    """The negative log-likelihood of absolute errors under Laplace distributions of these sizes."""
    log_sizes = log_sizes.clamp(min=-2 * _WIDEST_LOG)
    return errors * (-log_sizes).exp() + log_sizes
