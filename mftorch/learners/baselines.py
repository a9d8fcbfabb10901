"""What a user could do with the cheap data in place of IW-FQI or MFMC."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.learners.anchors import imitating
from mftorch.learners.base import Learner
from mftorch.learners.fitting import REFINING_ITERATIONS
from mftorch.learners.iteration import Iteration
from mftorch.learners.low_fidelity import LowFidelity
from mftorch.learners.rollouts import source_samples
from mftorch.models.q_function import ActionValues
from mftorch.settings import BaselineSettings, MFMCSettings
from mftorch.tasks.budget import Ledger
from mftorch.tasks.task import Task

_REHEARSED_STATES = 2500


class CheapOnly(Learner):
    """Fitted Q-iteration on the sources, or on the simulators, as if they were the real system."""

    name = "cheap_only"
    Settings = BaselineSettings
    starts_from_cheap_data = True
    cheap: Samples | None = None

    def update(self, rng: np.random.Generator) -> ActionValues:
        return self.on_high_states(self.pretrained)

    def prepare(self) -> None:
        """Gather the cheap samples and train on them. With a state map they are in the simulator's states."""
        if self.cheap is not None:
            return
        task, spent, rng = self.task, Ledger(), np.random.default_rng(self.seed)
        if self.settings.simulator and task.simulators:
            lows = [LowFidelity(self, simulator, MFMCSettings()) for simulator in task.simulators]
            for low in lows:
                low.start(spent, rng)
            cover = Samples.join([low.cover for low in lows])
            guide = self.rough_fit(cover, np.ones(len(cover)), rng, self.cheap_layout)
            cheap = Samples.join([low.training(guide, low.cover.states[:0], spent, rng) for low in lows])
        elif not self.settings.simulator and (given := source_samples(task, self.cache))[0]:
            cheap, spent.low_steps = Samples.join(list(given[0].values())), given[1]
        else:
            raise InputError(f"The task has no {'simulator' if self.settings.simulator else 'sources'}.")
        self.cheap, self.pretrained, self.ledger.low_steps = cheap, self.solve(cheap, rng), spent.low_steps

    def solve(self, samples: Samples, rng: np.random.Generator) -> ActionValues:
        return self.fitted_q_iteration(samples, np.ones(len(samples)), rng, self.cheap_layout)

    @property
    def mapped(self) -> bool:
        return self.settings.simulator and self.task.state_map is not None

    @property
    def cheap_layout(self) -> Any:
        return self.task.simulators[0].observations.layout if self.mapped else self.task.layout

    @property
    def cheap_target(self) -> Samples:
        return self.task.low_samples(self.target) if self.mapped else self.target

    @property
    def has_cheap_data(self) -> bool:
        return True

    def on_high_states(self, values: ActionValues) -> ActionValues:
        return _Mapped(values, self.task) if self.mapped else values

    def restore_values(self, state: dict[str, Any]) -> ActionValues:
        if state.get("mapped", False) != self.mapped:
            raise InputError("This policy acts through a state map. Load it with its task.")
        return self.on_high_states(self.q.restore(state.get("low", state), self.cheap_layout, self.device))


class Pooled(CheapOnly):
    """Fitted Q-iteration on the cheap and the expensive samples together, all with the weight 1."""

    name = "pooled"

    def update(self, rng: np.random.Generator) -> ActionValues:
        if self.cheap is None or not len(self.target):
            return super().update(rng)
        return self.on_high_states(self.solve(Samples.join([self.cheap_target, self.cheap]), rng))


class FineTuned(CheapOnly):
    """Pre-trained on the cheap samples, then trained on the expensive ones alone.

    A closed-form layer would forget everything at once, so the pre-trained action gaps are rehearsed. The
    expensive samples hold nine tenths of the weight, and so prevail wherever there are any.
    """

    name = "fine_tuned"

    def update(self, rng: np.random.Generator) -> ActionValues:
        if self.cheap is None or not len(self.target):
            return super().update(rng)
        target, size, states = self.cheap_target, len(self.target), rng.choice(self.cheap.states, _REHEARSED_STATES)
        anchors = imitating(states, self.pretrained(states), self.device)
        design = self.design(target, np.ones(size), rng, self.cheap_layout)
        design = anchors.added_to(replace(design, iterations=REFINING_ITERATIONS), 9 * len(anchors.actions) / size)
        rewards, discounts = self.tensors(target)
        start = self.pretrained(design.queries)
        allowed = np.isfinite(start) if self.mapped else self.allowed(design.queries)

        def backup(values: Tensor) -> Tensor:
            return torch.cat([self.targets(rewards, discounts, values[:size]), anchors.backup(values[size:])])

        values, self.metrics["train/loss"] = Iteration(self.q, design, start, allowed, self.pretrained).run(backup)
        return self.on_high_states(values)


class _Mapped(ActionValues):
    def __init__(self, low: ActionValues, task: Task):
        self.low, self.task = low, task

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return self.low(self.task.low_states(states))

    def state_dict(self) -> dict[str, Any]:
        return {"mapped": True, "low": self.low.state_dict()}
