"""The baselines' transfer: the cheap data as it is."""

import numpy as np

from mftorch.data.samples import Samples
from mftorch.solvers.solver import Owner, Problem, Solver
from mftorch.transfer.calibrating import Simulating
from mftorch.transfer.low_fidelity import LowFidelity
from mftorch.transfer.source_samples import source_samples


class Unweighted(Simulating):
    """With `sources`, the samples of those that cannot be played in count too."""

    def __init__(self, learner: Owner, solver: Solver, lows: list[LowFidelity], sources: bool):
        super().__init__(learner, solver, lows)
        self.given: list[Samples] | None = None if sources else []

    def prepare(self) -> None:
        if self.given is None:
            given, steps = source_samples(self.learner, self.domain, [low.name for low in self.lows])
            self.given, self.learner.ledger.low_steps = list(given.values()), max(self.learner.ledger.low_steps, steps)
        super().prepare()

    def fit(self, target: Samples, rng: np.random.Generator) -> Problem:
        if self.lows and (self.solver.plays or len(self.lows) + len(self.given or ()) == 1):
            return self.lows[0].problem(self.solver, target)
        samples = Samples.join([*(self.given or ()), *(low.cover for low in self.lows)])
        return Problem(samples, np.ones(len(samples)), name="all cheap samples")

    def samples(self, rng: np.random.Generator) -> Samples:
        """All cheap samples, with those of where the pre-trained policy goes."""
        for low, stream in zip(self.lows, rng.spawn(len(self.lows)), strict=True):
            low.follow(self.solver, stream)
        return Samples.join([*(self.given or ()), *(low.samples for low in self.lows)])
