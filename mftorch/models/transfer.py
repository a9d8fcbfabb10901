"""The sources' samples and models, set against a model of the target."""

from dataclasses import dataclass

import numpy as np

from mftorch.data.samples import Samples
from mftorch.estimators.weights import Belief
from mftorch.models.outcomes import OutcomeModel, StepSpace, TargetModel, opinions
from mftorch.models.termination import Termination

# Differences smaller than this share of an outcome's variance do not count against a source. Without a
# floor, noise-free dynamics would give every sample the weight 0, even between identical tasks.
_NOISE_FLOOR = 0.01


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
        return Belief(mean, variance, ours.noise + floor), Belief(*self.own, theirs.noise + floor)


class SourceModels:
    """Everything about the sources that does not depend on the target, and so is fitted once."""

    def __init__(self, space: StepSpace, samples: dict[str, Samples]):
        self.space = space
        self.models = [OutcomeModel(space, part, np.random.default_rng(0)) for part in samples.values()]
        self.sources = []
        for index, (name, part) in enumerate(samples.items()):
            views = opinions(self.models, part.states, part.actions)
            self.sources.append(Source(name, part, self.models[index], views[..., index], views))
        pooled = Samples.join(list(samples.values()))
        self.termination = Termination(pooled, space.scaling, np.random.default_rng(0), space.device)
