"""Noticing that the real system has changed, so that a fit uses only the steps since."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import MftorchWarning
from mftorch.estimators.change_points import LEAST_EPISODES, LEAST_ROWS, change_point
from mftorch.models.scaling import Scaling
from mftorch.tasks.logs import LogsTask
from mftorch.tasks.task import Task

if TYPE_CHECKING:
    from mftorch.learners.composed import Composed

SINCE = "change/step"  # logged in every round from the first change on
_MOST_ROWS, _MOST_COLUMNS = 320, 500
_RECENCY = 1.5  # the power by which the rows that are looked at thin out with age
_ACTION_LAGS, _MOVE_LAGS = 8, 2
_STRETCHES = 12  # stand in for the episodes of a system that keeps running


@contextmanager
def since_last_change(learner: "Composed") -> Iterator[None]:
    """Look for new changes. While this lasts, `learner.target` holds only the steps since the last one."""
    task, experience = learner.task, learner.experience
    before = experience.start
    # Time series have seasons and operators, and a guard says that the policy came from such.
    if not getattr(learner.settings, "follow_changes", True) or isinstance(task, LogsTask) or learner.domain.guard:
        experience.changes = []
    else:
        while (row := first_change(experience.samples[experience.start :], task)) is not None:
            experience.changes.append(experience.start + row)
    if experience.start != before:
        for low in learner.lows:
            low.paired = low.paired[:0]
    if experience.start > before:
        message = (
            f"The real system changed at or shortly before step {experience.start:,}. The policy is now fitted to the "
            f"{len(experience) - experience.start:,} steps since. follow_changes=False would use every step."
        )
        warnings.warn(message, MftorchWarning, 5)
    if experience.start:
        learner.metrics[SINCE] = experience.start
    experience.hidden = experience.start
    try:
        yield
    finally:
        experience.hidden = 0


def first_change(steps: Samples, task: Task) -> int | None:
    """The row from which the steps are those of another system, or None."""
    layout, count = task.layout, len(steps)
    if count < LEAST_ROWS or len(layout) > _MOST_COLUMNS:
        return None
    ages, episode = steps.ages, steps.episode
    if task.high is None and task.horizon is None and not steps.terminated.any():
        episode = np.cumsum(ages % max(count // _STRETCHES, LEAST_ROWS // 2) == 0) - 1
    if episode[-1] + 1 < LEAST_EPISODES:
        return None
    rows = np.arange(count)
    if count > _MOST_ROWS:
        rows = np.unique(count - 1 - ((count - 1) * np.linspace(0, 1, _MOST_ROWS) ** _RECENCY).astype(int))
    some, past = steps[rows], []
    for lag in range(1, 1 + _ACTION_LAGS):
        earlier, known = steps[np.maximum(rows - lag, 0)], ages[rows, None] >= lag
        past.append(known * task.actions.coordinates(earlier.actions))
        if lag <= _MOVE_LAGS:
            past.append(known * layout.difference(earlier.next_states, earlier.states))
    # Of a great many labels, only those that occur get a column.
    numbers = Scaling.of(replace(layout, discrete=np.zeros(len(layout), bool)), some.states)(some.states)
    labels = [column[:, None] == np.unique(column) for column in some.states.T[layout.discrete]]
    inputs = np.hstack([numbers, *labels, task.actions.coordinates(some.actions)])
    found = change_point(inputs, np.hstack(past), some.outcomes(layout), episode[rows])
    return None if found is None else int(np.searchsorted(episode, episode[rows[found]]))
