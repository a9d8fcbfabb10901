"""Importance-weighted fitted Q-iteration (Tirinzoni et al., 2018), with samples corrected before they are weighed."""

import warnings
from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError, MftorchWarning
from mftorch.estimators.weights import Belief, log_weight
from mftorch.learners.fqi import FQI
from mftorch.models.gps.outcomes import MAX_COMPARED_COLUMNS, can_compare
from mftorch.settings import IWFQISettings
from mftorch.solvers.solver import Problem, Solver
from mftorch.tasks.simulator import Simulator
from mftorch.transfer.counted_iwfqi import WeighingCounter
from mftorch.transfer.driving import Lending
from mftorch.transfer.pooling import Pooling
from mftorch.transfer.source_samples import sources_of
from mftorch.transfer.sources import Sources
from mftorch.transfer.transfer import Transfer


class Weighting(Sources):
    def fit(self, target: Samples, rng: np.random.Generator) -> Problem | None:
        """One round of the algorithm. The solver then improves Q on the weighted samples, and in their world."""
        self.note_actions(target)
        if not len(target):
            return self.before_real_steps(target, rng)
        pairings = self.calibrated(target, rng)
        if not can_compare(self.domain.layout):
            return self.closest(pairings, target, rng)

        # 1. Fit each source's Gaussian processes, and set aside the sources that the real steps contradict.
        models = self.models_along_policy(rng)
        passed = self.screened(target, pairings)
        if not passed[:, 1].any():
            return None

        # 2. Fit the target's. Without an environment, no later episode would show up a mistake of theirs.
        target = models.with_rare_events(target)
        model = models.target_model(target, passed, rng, careful=self.domain.task.high is None)

        # 3. Move each source's samples toward the target, and weigh the mismatch that remains.
        pooling, parts = Pooling(target, model, models.termination, self.domain, self.settings), []
        for source, kinds in zip(models.sources, passed, strict=True):
            moved = map(pooling.corrected, source.parts())
            parts.append(pooling.weighed(source, moved, self.weigh, kinds))
        return self.problem(pooling, parts, passed, pairings, rng)


class IWFQI(FQI):
    """Trains on the target's samples and on every source's. With no sources, the task's simulators are the sources."""

    name = "iwfqi"
    Settings = IWFQISettings
    settings: IWFQISettings
    counter_class = WeighingCounter
    starts_from_cheap_data = True

    def __init__(self, *arguments: Any, **options: Any):
        super().__init__(*arguments, **options)
        if self.has_cheap_data and not (self.simulators() or can_compare(self.task.layout)):
            raise InputError(
                f"IW-FQI weighs samples of at most {MAX_COMPARED_COLUMNS} continuous state columns, and the task has "
                f"{(~self.task.layout.discrete).sum():,}. Give a source as an environment, or use MFMC or FQI."
            )

    def weights(
        self, samples: Samples, outcomes: np.ndarray, target: Belief, source: Belief
    ) -> tuple[np.ndarray, np.ndarray]:
        """The (N,) reward and transition weights of one source's samples. Column 0 of `outcomes` is the reward."""
        logs = log_weight(outcomes, target, source)
        return np.exp(logs[:, 0].clip(max=50)), np.exp(logs[:, 1:].sum(1).clip(max=50))

    def make_transfer(self, solver: Solver) -> Transfer:
        if not self.has_cheap_data:
            return super().make_transfer(solver)
        return Weighting(self, solver, self.lows, self.settings, self.weights)

    def lending(self) -> Lending:
        return Lending(sources=True, correct=self.settings.correct, weigh=self.weights if self.settings.weigh else None)

    def simulators(self) -> dict[str, Simulator]:
        """A Rollout says how many samples to draw, so only a source that is a bare environment is played in."""
        sources = sources_of(self.task).items()
        return {name: source[1] for name, source in sources if isinstance(source, tuple) and source[0].whole}

    def prepare(self) -> None:
        if not self.has_cheap_data:
            warnings.warn("The task has no sources, so IW-FQI runs as plain FQI.", MftorchWarning, 3)
        super().prepare()

    @property
    def has_cheap_data(self) -> bool:
        return bool(sources_of(self.task))
