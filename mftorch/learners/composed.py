"""A learner that holds a transfer and a solver. FQI, IW-FQI, MC, MFMC and the baselines are such."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.learners.base import Learner
from mftorch.learners.changes import since_last_change
from mftorch.learners.hooks import overridden
from mftorch.learners.own_prior import check_prior
from mftorch.learners.promotion import Promotion, Score
from mftorch.models.gps.outcomes import can_compare
from mftorch.solvers.choice import SOLVERS, Choice, choose
from mftorch.solvers.grid import GridSolver
from mftorch.solvers.lifting import lifted
from mftorch.solvers.loop_policy import LoopPolicy
from mftorch.solvers.playing import Playing
from mftorch.solvers.refit import MOST_ROWS, Refit
from mftorch.solvers.restoring import restore_policy
from mftorch.solvers.returns import real_episodes
from mftorch.solvers.solver import Problem, Solver, Trained
from mftorch.solvers.table import TableSolver, table_choice, why_not_a_table
from mftorch.tasks.deadline import agreed_deadline
from mftorch.tasks.domain import Domain, Values
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.system import Policy
from mftorch.transfer.cheap_episodes import CheapEpisodes
from mftorch.transfer.counting import Counter
from mftorch.transfer.driving import Driving, Lending, driven_choice
from mftorch.transfer.hidden_state import advised_history
from mftorch.transfer.looping import Looping, loop_choice
from mftorch.transfer.low_fidelity import LowFidelity
from mftorch.transfer.modelling import Modelling
from mftorch.transfer.transfer import Transfer

REFITS = 8  # of the last layer, each on the returns that the one before it gives
_LOOPLESS_HOOKS = "explore", "weights", "controls", "alpha"  # a loop collects and transfers in its own way


class Composed(Learner):
    """The parts are chosen when they are first needed, since that takes a look at the simulator. The choice is saved.

    A subclass says which simulators may be played in, and makes its transfer.
    """

    takes_continuous_actions = takes_loops = True
    counter_class: ClassVar[type[Counter] | None] = Counter
    _choice: Choice | None = None
    _advised = False
    _saved: dict[str, Any] = {}  # the state of parts that could not be made, for want of the task's cheap data

    def simulators(self) -> dict[str, Simulator]:
        """The cheap environments that the solver may play in."""
        return {}

    def solver_class(self, name: str) -> type[Solver]:
        return SOLVERS[name]

    def make_transfer(self, solver: Solver) -> Transfer:
        return Modelling(self, solver)

    def lending(self) -> Lending:
        """Whose steps drive the task's equations, or teach the model of its plant, if it has either."""
        return Lending()

    def update(self, rng: np.random.Generator) -> Trained | LoopPolicy:
        promotion = Promotion(self)
        if isinstance(self.transfer, Looping):
            return self.in_loop(self.transfer, promotion, rng)
        problem = self.transfer.fit(self.cheap_target, rng)
        if problem is None:
            return self.learn_alone(rng)
        policy = self.solve(problem, rng)
        policy = self.refitted(policy, problem, rng) if problem.uncorrected or self.mapped else policy
        return self.promoted(policy, promotion, problem, rng)

    def in_loop(self, transfer: Looping, promotion: Promotion, rng: np.random.Generator) -> LoopPolicy:
        """The update of a task with a controller, limits or a history."""
        self._refuse_unused_hooks()
        earlier = self.values if isinstance(self.values, LoopPolicy) else None
        policy, self.behaviour_policy, promise = transfer.improved(self.target, earlier, rng)
        if promise is not None:
            promotion.note(Score.of(promise), len(self.history), transfer.worlds.horizon)
        return policy

    def collector(self, real: bool = True) -> Policy:
        if self.task.loop is None:
            return super().collector()
        if self.lacks_task:
            raise InputError("Exploring needs the cheap data, which a checkpoint does not hold. Use load(path, task).")
        self.prepare()
        policy = self.behaviour_policy or self.trained()
        assert isinstance(self.transfer, Looping) and isinstance(policy, LoopPolicy)
        return self.transfer.collector(policy, real)

    def promoted(self, policy: Trained, promotion: Promotion, problem: Problem, rng: np.random.Generator) -> Trained:
        """The new policy or an earlier one, where there is a world to judge them in and a real system to try them."""
        solver, world = self.solver, problem.world
        if not isinstance(solver, Playing) or world is None or self.mapped or self.task.high is None:
            return policy
        return promotion.chosen(policy, solver, world, problem.imitation, rng)

    def solve(self, problem: Problem, rng: np.random.Generator) -> Trained:
        """The solver's policy, on the real states. Samples with no world need the solver that reuses them."""
        self._refuse_unused_hooks()
        solver = self.solver if problem.world is not None or not self.solver.needs_world else self._batch_solver
        policy = solver.improve(problem, rng)
        self.behaviour_policy = None if self.mapped else solver.optimistic
        return lifted(policy, self, self.target, rng) if self.mapped else policy

    def learn_alone(self, rng: np.random.Generator) -> Trained:
        """With all cheap data set aside, a model of the real steps takes its place, as in FQI."""
        problem = Modelling(self, self._lone_solver).fit(self.target, rng)
        assert problem is not None
        policy, self.behaviour_policy = self._lone_solver.improve(problem, rng), self._lone_solver.optimistic
        return policy

    def refitted(self, policy: Trained, problem: Problem, rng: np.random.Generator) -> Trained:
        """The policy, fitted to the plain returns of the real episodes."""
        if not len(target := self.target[-MOST_ROWS:]):
            return policy
        episodes = real_episodes(target, self.domain, self.settings, self.solver.backup_epsilon, self.device, rng)
        refit = Refit(policy, target, self.domain, self, problem.noise(self.solver.latest), True, rng)
        for _ in range(REFITS):
            policy = refit.fit(refit.working(episodes.returns(policy).values))
        return policy

    def prepare(self) -> None:
        if not overridden(self, "update"):  # an update of the user's may call the hooks itself
            self._refuse_unused_hooks()
        if self.prior.own:
            for domain in [self.domain] + [self.low_domain] * self.mapped:
                check_prior(self.prior, self.transfer, domain)
        self.transfer.prepare()
        if self.task.state_map is not None and self.has_cheap_data and not self.history:
            self.task.check_state_map(self.seed)
        self.notice_deadline()
        if not self._advised:
            self._advised, self.history_advice = True, advised_history(self.task, self.lows)

    def _refuse_unused_hooks(self) -> None:
        """Each round asks again, since an override may depart from its parent only later."""
        task, solver = self.task, self.solver
        unused = {
            f"With {solver.title} as the solver": solver.unused_hooks,
            "With continuous actions": ("bootstrap",) * task.actions.continuous,
            "With controller, safe, history or max_action_change": _LOOPLESS_HOOKS * (task.loop is not None),
            "With dynamics": ("controls", "alpha") * bool(task.equations),
            "With so many continuous state columns": ("weights",) * (not can_compare(task.layout)),
        }
        for reason, hooks in unused.items():
            if own := self.own_hooks(*hooks):
                raise InputError(f"{reason}, your own {' and '.join(own)} cannot be used.")

    def fitting(self) -> AbstractContextManager[None]:
        return since_last_change(self)

    def notice_deadline(self) -> None:
        cheap, domain = self.transfer.deadlines(), self.solver.domain
        if self.mapped:
            domain.deadline = agreed_deadline(self.cheap_target, domain.layout, self.horizon, cheap)
        self.domain.deadline = agreed_deadline(
            self.target, self.domain.layout, self.horizon, [] if self.mapped else cheap
        )

    def collecting(self) -> Values | None:
        return self.solver.exploring or super().collecting()

    def low_policy(self) -> tuple[Trained, Domain] | None:
        """A policy for the simulator's own states, and their domain."""
        policy = self.solver.policy if self.mapped else getattr(self.transfer, "low_values", None)
        return None if policy is None else (policy, self.low_domain)

    @property
    def mapped(self) -> bool:
        """Whether the solver works in the simulator's states."""
        return self.solver.domain.mapped

    @property
    def cheap_target(self) -> Samples:
        return self.task.low_samples(self.target) if self.mapped else self.target

    @cached_property
    def low_domain(self) -> Domain:
        behind_map = self.task.state_map is not None and any(
            one in self.task.simulators for one in self.simulators().values()
        )
        return Domain(self.task, mapped=True) if behind_map else self.domain

    @cached_property
    def lows(self) -> list[LowFidelity]:
        return [LowFidelity(self, self.low_domain, simulator, name) for name, simulator in self.simulators().items()]

    @property
    def choice(self) -> Choice:
        if self._choice is None:
            asked, steps = getattr(self.settings, "solver", None), getattr(self.settings, "low_steps", None)
            if self.task.loop is not None:
                self._choice = loop_choice(self, self.lows, asked, steps)
                return self._choice
            if self.task.equations or asked == GridSolver.name:
                self._choice = driven_choice(self, self.domain, asked, steps)
                return self._choice
            refusal = why_not_a_table(self, asked == TableSolver.name) if self.counter_class else "it is a baseline"
            if asked == TableSolver.name and refusal:
                raise InputError(f"solver=table cannot be used, because {refusal}.")
            cost = self.lows[0].cost if self.lows else None
            # Counting takes the states for all there is, and has no episodes by which to judge its solution.
            hidden = asked is None and any(low.probe.hidden_state for low in self.lows)
            if asked in (None, TableSolver.name) and not (refusal or hidden):
                self._choice = table_choice(cost, any(low.simulator.batch for low in self.lows), steps)
                self.progress.say(
                    "The states are few and discrete, so the solver is a table. q=network trains a network."
                )
            else:
                self._choice = choose(self, self.low_domain, cost, asked, steps)
                if self.lows:
                    self.progress.say(self._choice.announcement)
        return self._choice

    @cached_property
    def _parts(self) -> tuple[Transfer, Solver]:
        choice = self.choice
        if self.task.loop is not None:
            cheap = CheapEpisodes(self, self.domain, self.lows, self.lending().sources, choice.steps)
            looping = Looping(self, choice.solver, cheap, self.make_transfer, self.lending().target)
            return looping, looping.solver
        if choice.solver == TableSolver.name and self.counter_class is not None:
            table = TableSolver(self, self.domain, choice.steps)
            return self.counter_class(self, table, self.lows), table
        solver = self.solver_class(choice.solver)(self, self.low_domain, choice.steps, choice.adaptive)
        return Driving(self, solver, self.lending()) if self.task.equations else self.make_transfer(solver), solver

    @property
    def transfer(self) -> Transfer:
        return self._parts[0]

    @property
    def solver(self) -> Solver:
        return self._parts[1]

    @cached_property
    def _lone_solver(self) -> Solver:
        return self._reusing(self.domain)

    @cached_property
    def _batch_solver(self) -> Solver:
        return self._reusing(self.solver.domain)

    def _reusing(self, domain: Domain) -> Solver:
        choice = choose(self, domain, None, None, None)
        return SOLVERS[choice.solver](self, domain, choice.steps, choice.adaptive)

    @property
    def _budget(self) -> int:
        """The cheap steps. In a loop the solver's own are mostly those of a model."""
        return self.solver.steps if self.task.loop is None else self.choice.steps

    def chosen(self) -> dict[str, Any]:
        """The options with which a run makes the same choices again, whatever the timing."""
        if "_parts" not in vars(self):
            return {}
        steps = {"low_steps": self._budget} if self.lows and hasattr(self.settings, "low_steps") else {}
        return {"solver": self.solver.name} | steps

    def state_dict(self) -> dict[str, Any]:
        if "_parts" not in vars(self):
            return self._saved
        choice = self.choice._replace(steps=self._budget, adaptive=self.solver.adaptive)
        spare = {
            name: vars(self)[name].state_dict() for name in ("_lone_solver", "_batch_solver") if name in vars(self)
        }
        return self.transfer.state_dict() | spare | {"choice": list(choice), "solver": self.solver.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("_parts", "lows", "_lone_solver", "_batch_solver"):
            vars(self).pop(name, None)
        self._saved, self._choice = state, None
        if "choice" not in state or self.lacks_task:
            return
        self._choice = Choice(*state["choice"])
        asked = getattr(self.settings, "solver", None)
        if asked not in (None, self._choice.solver):
            raise InputError(f"It was saved with solver={self._choice.solver}, which cannot change within a run.")
        if not SOLVERS.get(self._choice.solver, TableSolver).plays:
            self._choice = self._choice._replace(steps=getattr(self.settings, "low_steps", None) or self._choice.steps)
        self.transfer.load_state_dict(state)
        for name in state.keys() & {"solver", "_lone_solver", "_batch_solver"}:
            solver = getattr(self, name)
            solver.load_state_dict(
                state[name],
                lambda saved, layout=solver.domain.layout: restore_policy(
                    saved, layout, self.task, self.q, self.device
                ),
            )
