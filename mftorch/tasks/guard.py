"""Keeping a policy from logs to the actions that there is evidence for (after SPIBB: Laroche et al., 2019)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mftorch.data.arrays import beside, namespace
from mftorch.data.samples import Samples
from mftorch.estimators.confounding import LEAST_ROWS, confounding
from mftorch.models.subset import some_rows
from mftorch.models.support import Support
from mftorch.tasks.task import Task

_CELLS = 8  # into which the range of a continuous action is cut
_TESTED_ROWS = 3000
_FACTS = "follows", "doubt", "confounded"
_LEAST_CHOICE = 0.05  # the share of logged states with evidence on two actions, below which the logs compare nothing


@dataclass
class Guard:
    """The baseline is the task's controller, or else the logged behaviour. The policy leaves it only for an action
    that was logged nearby, and leaves a controller only if that one's action was logged there too.

    The methods take arrays or tensors. `own` (N,) are the controller's actions, if the caller has them already.
    """

    task: Task
    support: Support
    follows: str | None  # "the controller", "the logged behaviour", or None where equations stand in for evidence
    doubt: str | None = None  # why the logs cannot show the actions' effect
    confounded: bool = False  # what they do show misleads

    @classmethod
    def marking(cls, task: Task, states: np.ndarray) -> Guard:
        """One that only tells which states are like those that training covered."""
        support = Support.of(task.layout, states, np.zeros(len(states), int), 1)
        support.known = support.known.repeat(len(_levels(task)), 1)
        return cls(task, support, None)

    @classmethod
    def of(cls, task: Task, target: Samples, sources: list[Samples]) -> Guard:
        every, codec = Samples.join([target, *sources]), task.actions
        support = Support.of(task.layout, every.states, _numbered(task, every.actions), len(_levels(task)))
        ordered = codec.continuous or codec.levels is not None
        support.imitate(target.states, _numbered(task, target.actions), _values(task, target.actions), ordered)
        doubt = _doubt(task, [target, *sources], support)
        if confounded := doubt is not None:
            support.known[:] = support.likely[:] = False
        elif (support(target.states[some_rows(len(target), _TESTED_ROWS)])[0].sum(1) > 1).mean() < _LEAST_CHOICE:
            doubt = "hardly any state has several logged steps with each of two actions"
        follows = "the logged behaviour" if task.controller is None else "the controller"
        return cls(task, support, follows, doubt, confounded)

    @property
    def controlled(self) -> bool:
        return self.follows == "the controller"

    @property
    def verdict(self) -> str | None:
        return self.doubt and (
            f"The logs cannot show what the actions do: {self.doubt}. So the policy follows {self.follows}. "
            "To improve on it, give the system's equations as dynamics, or log trials of other actions."
        )

    def narrowed(self, states: Any, allowed: Any, own: Any = None) -> Any:
        """(N, A) those of the `allowed` listed actions that the policy may take."""
        if self.follows is None:
            return allowed
        options, baseline = self._options(states, own)
        gaps = abs(beside(states, _levels(self.task)) - baseline[:, None])
        nearest = namespace(states).where(allowed, gaps, beside(states, np.inf)).argmin(1)
        return (options | (nearest[:, None] == beside(states, np.arange(len(self.task.actions))))) & allowed

    def vetted(self, states: Any, actions: Any, own: Any = None) -> Any:
        """The (N, 1) continuous `actions`, with the baseline's in place of those that the policy may not take."""
        if self.follows is None:
            return actions
        codec: Any = self.task.actions
        options, baseline = self._options(states, own)
        if not codec.inferred:  # the range of the logs is no limit for a controller
            baseline = baseline.clip(float(codec.low[0]), float(codec.high[0]))
        return namespace(states).where(self._at(options, actions[:, 0]), actions[:, 0], baseline)[:, None]

    def evident(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """(N,) whether there is evidence on each of the encoded actions in its state."""
        return self._at(self.support(states)[0], _values(self.task, actions))

    def _options(self, states: Any, own: Any) -> tuple[Any, Any]:
        """(N, A) the actions for which the policy may leave the baseline, and the baseline's own."""
        known, likely, usual = self.support(states)
        if not self.controlled:
            return known | likely, usual
        if own is None:
            controller = self.task.controller
            assert controller is not None
            # One state at a time is the policy at work, where a controller that keeps state must go on keeping it.
            own = (controller if len(states) == 1 else controller.at)(states)[:, 0]
        return known & self._at(known, own)[:, None], own

    def _at(self, table: Any, values: Any) -> Any:
        """(N,) the entry of each row for the action nearest to its value."""
        levels = _levels(self.task)
        nearest = abs(beside(values, levels) - values[:, None]).argmin(1)
        return (table & (nearest[:, None] == beside(values, np.arange(len(levels))))).sum(1) > 0

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FACTS} | {"support": self.support.state_dict()}

    @classmethod
    def restore(cls, state: dict[str, Any], task: Task) -> Guard:
        return cls(task, Support.restore(state["support"], task.layout), *(state[name] for name in _FACTS))


def _levels(task: Task) -> np.ndarray:
    """The listed actions, or the middles of a continuous one's cells."""
    codec: Any = task.actions
    if codec.continuous:
        return np.linspace(codec.low[0], codec.high[0], 2 * _CELLS + 1)[1::2]
    return codec.values.astype(float).ravel()


def _values(task: Task, actions: np.ndarray) -> np.ndarray:
    return actions[:, 0] if task.actions.continuous else _levels(task)[actions]


def _numbered(task: Task, actions: np.ndarray) -> np.ndarray:
    return np.abs(actions - _levels(task)).argmin(1) if task.actions.continuous else actions


def _doubt(task: Task, sites: list[Samples], support: Support) -> str | None:
    every, layout = Samples.join(sites), task.layout
    rows = np.flatnonzero(~every.last[:-1]) + 1
    if len(rows := rows[some_rows(len(rows), _TESTED_ROWS)]) < LEAST_ROWS:
        return None
    # Sites differ in their operators and their weather, which is no secret that the state keeps.
    site = np.repeat(np.arange(len(sites)), list(map(len, sites)))[rows]
    # Each site's rows are dealt out in long stretches, so that every fold of the regressions holds all sites.
    order = np.argsort((np.arange(len(rows)) - np.searchsorted(site, site)) / np.bincount(site)[site], kind="stable")
    steps, before, plain = every[rows[order]], every[rows[order] - 1], layout.periods == 0
    found = confounding(
        np.c_[support.scaling(steps.states), site[order, None] == np.arange(len(sites))],
        _values(task, steps.actions),
        np.c_[before.states[:, plain], _values(task, before.actions)],
        np.c_[steps.rewards, (steps.next_states - steps.states)[:, plain]],
        steps.next_states[:, [column for column in getattr(task, "exogenous", ()) if plain[column]]],
    )
    if found.fixed:
        return "in any one state, the operators nearly always did the same"
    if found.foresight:
        return f"the operators acted on inputs that had yet to be logged (a correlation of {found.foresight:.2f})"
    if found.memory:
        return f"the operators acted on something that the state leaves out (a correlation of {found.memory:.2f})"
    return None
