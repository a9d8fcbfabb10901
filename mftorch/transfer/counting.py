"""Learning by counting, for tasks with few enough states, all of them discrete.

There a table is exact, and the scarce thing is evidence about each pair. So the learners estimate every pair's
reward and successors, solve that model, and explore where it is unsure.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mftorch.data.labels import Labels
from mftorch.data.samples import Samples
from mftorch.data.tally import Tally
from mftorch.errors import InputError, NumericalError
from mftorch.estimators.counted_agreement import with_cheap_tails
from mftorch.models.counts.moves import SourceCounts
from mftorch.models.counts.posterior import Posterior, Rules
from mftorch.models.counts.rewards import Trends
from mftorch.models.counts.solution import Solution
from mftorch.models.q.table import CountedValues
from mftorch.settings import MFMCSettings
from mftorch.solvers.solver import Owner, Problem, Solver
from mftorch.solvers.table import CountedProblem
from mftorch.tasks.deadline import Deadline
from mftorch.tasks.domain import legal_or_all
from mftorch.tasks.table_env import TableMap
from mftorch.transfer.low_fidelity import LowFidelity
from mftorch.transfer.survey import Survey
from mftorch.transfer.transfer import Transfer

_REFIT_GROWTH, _LEAST_STEPS = 0.1, 4
_MOST_REFITTED_ENTRIES = 400_000


class Counter(Transfer):
    """A posterior over the task's tables, and the exploration that follows from it. This one uses no cheap data.

    A fit depends on nothing but the samples, so there is no more to save than what the simulators have drawn.
    """

    def __init__(self, learner: Owner, solver: Solver, lows: list[LowFidelity]):
        super().__init__(learner, solver)
        self.lows, self.labels, self.actions = lows, Labels(learner.task.layout), len(learner.task.actions)
        self.low_values: CountedValues | None = None  # behind a state map, the first simulator's own optimal values
        solver.exploring = self.optimistic_values
        self.trends = Trends(self.labels, self.actions)
        self.sources: list[SourceCounts] = []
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

    def solve(self, target: Samples) -> Solution:
        posterior = Posterior(self.tally(target), [], self.rules())
        return Solution(posterior, posterior.shares)

    def report(self, solution: Solution, target: Samples) -> None:
        """Log what the cheap data did."""

    def fit(self, target: Samples, rng: np.random.Generator) -> Problem:
        self.prepare()
        self.follow(target, rng)
        taken = [target.actions, *(np.unique(w.tally.pairs % self.actions) for w in self.sources)]
        self.learner.mark_usable(np.concatenate(taken))
        return _Counted(self, target)

    def optimal_values(self, target: Samples) -> CountedValues:
        learner, solution = self.learner, self._adopt(target)
        if not np.isfinite(solution.values).all():
            raise NumericalError("The values are no longer finite. With gamma 1, every episode must end.")
        errors = self.one_step(solution, target) - solution.values.flat[self.rows(target).pairs]
        learner.metrics["train/loss"] = errors @ errors / max(len(errors), 1)
        kept = solution.posterior.passed
        names = [source.name for source in self.sources]
        learner.put_aside(names, np.array([[name in kept] * 2 for name in names]))
        self.report(solution, target)
        return CountedValues(self.labels, solution.values)

    def optimistic_values(self, states: np.ndarray) -> np.ndarray:
        """(N, A) values raised by their uncertainty, for exploring.

        Where that is cheap, the model is fitted again whenever the samples have grown by a tenth. In between, each
        try of a pair takes from its bonus, and the way to the best bonus left is found afresh every few steps.
        """
        self.prepare()
        history, experience = self.learner.history, self.learner.experience
        start, fitted = experience.start, int(history[-1]["budget/target_samples"]) if history else 0
        held, due = len(experience) - start, max(fitted - start, 0)
        if self._legal.size + sum(len(source.tally) for source in self.sources) <= _MOST_REFITTED_ENTRIES:
            while (later := due + max(_LEAST_STEPS, int(_REFIT_GROWTH * due))) <= held:
                due = later
        current = self._solution if due == self._solved else None
        solution = current or self._adopt(experience.since(start)[:due])
        self._since_fit += self.rows(experience.since(start + due + len(self._since_fit))).pairs.tolist()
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
        optimistic = np.maximum(values + share * solution.surprise[rows], sought[rows]) + share * solution.bonus[rows]
        return np.where(on_trust[rows, None], values, optimistic)

    def rules(self, correct: bool = True, own: bool = True) -> Rules:
        deadline, sweeps = self.domain.deadline, self.learner.settings.iterations
        due = deadline and deadline.due(self.labels.states(np.arange(self.labels.count)))
        return Rules(self.domain.gamma, self.trends, self._legal_table, sweeps, correct, own, due)

    def tally(self, samples: Samples) -> Tally:
        return Tally.join([self.rows(samples)])

    def real_tally(self, target: Samples) -> Tally:
        """With the share of rare rewards that the source with the most draws shows, where the real steps allow it."""
        steps, sources = self.rows(target), [source.tally for source in self.sources if len(source.tally)]
        if sources and len(steps):
            steps = with_cheap_tails(steps, max(sources, key=lambda tally: tally.tries[steps.pairs].sum()))
        return Tally.join([steps])

    def rows(self, samples: Samples) -> Tally:
        return Tally.rows(samples, self.labels, self.actions)

    def one_step(self, solution: Solution, samples: Samples) -> np.ndarray:
        """(N,) each sample's reward plus the discounted value of where it led."""
        return (
            samples.rewards
            + self.domain.discounts(samples) * solution.state_values[self.labels.numbers(samples.next_states)]
        )

    def survey(self) -> None:
        """Have every simulator cover its states. Steps that a checkpoint has counted are not counted again."""
        learner, task = self.learner, self.learner.task
        resumed, self.surveys = bool(self.surveys), self.surveys or self._surveys()
        try:
            for number, survey in enumerate(self.surveys):
                if not len(survey.first):
                    spent = survey.start(self.solver.steps, np.random.default_rng([learner.seed, number]))
                    learner.ledger.low_steps += spent * (not resumed)
            if self._mapped:
                task.check_state_map(learner.seed)
            self.sources = [self._source_counts(number) for number in range(len(self.surveys))]
        except BaseException:
            self.surveys = self.surveys if resumed else []
            raise
        if self._mapped and self.surveys and self.low_values is None:
            self.low_values = self._own_values(self.surveys[0])

    def deadlines(self) -> list[Deadline]:
        return [low.probe.deadline for low in self.lows if low.probe.deadline is not None and not self._mapped]

    def follow(self, target: Samples, rng: np.random.Generator) -> None:
        """Have the simulators draw again where the real steps went."""
        draws = getattr(self.learner.settings, "draws", MFMCSettings.draws)
        for number, survey in enumerate(self.surveys):
            visited = self._images[self.labels.numbers(target.states)]
            if spent := survey.follow(visited, self.solver.steps, draws, rng):
                self.learner.ledger.low_steps += spent
                self.sources[number] = self._source_counts(number)

    def state_dict(self) -> dict[str, Any]:
        own = {"surveys": [survey.state_dict() for survey in self.surveys], "probed": [low.probed for low in self.lows]}
        return own | ({} if self.low_values is None else self.low_values.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, count = state.get("surveys", []), len(self.lows)
        for low, probed in zip(self.lows, state.get("probed", [True] * count), strict=False):
            low.probed = probed
        if saved and count:
            if len(saved) != count:
                raise InputError(f"The task has {count} simulators, but {len(saved)} were saved.")
            self.surveys = self._surveys()
            for survey, part in zip(self.surveys, saved, strict=True):
                survey.load_state_dict(part)
            if "counted" in state:
                self.low_values = CountedValues(self.surveys[0].labels, state["counted"].numpy())

    def _own_values(self, survey: Survey) -> CountedValues:
        """A simulator's optimal values, on its own states. Evaluation needs a policy for those."""
        trends, legal = Trends(survey.labels, self.actions), np.ones(survey.tally.shape, bool)
        posterior = Posterior(survey.tally, [], replace(self.rules(), trends=trends, legal=lambda _: legal, due=None))
        return CountedValues(survey.labels, Solution(posterior, posterior.shares).values)

    @property
    def _mapped(self) -> bool:
        return bool(self.lows) and self.lows[0].domain.mapped

    def _adopt(self, target: Samples) -> Solution:
        self._solution = solution = self.solve(target)
        self._solved, self._since_fit, self._sought = len(target), [], (-1, np.zeros(0), np.zeros(0))
        return solution

    def _legal_table(self, numbers: np.ndarray) -> np.ndarray:
        """(S, A) right for these states. The mask is asked about no others, which may not exist."""
        legal = np.ones_like(self._legal)
        legal[numbers] = self._legal_rows(numbers)
        legal &= self.domain.usable
        return legal_or_all(legal)

    def _legal_rows(self, numbers: np.ndarray) -> np.ndarray:
        task = self.learner.task
        self._asked &= not task.masks  # what the environments report goes on changing
        if task.masked and len(new := np.unique(numbers[~self._asked[numbers]])):
            self._legal[new], self._asked[new] = task.allowed(self.labels.states(new)), True
        return self._legal[numbers]

    def _surveys(self) -> list[Survey]:
        return [Survey(low, None if self._mapped else self._legal_rows) for low in self.lows]

    def _source_counts(self, number: int) -> SourceCounts:
        tally = self.surveys[number].tally
        tally = tally.lifted(self._images) if self._mapped else tally
        return SourceCounts.of(self.lows[number].name, tally, self.trends)

    @cached_property
    def _images(self) -> np.ndarray:
        """(S,) the number of the simulator's state for each state."""
        task, numbers = self.learner.task, np.arange(self.labels.count)
        if not self._mapped:
            return numbers
        if isinstance(task.state_map, TableMap):
            return np.asarray(task.state_map.numbers)
        return self.surveys[0].labels.numbers(task.low_states(self.labels.states(numbers)))


class _Counted(CountedProblem):
    def __init__(self, counter: Counter, target: Samples):
        super().__init__(target, np.ones(len(target)))
        self.counter = counter

    def optimal_values(self) -> CountedValues:
        return self.counter.optimal_values(self.samples)
