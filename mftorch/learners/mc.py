"""Monte Carlo control on the high-fidelity episodes alone."""

from mftorch.learners.changes import SINCE
from mftorch.learners.composed import Composed
from mftorch.settings import MCSettings
from mftorch.solvers.returns import FittedReturns
from mftorch.solvers.solver import Solver
from mftorch.tasks.domain import Values
from mftorch.transfer.modelling import Plain
from mftorch.transfer.transfer import Transfer

_FRESH_STEPS = 40


class MC(Composed):
    """MFMC without a simulator, and so its baseline. It makes no model, and reuses every old episode."""

    name = "mc"
    Settings = MCSettings
    settings: MCSettings

    def solver_class(self, name: str) -> type[Solver]:
        alone = not (self.lows or self.task.equations)
        return FittedReturns if name == FittedReturns.name and alone else super().solver_class(name)

    def collecting(self) -> Values | None:
        """After a change, a few steps are played as the very first were. Without a model, the returns of a policy
        that has gone wrong show no way out."""
        if self.experience.start and isinstance(self.solver, FittedReturns):
            found = (row["budget/target_samples"] for row in self.history if row.get(SINCE) == self.experience.start)
            if len(self.experience) < next(found, 0) + _FRESH_STEPS:
                return None
        return super().collecting()

    def make_transfer(self, solver: Solver) -> Transfer:
        return Plain(self, solver)
