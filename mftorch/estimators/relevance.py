"""Compliance of a source and relevance of its samples (Lazaric, Restelli and Bonarini, 2008)."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

_PAIRS = 250_000  # compared at once, which bounds the memory


class Steps(NamedTuple):
    inputs: np.ndarray  # (N, P) state and action
    displacements: np.ndarray  # (N, D)
    rewards: np.ndarray  # (N, 1)


def compliance(target: Steps, source: Steps, bandwidth: float) -> float:
    """The mean likelihood of the target's steps under the source's."""
    return float(_compare(target, source, bandwidth)[0].mean())


def relevance(source: Steps, target: Steps, bandwidth: float, mass: float) -> np.ndarray:
    """(N,) from 0 to 1: high for a source step that agrees with the target's, or that lies far from them."""
    likelihood, distance = _compare(source, target, bandwidth, mass)
    share = likelihood / max(likelihood.sum(), np.finfo(float).tiny)
    return np.exp(-(((share - 1) / distance.clip(min=1e-100)) ** 2))


def _compare(steps: Steps, others: Steps, bandwidth: float, mass: float | None = None) -> np.ndarray:
    """(2, N) each step's likelihood under `others`, and its mean distance to those that, counted from the
    farthest, hold `mass` of the weight."""
    result, size = np.zeros((2, len(steps.inputs))), max(1, _PAIRS // len(others.inputs))
    for start in range(0, len(steps.inputs), size):
        rows = slice(start, start + size)
        apart, moved, paid = (cdist(a[rows], b, "sqeuclidean") for a, b in zip(steps, others, strict=True))
        weights = softmax(-apart / bandwidth, 1)
        moves, rewards = ((weights * np.exp(-gap / bandwidth)).mean(1) for gap in (moved, paid))
        result[0, rows] = moves * rewards
        if mass is not None:
            farthest = -np.sort(-apart, 1)
            counted = softmax(-farthest / bandwidth, 1).cumsum(1) <= mass
            counted[:, 0] = True
            result[1, rows] = (np.sqrt(farthest) * counted).sum(1) / counted.sum(1)
    return result
