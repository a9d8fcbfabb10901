"""A task from time series of several sites, with no environment."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from inspect import signature
from typing import Any

import numpy as np
from gymnasium import spaces

from mftorch.data.samples import Samples
from mftorch.data.sites import Columns, Files
from mftorch.data.time_series import SEASONS, Logs, Period, as_list, read_logs
from mftorch.data.times import period_rows
from mftorch.data.transitions import Transitions
from mftorch.errors import InputError, MftorchWarning, suggestion
from mftorch.models.subset import some_rows
from mftorch.tasks.controller import Controller
from mftorch.tasks.equations import Dynamics, Equations, Schema
from mftorch.tasks.periods import Periods, overlaps
from mftorch.tasks.rows import Recorder, Rows
from mftorch.tasks.task import Task

_LEAST_SCORED = 1 / 3  # of the held-out periods; if the sources' weather leaves fewer unseen, they lend less
_CHECKED_ROWS = 20_000  # against the equations; more would not change a linear fit of their errors
_TRIED_STATES = 50  # on which the controller is tried when the task is made


class LogsTask(Task):
    """Learn for the site `target` from its own logs and those of the other sites.

    Args:
        files: The logs, as `read_logs` takes them.
        target: The site to be controlled. With a `capacity`, all sites are brought into its units.
        sources: The sites to learn from besides; by default all the others.
        train: The first and last time of the target's logs to learn from. The rest is `held_out`.
        lend: A period, or a list of them, of the sources' logs to learn from. By default all are, unless with
            `dynamics` that would leave little to score: every second held-out year is then kept back.
        dynamics: Takes the frame that `reward` gets, to a dict of the next values of the state's columns that are not
            `exogenous`, for one row of the logs. It may add `action`, as it could be carried out.
        exogenous: The state's columns that no action changes.
        controller: Takes an observation to the action of the rule in use. Without `dynamics`, the policy follows it
            where the logs hold no evidence for another action.
        options: Those of `read_logs`, and those of Task such as `gamma` and `action_mask`.
    """

    def __init__(
        self,
        files: Files = None,
        target: str | None = None,
        sources: list[str] | None = None,
        train: Period | None = None,
        *,
        lend: Period | Sequence[Period] | None = None,
        dynamics: Dynamics | None = None,
        exogenous: str | Sequence[str] = (),
        controller: Callable[[Any], Any] | None = None,
        **options: Any,
    ):
        given = _reading_options(options, files)
        recorder = None if dynamics is None else _recorder(dynamics, given)
        units: dict[str, Any] = {} if target is None else {"units_of": str(target)}
        reading: dict[str, Any] = units | given | {"reward": recorder or given["reward"]}
        self.logs = logs = read_logs(files, **reading)
        if target is None and (len(logs) > 1 or "capacity" in given):
            raise InputError(f"Name the site to be controlled with target=. The logs hold {', '.join(logs)}.")
        self.site = _site(logs, next(iter(logs)) if target is None else target)
        others = [name for name in logs if name != self.site] if sources is None else [_site(logs, n) for n in sources]
        if self.site in others:
            raise InputError(f"The site '{self.site}' is the target, so it cannot be a source too.")
        own = logs[self.site] if train is None else logs.during(self.site, train)
        if not len(own):
            raise InputError(f"The site '{self.site}' has no transition within train={train}.")
        self.exogenous = _columns(exogenous, own.columns or ())
        self.train, self._lend, self._kept_back = train, lend, np.zeros((0, 2))
        self.periods: Periods | None = None  # of the held-out logs
        self.hold = given.get("hold", 1)
        self.rows: dict[str, Rows] = {}  # with dynamics: those of each site to learn from
        self.action, extras = Columns.short([given["action"]])[0], Columns.short(as_list(given.get("extra")))
        if recorder is not None:
            self._split({name: recorder.rows(logs, name, self.action, extras) for name in (self.site, *others)})
        if logs.levels:
            box = spaces.Box(logs.levels[0], logs.levels[-1], (), np.float64)
            options |= {"action_space": box, "action_levels": logs.levels}
        options["periodic"] = (own.periodic or {}) | dict(options.get("periodic") or {})
        lent = {name: self._lent_transitions(name) for name in others}
        if lend is not None and (idle := [name for name in others if not len(lent[name])]):
            raise InputError(f"The site '{idle[0]}' has no transition within lend={lend}. Leave it out of sources.")
        if any(options.get(name) for name in ("safe", "history", "max_action_change")):
            if dynamics is not None or controller is None:
                raise InputError(
                    "With time series, safe, history and max_action_change need a controller to fall back on, and "
                    "cannot go with dynamics."
                )
            options["controller"], controller = controller, None
        super().__init__(target=own, sources={name: steps for name, steps in lent.items() if len(steps)}, **options)
        self.held_out: Samples = self.target[:0]
        if train is not None:
            self.held_out = self.encode(logs.during(self.site, train, outside=True), "The held-out logs")
        if controller is not None:
            self.controller = Controller(controller, self.observations, self.actions)
            self.controller.at(self.target.states[:: 1 + len(self.target) // _TRIED_STATES])
        if dynamics is not None:
            self.equations = self._equations(dynamics, given, extras)

    def during(self, period: Period) -> Samples:
        """The target's transitions within `period`."""
        return self.encode(self.logs.during(self.site, period), "The held-out logs")

    def unseen(self, times: np.ndarray) -> np.ndarray:
        """(N,) whether no source lends the inputs of these times. Sites share their weather."""
        lent = [overlaps(times, rows.times) for name, rows in self.rows.items() if name != self.site]
        return ~np.any([np.zeros(len(times), bool), *lent], 0)

    def _split(self, sites: dict[str, Rows]) -> None:
        """Into the rows to learn from, and the target's to replay."""
        own = sites.pop(self.site)
        inside = period_rows(own.times, (None, None) if self.train is None else self.train, self.logs.dated)
        self.rows, self.replayed = {self.site: own[inside.all(1)]}, own[~inside.any(1)]
        self.rows |= {name: rows[self._lent(rows.times)] for name, rows in sites.items()}
        if not len(times := self.replayed.times):
            return
        self.periods = periods = Periods.of(times, self.rows[self.site].times[0, 0], self.logs.dated)
        whole = np.flatnonzero(periods.whole(times))
        if self._lend is None and periods.whole(times[self.unseen(times)]).sum() < _LEAST_SCORED * len(whole):
            self._kept_back = np.c_[periods.edges[:-1], periods.edges[1:]][whole[::2]]
            self.rows |= {name: rows[self._lent(rows.times)] for name, rows in sites.items()}

    def _lent(self, times: np.ndarray) -> np.ndarray:
        """(N,) whether a source lends its steps of these (N, 2) times."""
        if self._lend is None:
            return ~overlaps(times, self._kept_back)
        several = isinstance(self._lend, Sequence) and all(isinstance(one, list | tuple) for one in self._lend)
        periods: Any = self._lend if several and self._lend else [self._lend]
        inside = np.any([period_rows(times, period, self.logs.dated) for period in periods], 0)
        return inside.all(1)

    def _lent_transitions(self, site: str) -> Transitions:
        whole, lent = self.logs[site], self._lent(self.logs.times[site])
        if lent.all():
            return whole
        arrays: dict[str, Any] = {name: x[lent] for name, x in vars(whole).items() if isinstance(x, np.ndarray)}
        return replace(whole, **arrays)

    def _equations(self, dynamics: Dynamics, given: dict[str, Any], extras: list[str]) -> Equations:
        names, codec = self.layout.names, self.actions
        seasons = np.array([names.index(SEASONS[season][0]) for season in as_list(given.get("season"))], int)
        inputs = np.setdiff1d(self.exogenous, seasons)
        if not len(own := np.setdiff1d(np.arange(len(names)), np.r_[inputs, seasons])):
            raise InputError("Every column of the state is exogenous, which leaves nothing for dynamics to move.")
        at_end = given.get("state_at") == "end"
        schema = Schema(self.site, self.layout, own, inputs, seasons, self.action, extras, self.logs.dated, at_end)
        space: Any = codec.space
        actions = np.linspace(space.low, space.high, 8) if codec.continuous else codec.values.astype(float)
        logged = self.rows[self.site][some_rows(len(self.rows[self.site]), _CHECKED_ROWS)]
        equations = Equations(dynamics, given["reward"], schema, logged, actions.ravel())
        for found in equations.agreements:
            if found.contradicted:
                warnings.warn(found.warning, MftorchWarning, 3)
        return equations


def _reading_options(options: dict[str, Any], files: Files) -> dict[str, Any]:
    """Take those of `read_logs` out of the options."""
    reading, planning, own = (set(signature(owner).parameters) for owner in (read_logs, Task, LogsTask))
    for name in options.keys() - reading - planning:
        known = reading | own - {"options"} | {"gamma", "action_mask", "safe", "history", "max_action_change"}
        raise InputError(f"Logs have no option '{name}'. {suggestion(name, known)}")
    for name in ("files", "time", "state", "action", "reward"):
        if (options | {"files": files}).get(name) is None:
            raise InputError(f"Logs need the option '{name}'.")
    return {name: options.pop(name) for name in options.keys() & reading}


def _recorder(dynamics: Any, given: dict[str, Any]) -> Recorder:
    if not callable(dynamics):
        raise InputError(f"dynamics must be a function of a DataFrame of steps, not {dynamics!r}.")
    if not callable(given["reward"]):
        raise InputError("With dynamics, reward must be a function: a column cannot say what other actions would pay.")
    if given.get("terminated"):
        raise InputError("dynamics is for a system that keeps running, so it cannot go with terminated.")
    return Recorder(given["reward"])


def _columns(given: Any, names: Sequence[str]) -> np.ndarray:
    keys = Columns.short([str(name) for name in as_list(given)])
    for key in keys:
        if key not in names:
            raise InputError(f"exogenous names '{key}', which is not a column of the state. {suggestion(key, names)}")
    return np.array(sorted({names.index(key) for key in keys}), int)


def _site(logs: Logs, name: Any) -> str:
    if str(name) not in logs:
        raise InputError(f"The logs have no site '{name}'. {suggestion(str(name), logs)}")
    return str(name)
