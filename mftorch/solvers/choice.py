"""Which solver a learner gets, and how many cheap steps."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from mftorch.errors import InputError
from mftorch.models.q.network import Network
from mftorch.models.scaling import Scaling
from mftorch.solvers.fitted import FittedQ
from mftorch.solvers.grid import GridSolver
from mftorch.solvers.ppo import PPO
from mftorch.solvers.q_lambda import QLambda
from mftorch.solvers.solver import Owner, Solver
from mftorch.solvers.td3 import HALVING_STEPS, TD3
from mftorch.tasks.domain import Domain

SOLVERS: dict[str, type[Solver]] = {kind.name: kind for kind in (FittedQ, GridSolver, QLambda, PPO, TD3)}
SECONDS = 180  # what a default budget should usually take at most
_AMPLE_STEPS, _LONGEST_SECONDS = 600_000, 290  # Q(lambda) and PPO may take this long to get so many steps
_LEAST_STEPS = 2000  # however slow the simulator is


class _Appetite(NamedTuple):
    least: int  # with fewer steps, the solver that reuses them does better
    most: int  # by default
    passes: float  # forward and backward through the network, for each step
    listed_passes: float = 0.0  # what each listed action adds to those


_APPETITES = {
    "q_lambda": _Appetite(200_000, 1_500_000, 4, 0.03),
    "ppo": _Appetite(200_000, 2_000_000, 12),
    "fitted": _Appetite(0, 20_000, 60, 6),
    "td3": _Appetite(0, 200_000, 800),
}
# On one core of 2023: a pass of the default network for one row, and the loop around one step of all lanes
_PASS_SECONDS, _LOOP_SECONDS, _USUAL_WEIGHTS = 2.6e-6, 9e-5, 11_000


class Cost(NamedTuple):
    """Of stepping a simulator."""

    seconds: float  # for one step
    lanes: int


class Choice(NamedTuple):
    solver: str
    steps: int
    adaptive: bool  # `steps` is only a cap
    seconds: float  # about what all of them take

    @property
    def announcement(self) -> str:
        long = f"{round(self.seconds / 60)} minutes" if self.seconds > 100 else f"{5 * math.ceil(self.seconds / 5)} s"
        if self.adaptive:
            budget = f"until its return stops improving: at most {self.steps:,} steps, which would take about {long}"
        else:
            budget = f"on {self.steps:,} steps, which will take about {long}"
        return f"Solving the simulator by {SOLVERS[self.solver].title}, {budget}."


def choose(learner: Owner, domain: Domain, cost: Cost | None, solver: str | None, steps: int | None) -> Choice:
    """`solver` and `steps` are the user's, or None. With no simulator there is no `cost`, and a model is played in."""
    fresh, reusing = ("ppo", "td3") if domain.actions.continuous else ("q_lambda", "fitted")
    network = isinstance(learner.q, Network)
    if solver is not None and solver not in (fresh, reusing):
        kind = "continuous actions" if domain.actions.continuous else "a list of actions"
        raise InputError(f"solver={solver} cannot learn {kind}. Choose {fresh} or {reusing}.")
    if not network and (domain.actions.continuous or solver == fresh):
        wanted = "Continuous actions need" if domain.actions.continuous else f"solver={solver} needs"
        raise InputError(f"{wanted} q=network, not {type(learner.q).__name__}. action_levels gives a list of actions.")
    pass_seconds = _pass_seconds(learner, domain) if cost is not None and network else _PASS_SECONDS
    listed = 0 if domain.actions.continuous else len(domain.actions)

    def seconds(name: str, count: float) -> float:
        updated = HALVING_STEPS * math.log1p(count / HALVING_STEPS) if name == "td3" else count
        stepping = 0.0 if cost is None else cost.seconds + _LOOP_SECONDS / cost.lanes
        passes = _APPETITES[name].passes + _APPETITES[name].listed_passes * listed
        return count * stepping + updated * passes * pass_seconds

    def cap(name: str) -> int:
        most = _APPETITES[name].most if cost is not None else min(_APPETITES[name].most, _model_steps(name))
        ample = _AMPLE_STEPS if name == fresh and cost is not None else 0
        return max(
            affordable(most, partial(seconds, name)), affordable(ample, partial(seconds, name), _LONGEST_SECONDS)
        )

    if solver is None:
        plenty = cost is not None and network and (steps or cap(fresh)) >= _APPETITES[fresh].least
        solver = fresh if plenty else reusing
    chosen = steps or cap(solver)
    return Choice(solver, chosen, steps is None and SOLVERS[solver].plays, seconds(solver, chosen))


def affordable(most: float, seconds: Callable[[float], float], limit: float = SECONDS) -> int:
    """The steps that fit the limit. They fall coarsely, so that a slightly different timing seldom changes them."""
    while most > _LEAST_STEPS and seconds(most) > limit:
        most *= 0.9
    return int(float(f"{most:.2g}"))


def _model_steps(name: str) -> int:
    """A model of few samples does not repay more."""
    return getattr(SOLVERS[name], "later_steps", _APPETITES[name].most)


def _pass_seconds(learner: Owner, domain: Domain) -> float:
    """The default network's cost follows from its size. A user's has to be timed."""
    q = learner.q
    assert isinstance(q, Network)
    inputs = Scaling.with_moments(domain.layout, *[0.0 * domain.layout.periods] * 2).width
    if q.network is None:
        return _PASS_SECONDS * max(1.0, 0.4 + 0.6 * q.width() * (inputs + q.width()) / _USUAL_WEIGHTS)
    module, times = q.body(inputs).eval(), []
    with torch.no_grad():
        for _ in range(3):
            began = time.perf_counter()
            module(torch.zeros(64, inputs, dtype=torch.float32))
            times.append(3 * (time.perf_counter() - began) / 64)
    return _PASS_SECONDS * 2 ** max(0, round(math.log2(min(times) / _PASS_SECONDS)))
