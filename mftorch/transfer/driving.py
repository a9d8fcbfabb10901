"""The transfer for logs with known equations: the logs give only the inputs, the target's and the sources'."""

from typing import NamedTuple

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.estimators.weights import effective_sample_size
from mftorch.models.q.network import Auto
from mftorch.solvers.choice import Choice, Cost, choose
from mftorch.solvers.grid import GridSolver, grid_sizes
from mftorch.solvers.model_rollouts import compared_actions, with_each_action
from mftorch.solvers.solver import Batch, Guide, Owner, Problem, Solver
from mftorch.tasks.domain import Domain, legal_or_all
from mftorch.tasks.guard import Guard
from mftorch.tasks.logs import LogsTask
from mftorch.tasks.rows import Rows
from mftorch.transfer.lending import corrected, importance
from mftorch.transfer.pooling import Weigh
from mftorch.transfer.transfer import Transfer
from mftorch.worlds.driven import DrivenWorld

_LEAST_OVERLAP = 0.5  # a source is set aside if less of its inputs' distribution is the target's too
_CALL_SECONDS, _LANES = 6e-4, 128  # about what a user's function takes, with its frame
_BATCH = 20_000  # steps for a learner that has no budget of cheap ones


class Lending(NamedTuple):
    """Whose inputs drive the equations."""

    target: bool = True
    sources: bool = False
    correct: bool = False
    weigh: Weigh | None = None


def driven_choice(learner: Owner, domain: Domain, solver: str | None, steps: int | None) -> Choice:
    """`solver` and `steps` are the user's, or None."""
    refusal = _why_not_a_grid(learner, solver == GridSolver.name)
    if solver == GridSolver.name and refusal:
        raise InputError(f"solver=grid cannot be used, because {refusal}.")
    if solver in (None, GridSolver.name) and not refusal:
        return Choice(GridSolver.name, 0, False, 0.0)
    calls = getattr(learner.task, "hold", 1) + 1
    return choose(learner, domain, Cost(calls * _CALL_SECONDS / _LANES, _LANES), solver, steps)


def _why_not_a_grid(learner: Owner, asked: bool) -> str | None:
    """What rules a grid out. Unless one is `asked` for, so does a Q-function of the user's choice."""
    task, q = learner.task, learner.q
    if not isinstance(task, LogsTask) or task.equations is None:
        return "it needs logs with dynamics"
    if task.actions.continuous:
        return "the actions are continuous"
    if own := learner.own_hooks(*GridSolver.unused_hooks):
        return f"it has no use for your own {' and '.join(own)}"
    if grid_sizes(task) is None:
        return "the state has too many columns for so many actions"
    return None if asked or isinstance(q, Auto) else "another Q-function was chosen"


class Driving(Transfer):
    def __init__(self, learner: Owner, solver: Solver, lending: Lending):
        super().__init__(learner, solver)
        self.lending = lending

    def fit(self, target: Samples, rng: np.random.Generator) -> Problem:
        if len(target) > len(self.domain.task.target):
            raise InputError(
                "With dynamics, observed steps cannot be used, as they have no times. Add them to the logs."
            )
        return DrivenProblem(self.learner, self.domain, self.lending, self.solver.steps, rng)


class DrivenProblem(Problem):
    world: DrivenWorld

    def __init__(self, learner: Owner, domain: Domain, lending: Lending, steps: int, rng: np.random.Generator):
        task = learner.task
        assert isinstance(task, LogsTask)
        self.domain, self.steps = domain, steps or _BATCH
        world = DrivenWorld(task, *_lent(learner, task, lending), rng)
        domain.guard = Guard.marking(task, world.pool)
        super().__init__(task.target[:0], np.zeros(0), world)

    def batch(self, guide: Guide, rng: np.random.Generator) -> Batch:
        return Batch(samples := self.covering(rng), np.ones(len(samples)))

    def covering(self, rng: np.random.Generator) -> Samples:
        """Steps from reachable and from logged states. The actions in one state share their luck."""
        world, count = self.world, -(-self.steps // (2 * compared_actions(len(self.domain.actions))))
        states = np.r_[rng.choice(world.pool, count), world.reset(np.arange(count), rng)]
        rows, actions = with_each_action(np.arange(len(states)), legal_or_all(self.domain.allowed(states)), rng)
        return world.sample(states[rows], actions, world.luck(states, rng)[rows])


def _lent(learner: Owner, task: LogsTask, lending: Lending) -> tuple[Rows, np.ndarray]:
    """The rows that drive the equations, and their weights.

    A source's rows share one weight, the mean of their importance weights cut off at 1. Weights of their own would
    discard just the floods and droughts that a short record lacks.
    """
    assert task.equations is not None
    schema, own = task.equations.schema, task.rows[task.site]
    sources = {name: task.rows[name] for name in sorted(task.sources) if lending.sources}
    if lending.correct:
        sources = {name: corrected(schema, own, rows) for name, rows in sources.items()}
    weights = dict.fromkeys(sources, 1.0)
    if lending.weigh is not None:
        for name, rows in sources.items():
            found = importance(schema, own, rows, lending.weigh).clip(max=1)
            weights[name] = found.mean() * (found.mean() >= _LEAST_OVERLAP)
            learner.metrics[f"weights/transition/{name}"] = found
            learner.metrics[f"weights/transition_ess/{name}"] = effective_sample_size(found) * bool(weights[name])
        learner.put_aside(list(weights), np.array([[True, weight > 0] for weight in weights.values()]).reshape(-1, 2))
    sites, weights = {"target": own} | sources, {"target": float(lending.target)} | weights
    if sources:
        total = sum(weights[name] * len(rows) for name, rows in sites.items())
        learner.metrics |= {f"weights/share/{name}": weights[name] * len(rows) / total for name, rows in sites.items()}
        learner.metrics["budget/source_samples"] = sum(map(len, sources.values()))
    used = [name for name in sites if weights[name]]
    return Rows.join([sites[name] for name in used]), np.concatenate([np.full(len(sites[n]), weights[n]) for n in used])
