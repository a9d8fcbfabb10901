"""A policy's cost under the held-out logs' own inputs, run through the task's equations."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from mftorch.data.time_series import Period
from mftorch.data.times import period_rows
from mftorch.errors import InputError
from mftorch.estimators.intervals import Interval, mean_interval
from mftorch.experiments.evaluation.offline import refuse_seen
from mftorch.experiments.text import counted, listing, relation
from mftorch.learners.base import Learner
from mftorch.tasks.equations import Equations
from mftorch.tasks.logs import LogsTask
from mftorch.tasks.rows import Rows

POLICY, RECORDED, CONTROLLER = "policy", "recorded operation", "controller"
_LONGEST_RUN = 10_000  # rows. They take about ten seconds in turn, so longer runs are cut up and played side by side.

type Acting = Callable[[np.ndarray, np.ndarray], np.ndarray]  # the numbers of some runs and their states, to actions


@dataclass(frozen=True)
class Replay:
    """A cost is minus the sum of a period's rewards. With a `refusal`, there are none."""

    unit: str
    refusal: str | None = None
    periods: list[str] = field(default_factory=list)  # when each scored one starts
    costs: dict[str, list[float]] = field(default_factory=dict)  # of the policy, the record and any controller
    lent: int = 0  # further held-out periods, which were not scored because a source lends their inputs
    unknown: float = 0.0  # the share of the policy's scored steps in states unlike those of its training
    rows: dict[str, Rows] = field(default_factory=dict, repr=False)  # every held-out step under each of them

    def mean(self, name: str = POLICY) -> Interval:
        return interval_of(self.costs[name])

    def saving(self, name: str) -> Interval:
        """By how much less the policy costs than the `recorded operation` or the `controller`, paired by period."""
        return interval_of(np.subtract(self.costs[name], self.costs[POLICY]))

    def verdict(self) -> str:
        return "the policy is " + ", and ".join(
            f"{relation(self.saving(name))} the {name}" for name in self.costs if name != POLICY
        )

    def lines(self) -> dict[str, str]:
        lines = {name.capitalize(): described(self.mean(name)) for name in self.costs}
        lines |= {f"Saving on the {name}": described(self.saving(name)) for name in self.costs if name != POLICY}
        if self.lent:
            lines["Not scored"] = f"{counted(self.lent, self.unit)}, whose inputs the other sites lend"
        return lines | {"Without evidence": f"{self.unknown:.1%} of the policy's steps", "Verdict": self.verdict()}

    def __str__(self) -> str:
        if self.refusal is not None:
            return f"Replay of the held-out logs\n  The logs cannot support an answer: {self.refusal}"
        title = f"Cost a {self.unit}, by replay of {counted(len(self.periods), f'held-out {self.unit}')}"
        return listing(title, self.lines())


def interval_of(values: np.ndarray | list[float]) -> Interval:
    return mean_interval(np.asarray(values)) if len(values) > 1 else Interval(float(values[0]), -np.inf, np.inf)


def described(interval: Interval) -> str:
    return str(interval) if np.isfinite(interval.low) else f"{interval.estimate:.5g} (one period gives no interval)"


def evaluate_replay(learner: Learner, period: Period | None = None) -> Replay:
    """Run the greedy policy and the task's controller through the held-out logs, or through `period` of them.

    Both act at every row. They meet the logged inputs, and whatever the equations leave unexplained in each row, so the
    logged actions would give the logged states. Periods whose inputs a source lends are run through, but not scored.
    """
    task = learner.task
    if not isinstance(task, LogsTask) or (equations := task.equations) is None:
        raise InputError("A replay needs the system's equations. Give the LogsTask its dynamics.")
    learner.trained()
    if not np.array_equal(learner.target.states, task.target.states):  # it was loaded into a task with another `train`
        refuse_seen(task.held_out, learner.target)
    if refusal := why_no_replay(task, period):
        return Replay("period", refusal)
    logged, periods = _held_out(task, period), task.periods
    assert periods is not None
    unseen = task.unseen(logged.times)
    scored, whole = periods.whole(logged.times[unseen]), periods.whole(logged.times)
    runs = _runs(logged, task)
    policies: dict[str, Acting] = {POLICY: lambda _, states: task.actions.decode_all(learner.best_actions(states))}
    if task.controller is not None:
        copies = [task.controller.fresh() for _ in runs]
        policies[CONTROLLER] = lambda numbers, states: np.array(
            [copies[number](state[None]) for number, state in zip(numbers, states, strict=True)]
        )
    played = _play(equations, logged, runs, policies)
    played = {POLICY: played.pop(POLICY), RECORDED: logged} | played
    number, covered = periods.number(logged.times[unseen]), periods.covered(logged.times[unseen])[scored]
    costs = {
        name: (np.bincount(number, -equations.rewards(rows)[unseen], len(scored))[scored] / covered).tolist()
        for name, rows in played.items()
    }
    states, guard = played[POLICY].states[unseen], learner.domain.guard
    unknown = 0.0 if guard is None else 1 - float(guard.support(states)[0].any(1).mean())
    labels = np.array(periods.labels)[scored].tolist()
    return Replay(periods.unit, None, labels, costs, int((whole & ~scored).sum()), unknown, played)


def why_no_replay(task: LogsTask, period: Period | None = None) -> str | None:
    times, periods = _held_out(task, period).times, task.periods
    if periods is None or not len(times):
        where = "Hold some out with train." if period is None else f"The period {list(period)} has none."
        return f"it takes logs that the policy did not learn from. {where}"
    if not periods.whole(times).any():
        return f"they hold no whole {periods.unit}."
    if not periods.whole(times[task.unseen(times)]).any():
        return (
            f"the other sites share the target's weather, and lend the inputs of every such {periods.unit}. See lend."
        )
    return None


def _held_out(task: LogsTask, period: Period | None) -> Rows:
    rows = task.replayed
    return rows if period is None else rows[period_rows(rows.times, period, task.logs.dated).all(1)]


def _runs(logged: Rows, task: LogsTask) -> list[np.ndarray]:
    """The rows of each run, which starts from its recorded state. A gap shorter than the horizon ends none."""
    step = np.median(logged.times[:, 1] - logged.times[:, 0])
    gaps = logged.times[1:, 0] - logged.times[:-1, 1] > step * task.hold / (1.0001 - task.gamma)
    gaps |= np.diff(np.searchsorted(task.rows[task.site].times[:, 0], logged.times[:, 0])) > 0  # across the training
    runs = np.split(np.arange(len(logged)), np.flatnonzero(gaps) + 1)
    return [part for run in runs for part in np.array_split(run, -(-len(run) // _LONGEST_RUN))]


def _play(equations: Equations, logged: Rows, runs: list[np.ndarray], policies: dict[str, Acting]) -> dict[str, Rows]:
    """All policies and runs take each step in one call of the equations."""
    own, errors, count = equations.schema.own, equations.unexplained(logged), len(policies)
    firsts, lengths = np.array([(run[0], len(run)) for run in runs]).T
    states, after = (np.tile(values, (count, 1, 1)) for values in (logged.states, logged.next_states))
    actions = np.zeros((count, len(logged)))
    for time in range(lengths.max()):
        going = np.flatnonzero(lengths > time)
        rows = firsts[going] + time
        if time:
            states[:, rows[:, None], own] = after[:, rows[:, None] - 1, own]
        asked = [np.ravel(act(going, part)) for act, part in zip(policies.values(), states[:, rows], strict=True)]
        each = np.tile(rows, count)
        steps = replace(
            logged[each], states=np.concatenate(states[:, rows]), actions=np.concatenate(asked, dtype=float)
        )
        steps = equations.step(steps, errors[each])
        actions[:, rows], after[:, rows] = (
            steps.actions.reshape(count, -1),
            steps.next_states.reshape(count, len(rows), -1),
        )
    return {
        name: replace(logged, states=states[index], actions=actions[index], next_states=after[index])
        for index, name in enumerate(policies)
    }
