"""Importance weights of source samples, and the correction that comes before them."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln


class Belief(NamedTuple):
    """What a Gaussian process says about a value. The fields broadcast against each other."""

    mean: np.ndarray
    variance: np.ndarray  # of the mean
    noise: np.ndarray  # variance of a value around the mean


def log_normal(value: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return -0.5 * ((value - mean) ** 2 / variance + np.log(2 * np.pi * variance))


def log_expected_weight(value: np.ndarray, target: Belief, source: Belief) -> np.ndarray:
    """The log of E[p_target(value) / p_source(value)] over both uncertain means (Tirinzoni et al., 2018).

    The expectation is infinite where `source.variance >= source.noise`; there the result is NaN.
    """
    spare = np.where(source.variance < source.noise, source.noise - source.variance, np.nan)
    numerator = log_normal(value, target.mean, target.noise + target.variance)
    return np.log(source.noise / spare) + numerator - log_normal(value, source.mean, spare)


def log_weight(value: np.ndarray, target: Belief, source: Belief) -> np.ndarray:
    """The expected weight where it is well behaved, and elsewhere the ratio of the predictive densities."""
    numerator = log_normal(value, target.mean, target.noise + target.variance)
    predictive = numerator - log_normal(value, source.mean, source.noise + source.variance)
    return np.where(2 * source.variance < source.noise, log_expected_weight(value, target, source), predictive)


def sure_shift(difference: np.ndarray, variance: np.ndarray | float) -> np.ndarray:
    """The part of an estimated `difference` that stands out from the estimate's `variance`."""
    squared = difference**2
    return difference * squared / np.maximum(squared + variance, np.finfo(float).tiny)


def count_weights(
    target_cells: np.ndarray, target_outcomes: np.ndarray, cells: np.ndarray, outcomes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """p_target(outcome | cell) / p_source(outcome | cell) for each source sample, from integer labels, and
    the further weight with which each target sample stands in for an outcome that the source lacks.

    The target's probabilities are its counts plus pseudo-counts that follow the source's. Their number is
    the one under which the target's counts are most likely, so a source that agrees keeps weights near 1.
    """
    _, cell = np.unique(np.concatenate([cells, target_cells]), return_inverse=True)
    pairs, pair = np.unique(np.c_[cell, np.concatenate([outcomes, target_outcomes])], axis=0, return_inverse=True)
    size, owner = len(cells), pairs[:, 0]
    source_pairs, target_pairs = (np.bincount(p, minlength=len(pairs)) for p in (pair[:size], pair[size:]))
    source_cells, target_counts = (np.bincount(owner, counts) for counts in (source_pairs, target_pairs))
    source = source_pairs / np.maximum(source_cells[owner], 1)
    # An outcome that the source never showed has about half a count's worth of probability.
    prior = np.where(source_pairs > 0, source, 0.5 / (source_cells[owner] + 1))
    strengths = np.logspace(-0.5, 3, 15)[:, None]
    evidence = (gammaln(strengths * prior + target_pairs) - gammaln(strengths * prior))[:, source_cells[owner] > 0]
    total = (gammaln(strengths + target_counts) - gammaln(strengths))[:, source_cells > 0]
    strength = strengths[np.argmax(evidence.sum(1) - total.sum(1)), 0]
    target = (target_pairs + strength * source) / (target_counts[owner] + strength)
    lacking = (source_pairs == 0) * source_cells[owner] / (target_counts[owner] + strength)
    return target[pair[:size]] / source[pair[:size]], lacking[pair[size:]]


def effective_sample_size(weights: np.ndarray) -> float:
    largest = weights.max(initial=0)
    return float((weights / largest).sum() ** 2 / ((weights / largest) ** 2).sum()) if largest > 0 else 0.0
