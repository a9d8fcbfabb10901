"""Solving a counted model exactly, for tasks with few enough states, all of them discrete."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from mftorch.models.q.network import Auto
from mftorch.models.q.q_function import ActionValues
from mftorch.models.q.table import Table
from mftorch.solvers.choice import Choice, Cost, affordable
from mftorch.solvers.solver import Owner, Problem, Solver

MOST_STATES, MOST_PAIRS = 200_000, 2_000_000
_USUAL_STEPS, _QUICK_STEPS, _QUICK = 20_000, 60_000, 3e-4  # the last in seconds a step


class CountedProblem(Problem):
    @abstractmethod
    def optimal_values(self) -> ActionValues: ...


class TableSolver(Solver):
    """Value iteration. A solution depends on nothing but the counts, so there is no state to keep."""

    name, title = "table", "value iteration on a table"
    unused_hooks = "targets", "bootstrap", "weights", "controls", "loss", "network"

    def solve(self, problem: Problem, rng: np.random.Generator) -> ActionValues:
        assert isinstance(problem, CountedProblem)
        return problem.optimal_values()

    def state_dict(self) -> dict[str, Any]:
        return {"policy": None}


def table_choice(cost: Cost | None, batched: bool, steps: int | None) -> Choice:
    """Rare events take many steps to show, so a quick simulator gets more. A batched one multiplies its own share."""
    seconds = 0.0 if cost is None else cost.seconds
    steps = steps or (
        _QUICK_STEPS if seconds < _QUICK and not batched else affordable(_USUAL_STEPS, lambda n: n * seconds)
    )
    return Choice(TableSolver.name, steps, False, steps * seconds)


def why_not_a_table(learner: Owner, asked: bool) -> str | None:
    """What rules a counted table out. Unless one is `asked` for, so does a Q-function of the user's choice."""
    task, q = learner.task, learner.q
    layouts = [task.layout, *(low.observations.layout for low in task.simulators)]
    if task.actions.continuous or not all(layout.discrete.all() for layout in layouts):
        return "the states and the actions are not all discrete"
    states = max(math.prod((layout.high - layout.low + 1).tolist()) for layout in layouts)
    if states > min(MOST_STATES, MOST_PAIRS / len(task.actions)):
        return f"it takes at most {MOST_STATES:,} states and {MOST_PAIRS:,} pairs of a state and an action"
    if own := learner.own_hooks(*TableSolver.unused_hooks):
        return f"counting has no use for your own {' and '.join(own)}"
    if any(system.parameters for system in task.cheap_systems()):
        return "counting does not calibrate parameters"
    if task.high is None and not (task.sources or task.simulators):
        return "logs alone leave no prior to learn and nothing to explore; q=table gives their plain means"
    open_to_it = (type(q) is Table and q.settings.unseen is None) or isinstance(q, Auto)
    return None if open_to_it or asked else "another Q-function was chosen"
