"""Fitted Q-iteration (Ernst et al., 2005) on the target's samples alone."""

import numpy as np

from mftorch.data.samples import Samples
from mftorch.learners.base import Learner
from mftorch.models.copies import can_copy, moved_copies
from mftorch.models.outcomes import OutcomeModel, StepSpace
from mftorch.models.q_function import ActionValues
from mftorch.models.scaling import Scaling
from mftorch.models.termination import Termination
from mftorch.settings import FQISettings


class FQI(Learner):
    """IW-FQI without sources, and so its baseline."""

    name = "fqi"
    Settings = FQISettings

    def update(self, rng: np.random.Generator) -> ActionValues:
        samples, weights = self.target, np.ones(len(self.target))
        self.mark_usable(samples.actions)
        if count := self.copies_wanted(samples):
            space = self.step_space(samples)
            model, ends = (OutcomeModel(space, samples, rng), Termination(samples, space.scaling, rng, self.device))
            copies, _, confidence = moved_copies(samples, weights, count, model, ends, rng)
            samples, weights = Samples.join([samples, copies]), np.r_[weights, confidence]
        return self.fitted_q_iteration(samples, weights, rng)

    def copies_wanted(self, samples: Samples) -> int:
        count = min(self.settings.fill - len(samples), 30 * len(samples))
        return count if count > 0 and can_copy(samples, self.task.layout) else 0

    def step_space(self, samples: Samples) -> StepSpace:
        return StepSpace(Scaling.of(self.task.layout, samples.states), self.task.actions.coordinates, self.device)
