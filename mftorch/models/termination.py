"""Where episodes end and what steps may pay, for samples that have been moved."""

from dataclasses import replace

import numpy as np
import torch
from scipy.spatial import KDTree

from mftorch.data.samples import Samples
from mftorch.models.gp import GaussianProcess
from mftorch.models.scaling import Scaling


class Termination:
    """A rule learned from `reference` samples, and the places where the target is seen to differ from it."""

    def __init__(self, reference: Samples, scaling: Scaling, rng: np.random.Generator, device: torch.device):
        self.scaling, self.device, self.reference = scaling, device, reference
        self._reference = self._rule(reference.next_states, reference.terminated, rng)
        self._change: GaussianProcess | None = None
        self.target = reference

    def observe(self, target: Samples, rng: np.random.Generator) -> None:
        surprises = target.terminated - self._verdict(self._reference, target.next_states)
        self._change, self.target = self._rule(target.next_states, surprises, rng), target

    def settled(self, samples: Samples, rewards: np.ndarray, next_states: np.ndarray) -> Samples:
        """`samples` with these outcomes, their flags predicted again, and their rewards kept believable.

        A flag changes only where the verdict does, so endings that the state does not explain are kept. No
        reward is raised above the largest that the target has paid, because a policy would seek out every
        place where a model overshoots. Endings are bounded apart from other steps, and a new ending pays what
        the nearest real one did, so that a goal's prize can never be collected without reaching it.
        """
        after = self._verdict(self._reference, next_states) + self._verdict(self._change, next_states)
        before = self._verdict(self._reference, samples.next_states)
        flags = np.clip(samples.terminated + after.clip(0, 1) - before, 0, 1)
        own = np.where(flags == samples.terminated, samples.rewards, -np.inf)
        rewards, real = rewards.copy(), (self.reference, self.target)
        for ends in (0, 1):
            reference, target = (part.rewards[part.terminated == ends] for part in real)
            lowest, rows = min(reference.min(initial=np.inf), target.min(initial=np.inf)), flags == ends
            if np.isfinite(lowest):
                rewards[rows] = rewards[rows].clip(lowest, np.maximum(own[rows], target.max(initial=lowest)))
        if (new := flags > samples.terminated).any():
            endings = Samples.join([part[part.terminated == 1] for part in real])
            _, nearest = KDTree(self.scaling(endings.next_states)).query(self.scaling(next_states[new]))
            rewards[new] = endings.rewards[nearest]
        return replace(samples, rewards=rewards, next_states=next_states, terminated=flags)

    def _rule(self, states: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> GaussianProcess | None:
        """A model of labels that are -1, 0 or 1. Labels other than 0 are rare, so the fit dwells on their border."""
        marked, rest = (rng.permutation(np.flatnonzero(labels))[:120], rng.permutation(np.flatnonzero(labels == 0)))
        if not len(marked):
            return None
        if len(rest) > 200:
            _, near = KDTree(self.scaling(states[rest[:20_000]])).query(self.scaling(states[marked]))
            rest = np.union1d(rest[near], rest[:100])
        rows = np.concatenate([marked, rest])
        return GaussianProcess(self.scaling(states[rows]), labels[rows, None], rng, self.device)

    def _verdict(self, rule: GaussianProcess | None, states: np.ndarray) -> np.ndarray:
        return np.zeros(len(states)) if rule is None else rule.mean(self.scaling(states))[:, 0].round().clip(-1, 1)
