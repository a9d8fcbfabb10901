"""Learning by counting, for tasks with few enough states, all of them discrete.

There a table is exact, and the scarce thing is evidence about each pair. So the learners estimate every pair's
reward and successors, solve that model, and explore where it is unsure.
"""

import math
from collections.abc import Collection
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from mftorch.data.labels import Labels
from mftorch.data.samples import Samples
from mftorch.data.tally import Tally
from mftorch.errors import InputError, NumericalError
from mftorch.learners.base import Learner
from mftorch.learners.policies import legal_or_all
from mftorch.learners.survey import Survey
from mftorch.models.moves import Witness
from mftorch.models.network import Network
from mftorch.models.payments import Trends
from mftorch.models.posterior import Posterior, Rules
from mftorch.models.q_function import ActionValues
from mftorch.models.solution import Solution
from mftorch.models.table import CountedValues, Table
from mftorch.tasks.system import stacked
from mftorch.tasks.table_env import TableMap

MOST_STATES, MOST_PAIRS = 200_000, 2_000_000
_FITTING_HOOKS = {"targets", "weights", "fitted_q_iteration"}
_REFIT_GROWTH, _LEAST_STEPS = 0.1, 4
_MOST_REFITTED_ENTRIES = 400_000


class Counter:
    """The learner's fit and its exploration. This one uses no cheap data.

    A fit depends on nothing but the samples, so there is no more to save than what the simulators have drawn.
    """

    def __init__(self, learner: "CountingLearner"):
        self.learner, self.labels, self.actions = learner, Labels(learner.task.layout), len(learner.task.actions)
        self.trends = Trends(self.labels, self.actions)
        self.witnesses: list[Witness] = []
        self.surveys: list[Survey] = []
        self._legal, self._asked = np.ones((self.labels.count, self.actions), bool), np.zeros(self.labels.count, bool)
        self._solution: Solution | None = None
        self._solved = -1  # the samples behind the solution
        self._since_fit: list[int] = []  # the pairs tried since
        self._sought = (
            -1,
            np.zeros(0),
            np.zeros(0),
        )  # how many of those the way to the best bonus knows of, and its values

    def prepare(self) -> None:
        """Gather the cheap data, unless that has been done."""

    def solve(self, target: Samples) -> Solution:
        posterior = Posterior(self.tally(target), [], self.rules())
        return Solution(posterior, posterior.shares)

    def report(self, solution: Solution, target: Samples) -> None:
        """Log what the cheap data did."""

    def update(self, rng: np.random.Generator) -> ActionValues:
        learner, target = self.learner, self.learner.target
        self.prepare()
        self.follow(target, rng)
        taken = [target.actions, *(np.unique(w.tally.pairs % self.actions) for w in self.witnesses)]
        learner.mark_usable(np.concatenate(taken))
        solution = self._adopt(target)
        if not np.isfinite(solution.values).all():
            raise NumericalError("The values are no longer finite. With gamma 1, every episode must end.")
        errors = self.one_step(solution, target) - solution.values.flat[self.rows(target).pairs]
        learner.metrics["train/loss"] = errors @ errors / max(len(errors), 1)
        heard = {witness.name for witness in solution.posterior.witnesses}
        names = [witness.name for witness in self.witnesses]
        learner.put_aside(names, np.array([[name in heard] * 2 for name in names]))
        self.report(solution, target)
        return CountedValues(self.labels, solution.values)

    def hopes(self, states: np.ndarray) -> np.ndarray:
        """(N, A) values raised by their uncertainty, for exploring.

        Where that is cheap, the model is fitted again whenever the samples have grown by a tenth. In between, each
        try of a pair takes from its bonus, and the way to the best bonus left is found afresh every few steps.
        """
        self.prepare()
        history, experience = self.learner.history, self.learner.experience
        held, due = (
            len(experience._held) + len(experience._new),
            int(history[-1]["budget/target_samples"]) if history else 0,
        )
        if self._legal.size + sum(len(witness.tally) for witness in self.witnesses) <= _MOST_REFITTED_ENTRIES:
            while (later := due + max(_LEAST_STEPS, int(_REFIT_GROWTH * due))) <= held:
                due = later
        solution = self._solution if self._solution and due == self._solved else self._adopt(self._since(0)[:due])
        self._since_fit += self.rows(self._since(due + len(self._since_fit))).pairs.tolist()
        rows, tries = self.labels.numbers(states), solution.posterior.real.tries.reshape(self._legal.shape)

        def left(steps: int, rows: np.ndarray | slice) -> np.ndarray:
            fresh = np.bincount(self._since_fit[:steps], minlength=tries.size).reshape(tries.shape)
            return 1 / (1 + fresh[rows] / (tries[rows] + 0.05))

        values, share = solution.values[rows], left(held - due, rows)
        if not solution.directed:
            return values + share * solution.bonus[rows]
        steps = held - due - (held - due) % (_LEAST_STEPS + solution.work // 500)
        if self._sought[0] != steps:
            every = left(steps, slice(None))
            sought = solution.seeking(every * (solution.bonus + solution.surprise))
            self._sought = steps, sought, solution.on_trust((tries == 0) & (every == 1))
        _, sought, on_trust = self._sought
        hoped = np.maximum(values + share * solution.surprise[rows], sought[rows]) + share * solution.bonus[rows]
        return np.where(on_trust[rows, None], values, hoped)

    def rules(self, correct: bool = True, own: bool = True) -> Rules:
        learner = self.learner
        return Rules(learner.task.gamma, self.trends, self._legal_table, learner.settings.iterations, correct, own)

    def tally(self, samples: Samples) -> Tally:
        return Tally.join([self.rows(samples)])

    def rows(self, samples: Samples) -> Tally:
        return Tally.rows(samples, self.labels, self.actions)

    def one_step(self, solution: Solution, samples: Samples) -> np.ndarray:
        """(N,) each sample's reward plus the discounted value of where it led."""
        onward = self.learner.task.gamma * (1 - samples.terminated)
        return samples.rewards + onward * solution.worth[self.labels.numbers(samples.next_states)]

    def survey(self, steps: int) -> None:
        """Have every simulator cover its states. Steps that a checkpoint has counted are not counted again."""
        learner, task = self.learner, self.learner.task
        resumed, self.surveys = bool(self.surveys), self.surveys or self._surveys()
        try:
            for number, survey in enumerate(self.surveys):
                if not len(survey.first):
                    spent = survey.start(steps, np.random.default_rng([learner.seed, number]))
                    learner.ledger.low_steps += spent * (not resumed)
            if task.state_map is not None:
                task.check_state_map(learner.seed)
            self.witnesses = [self._witness(number) for number in range(len(self.surveys))]
        except BaseException:
            self.surveys = self.surveys if resumed else []
            raise

    def follow(self, target: Samples, rng: np.random.Generator) -> None:
        """Have the simulators draw again where the real steps went."""
        for number, survey in enumerate(self.surveys):
            visited = self._images[self.labels.numbers(target.states)]
            if spent := survey.follow(visited, *self.effort, rng):
                self.learner.ledger.low_steps += spent
                self.witnesses[number] = self._witness(number)

    @property
    def effort(self) -> tuple[int, int]:
        """A simulator's first budget of steps, and its draws for each real step."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"surveys": [survey.state_dict() for survey in self.surveys]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, count = state.get("surveys", []), len(self.learner.task.simulators)
        self.surveys, self.witnesses, self._solved = [], [], -1
        if saved and count:
            if len(saved) != count:
                raise InputError(f"The task has {count} simulators, but {len(saved)} were saved.")
            self.surveys = self._surveys()
            for survey, part in zip(self.surveys, saved, strict=True):
                survey.load_state_dict(part)

    def _adopt(self, target: Samples) -> Solution:
        self._solution = solution = self.solve(target)
        self._solved, self._since_fit, self._sought = len(target), [], (-1, np.zeros(0), np.zeros(0))
        return solution

    def _since(self, start: int) -> Samples:
        """The real samples from `start` on, those of the episode under way included."""
        held, new = self.learner.experience._held, self.learner.experience._new
        steps = new[max(0, start - len(held)) :]
        return Samples.join([held[start:], *([stacked(steps)] if steps else [])])

    def _legal_table(self, numbers: np.ndarray) -> np.ndarray:
        """(S, A) right for these states. The mask is asked about no others, which may not exist."""
        legal = np.ones_like(self._legal)
        legal[numbers] = self._legal_rows(numbers)
        legal &= self.learner.usable
        return legal_or_all(legal)

    def _legal_rows(self, numbers: np.ndarray) -> np.ndarray:
        if self.learner.task.action_mask is not None and len(new := np.unique(numbers[~self._asked[numbers]])):
            self._legal[new], self._asked[new] = self.learner.task.allowed(self.labels.states(new)), True
        return self._legal[numbers]

    def _surveys(self) -> list[Survey]:
        task = self.learner.task
        return [Survey(low, self._legal_rows if task.state_map is None else None) for low in task.simulators]

    def _witness(self, number: int) -> Witness:
        tally = self.surveys[number].tally
        tally = tally if self.learner.task.state_map is None else tally.lifted(self._images)
        return Witness.of(f"simulator_{number + 1}", tally, self.trends)

    @cached_property
    def _images(self) -> np.ndarray:
        """(S,) the number of the simulator's state for each state."""
        task, numbers = self.learner.task, np.arange(self.labels.count)
        if task.state_map is None:
            return numbers
        if isinstance(task.state_map, TableMap):
            return np.asarray(task.state_map.numbers)
        return self.surveys[0].labels.numbers(task.low_states(self.labels.states(numbers)))


class CountingLearner(Learner):
    """A learner that hands discrete tasks to a Counter. Its `update` and `prepare` ask for `counter` first."""

    counter_class: ClassVar[type[Counter]] = Counter
    set_aside: list[str]

    @cached_property
    def counter(self) -> Counter | None:
        """None if the states are not few and discrete, or if the user has a say in how values are fitted.
        With nothing but logs there is no prior to learn and nothing to explore, so values are plain means."""
        q = self.q
        plain = (type(q) is Table and q.settings.unseen is None) or (type(q) is Network and q.network is None)
        layouts = [self.task.layout, *(low.observations.layout for low in self.task.simulators)]
        bare_logs = self.task.high is None and not (self.task.sources or self.task.simulators)
        if (
            not plain
            or bare_logs
            or overrides(self, _FITTING_HOOKS)
            or not all(layout.discrete.all() for layout in layouts)
        ):
            return None
        states = max(math.prod((layout.high - layout.low + 1).tolist()) for layout in layouts)
        return self.counter_class(self) if states <= min(MOST_STATES, MOST_PAIRS / len(self.task.actions)) else None

    def acting(self, states: np.ndarray) -> np.ndarray:
        if self.counter is None or not (self.values is None or isinstance(self.values, CountedValues)):
            return super().acting(states)
        legal = self.legal_values(states, None)
        return self.explore(torch.from_numpy(legal + self.counter.hopes(states))).numpy()

    def state_dict(self) -> dict[str, Any]:
        return {} if self.counter is None else self.counter.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.counter is not None:
            self.counter.load_state_dict(state)

    def restore_values(self, state: dict[str, Any]) -> ActionValues:
        if "counted" in state:
            return CountedValues(Labels(self.task.layout), state["counted"].numpy())
        return super().restore_values(state)


def overrides(learner: Learner, methods: Collection[str]) -> bool:
    """Whether a class of the user's own defines any of these methods."""
    own = (kind for kind in type(learner).__mro__ if not kind.__module__.startswith("mftorch."))
    return any(method in vars(kind) for kind in own for method in methods)
