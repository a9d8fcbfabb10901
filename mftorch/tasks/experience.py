"""The expensive samples that a learner holds."""

from dataclasses import replace

import numpy as np

from mftorch.data.samples import Samples
from mftorch.tasks.system import Step, stacked


class Experience:
    """Steps are kept one at a time, so an episode that an error cuts short is kept as a truncated one."""

    def __init__(self, columns: int, action_count: int):
        self._held, self._action_count = Samples.empty(columns), action_count
        self._new: list[Step] = []

    def append(self, step: Step) -> None:
        self._new.append(step)

    def end_episode(self) -> None:
        if self._new:
            self._new[-1] = self._new[-1]._replace(last=True)

    def extend(self, samples: Samples) -> None:
        if samples.behaviour is None:
            # Treating the action taken as certain is valid whatever chose it: the returns become tree backups.
            samples = replace(samples, behaviour=np.eye(self._action_count)[samples.actions])
        self._held = Samples.join([self.samples, samples])

    @property
    def samples(self) -> Samples:
        if self._new:
            self._held, self._new = Samples.join([self._held, stacked(self._new)]), []
        return self._held
