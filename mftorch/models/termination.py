"""Where episodes end, for samples whose next state has been moved."""

import numpy as np
import torch
from scipy.spatial import KDTree

from mftorch.data.samples import Samples
from mftorch.models.gp import GaussianProcess
from mftorch.models.scaling import Scaling


class Termination:
    """A rule learned from `reference` samples, and the places where the target is seen to differ from it."""

    def __init__(self, reference: Samples, scaling: Scaling, rng: np.random.Generator, device: torch.device):
        self.scaling, self.device = scaling, device
        self._reference = self._rule(reference.next_states, reference.terminated, rng)
        self._change: GaussianProcess | None = None

    def observe(self, target: Samples, rng: np.random.Generator) -> None:
        surprises = target.terminated - self._verdict(self._reference, target.next_states)
        self._change = self._rule(target.next_states, surprises, rng)

    def flags(self, samples: Samples, next_states: np.ndarray) -> np.ndarray:
        """The flags of `samples` once moved to `next_states`. A flag changes only where the verdict does,
        so endings that the state does not explain are kept."""
        after = np.clip(self._verdict(self._reference, next_states) + self._verdict(self._change, next_states), 0, 1)
        return np.clip(samples.terminated + after - self._verdict(self._reference, samples.next_states), 0, 1)

    def _rule(self, states: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> GaussianProcess | None:
        """A model of labels that are -1, 0 or 1. Labels other than 0 are rare, so the fit dwells on their border."""
        marked, rest = (
            rng.permutation(np.flatnonzero(labels))[:120],
            rng.permutation(np.flatnonzero(labels == 0)),
        )
        if not len(marked):
            return None
        if len(rest) > 200:
            _, near = KDTree(self.scaling(states[rest[:20_000]])).query(self.scaling(states[marked]))
            rest = np.union1d(rest[near], rest[:100])
        rows = np.concatenate([marked, rest])
        return GaussianProcess(self.scaling(states[rows]), labels[rows, None], rng, self.device)

    def _verdict(self, rule: GaussianProcess | None, states: np.ndarray) -> np.ndarray:
        return np.zeros(len(states)) if rule is None else rule.mean(self.scaling(states))[:, 0].round().clip(-1, 1)
