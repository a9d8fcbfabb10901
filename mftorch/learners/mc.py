"""Monte Carlo control on the high-fidelity episodes alone."""

from mftorch.learners.composed import Composed
from mftorch.settings import MCSettings
from mftorch.solvers.returns import FittedReturns
from mftorch.solvers.solver import Solver
from mftorch.transfer.modelling import Plain
from mftorch.transfer.transfer import Transfer


class MC(Composed):
    """MFMC without a simulator, and so its baseline. It makes no model, and reuses every old episode."""

    name = "mc"
    Settings = MCSettings

    def solver_class(self, name: str) -> type[Solver]:
        alone = not (self.lows or self.task.equations)
        return FittedReturns if name == FittedReturns.name and alone else super().solver_class(name)

    def make_transfer(self, solver: Solver) -> Transfer:
        return Plain(self, solver)
