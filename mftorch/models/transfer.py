"""The sources' samples and models, set against a model of the target."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from mftorch.data.cache import NO_CACHE, Cache
from mftorch.data.samples import Samples
from mftorch.estimators.weights import Belief
from mftorch.models.outcomes import OutcomeModel, StepSpace, TargetModel, opinions
from mftorch.models.termination import Termination

# Differences smaller than this share of an outcome's variance do not count against a source. Without a
# floor, noise-free dynamics would give every sample the weight 0, even between identical tasks.
_NOISE_FLOOR = 0.01
_NEIGHBOURS = 16


@dataclass
class Source:
    name: str
    samples: Samples
    model: OutcomeModel
    own: np.ndarray  # (2, N, B) this source's means and variances at its samples
    opinions: np.ndarray  # (2, N, B, J) those of every source

    def beliefs(self, target: TargetModel) -> tuple[Belief, Belief]:
        """What the target's model and this source's say about the (N, B) outcomes of the samples."""
        ours, theirs = target.gp, self.model.gp
        misfit = np.maximum(ours.error - ours.noise, theirs.error - theirs.noise).clip(min=0)
        floor = misfit + _NOISE_FLOOR * target.variance + 1e-100
        mean, variance = target.predict(self.samples.states, self.samples.actions, self.opinions)
        return Belief(mean, variance, ours.noise + floor), Belief(self.own[0], self.own[1], theirs.noise + floor)


class SourceModels:
    """Everything about the sources that does not depend on the target, and so is fitted once."""

    def __init__(self, space: StepSpace, samples: dict[str, Samples], cache: Cache = NO_CACHE):
        self.space = space
        self.models = [OutcomeModel(space, part, np.random.default_rng(0), cache) for part in samples.values()]
        pooled = Samples.join(list(samples.values()))
        views = cache.get(
            lambda: {"views": opinions(self.models, pooled.states, pooled.actions)},
            *pooled.arrays().values(),
            [len(part) for part in samples.values()],
        )["views"]
        blocks = np.split(views, np.cumsum([len(part) for part in samples.values()]), axis=1)
        self.sources = [
            Source(name, part, self.models[index], blocks[index][..., index], blocks[index])
            for index, (name, part) in enumerate(samples.items())
        ]
        self.termination = Termination(pooled, space.scaling, np.random.default_rng(0), space.device)
        errors = np.concatenate([(space.outcomes(source.samples) - source.own[0]) ** 2 for source in self.sources])
        kept = slice(None, None, 1 + len(pooled) * space.scaling.width // 1_000_000)
        self._errors, self._places = errors[kept], KDTree(space.inputs(pooled.states[kept], pooled.actions[kept]))

    def target_model(self, target: Samples, rng: np.random.Generator) -> TargetModel:
        """The model of the target. The termination rule learns from it too."""
        ranks = range(1, min(_NEIGHBOURS, len(self._errors)) + 1)
        _, near = self._places.query(self.space.inputs(target.states, target.actions), ranks)
        # Four times the median squared error is about twice the variance of Gaussian noise.
        misfit = (self._errors[near].mean(1) - 4 * np.median(self._errors, 0)).clip(min=0)
        self.termination.observe(target, rng)
        # Neighbouring samples share this error, so it does not average out as noise would.
        return TargetModel(self.space, target, self.models, _NEIGHBOURS * misfit, rng)
