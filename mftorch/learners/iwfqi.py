"""Importance-weighted fitted Q-iteration (Tirinzoni et al., 2018), with samples corrected before they are weighed.

An update is `Composed.update`: the transfer screens the sources, fits the Gaussian processes, corrects and weighs the
samples, and the solver improves Q on those weighted samples and in their world.
"""

import warnings
from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError, MftorchWarning
from mftorch.estimators.weights import Belief, log_weight
from mftorch.learners.fqi import FQI
from mftorch.models.gps.outcomes import MAX_COMPARED_COLUMNS, can_compare
from mftorch.settings import IWFQISettings
from mftorch.solvers.solver import Solver
from mftorch.tasks.simulator import Simulator
from mftorch.transfer.counted_iwfqi import WeighingCounter
from mftorch.transfer.driving import Lending
from mftorch.transfer.source_samples import sources_of
from mftorch.transfer.transfer import Transfer
from mftorch.transfer.weighting import Weighting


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
