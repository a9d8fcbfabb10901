"""Where episodes end and what steps may pay, for samples that have been moved."""

from dataclasses import replace

import numpy as np
import torch
from scipy.spatial import KDTree

from mftorch.data.samples import Samples
from mftorch.models.gps.regression import GaussianProcess
from mftorch.models.scaling import Scaling

_CLEARLY, _LEAST_REACH = 0.1, 0.2


class Termination:
    """A rule learned from `reference` samples, and the places where the target is seen to differ from it."""

    def __init__(self, reference: Samples, scaling: Scaling, rng: np.random.Generator, device: torch.device):
        self.scaling, self.device = scaling, device
        self._reference = self._rule(reference.next_states, reference.terminated, rng)
        self._change: GaussianProcess | None = None
        self._reference_endings = reference.next_states[reference.terminated == 1]
        self._note(reference, reference, reference[:0])

    def observe(self, target: Samples, believed: Samples, rng: np.random.Generator) -> None:
        """`believed` are the cheap samples whose rewards count as evidence."""
        surprises = target.terminated - self._score(target.next_states, False).round()
        self._change = self._rule(target.next_states, surprises, rng)
        self._note(target, believed, target)

    def _note(self, target: Samples, believed: Samples, new: Samples) -> None:
        seen = self.scaling(np.concatenate([self._reference_endings, new.next_states[new.terminated == 1]]))
        self._seen = KDTree(seen)
        gaps = self._seen.query(seen[:: 1 + len(seen) // 500], 2)[0][:, 1] if len(seen) > 1 else np.zeros(1)
        self._reach = max(2 * np.quantile(gaps, 0.9), _LEAST_REACH)
        self._bounds = {}  # for ordinary steps and for endings: the least that any paid, and the target's most
        for ends in (0, 1):
            cheap, real = (part.rewards[part.terminated == ends] for part in (believed, target))
            if np.isfinite(lowest := min(cheap.min(initial=np.inf), real.min(initial=np.inf))):
                self._bounds[ends] = lowest, real.max(initial=lowest)
        self._endings = Samples.join([part[part.terminated == 1] for part in (believed, target)])
        self._places = KDTree(self.scaling(self._endings.next_states))

    def settled(
        self,
        samples: Samples,
        rewards: np.ndarray,
        next_states: np.ndarray,
        ordinary: np.ndarray | None = None,
        of_target: bool = False,
    ) -> Samples:
        """`samples` with these outcomes, their flags predicted again, and their rewards kept believable.

        A flag that the rule does not explain, such as a random ending, stays unless the move clearly tells against
        it. No reward is raised above the largest that the target has paid, because a policy would seek out every
        place where a model overshoots. Endings are bounded apart from other steps, and a new ending pays what
        the nearest real one did, so that a goal's prize can never be collected without reaching it. A step that no
        longer ends pays its `ordinary` reward, where that is known. `of_target` says that the samples' flags are
        already the target's.
        """
        before, after = np.zeros(len(samples)), self._score(next_states, True)
        ending = (samples.terminated > 0) | (after > 0.5)  # no other step can come to end, whatever its score was
        before[ending] = self._score(samples.next_states[ending], of_target)
        bar = np.where(samples.terminated > 0, np.minimum(0.5, before - _CLEARLY), np.maximum(0.5, before + _CLEARLY))
        flags = (after > bar).astype(float)
        # A smooth rule goes on far beyond the endings that it was drawn from, and a policy would aim for there.
        ruled = np.flatnonzero((after > bar) & (bar > 0))
        flags[ruled] = self._seen.query(self.scaling(next_states[ruled]), distance_upper_bound=self._reach)[0] < np.inf
        own = np.where(flags == samples.terminated, samples.rewards, -np.inf)
        rewards = np.where(flags < samples.terminated, rewards if ordinary is None else ordinary, rewards)
        rewards = self.believable(rewards, flags, own)
        if (new := flags > samples.terminated).any() and len(self._endings):
            rewards[new] = self._endings.rewards[self._places.query(self.scaling(next_states[new]))[1]]
        return replace(samples, rewards=rewards, next_states=next_states, terminated=flags)

    def comparable(self, draws: Samples, target: Samples) -> np.ndarray:
        """The rewards of the draws for each real step in turn. An ending often brings its own prize, so a draw that
        did not end as the real step did is given the mean of those that did, or else the real reward."""
        paid = draws.rewards.reshape(len(target), -1)
        alike = draws.terminated.reshape(paid.shape) == target.terminated[:, None]
        like = np.where(alike.any(1), (paid * alike).sum(1) / np.maximum(alike.sum(1), 1), target.rewards)
        return np.where(alike, paid, like[:, None]).ravel()

    def believable(self, rewards: np.ndarray, flags: np.ndarray, own: np.ndarray | float = -np.inf) -> np.ndarray:
        """`rewards`, within what such steps have paid. `own` is what each has paid itself."""
        for ends, (lowest, highest) in self._bounds.items():
            rewards = np.where(flags == ends, rewards.clip(lowest, np.maximum(own, highest)), rewards)
        return rewards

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

    def _score(self, states: np.ndarray, of_target: bool) -> np.ndarray:
        """(N,) about 1 where arriving ends an episode, and about 0 elsewhere."""
        score, inputs = np.zeros(len(states)), self.scaling(states)
        if self._reference is not None:
            score += self._reference.mean(inputs)[:, 0].clip(0, 1)
        if self._change is not None and of_target:
            score += self._change.mean(inputs)[:, 0].round()
        return score.clip(0, 1)
