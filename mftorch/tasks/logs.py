"""A task from time series of several sites, with no environment."""

from inspect import signature
from typing import Any

import numpy as np
from gymnasium import spaces

from mftorch.data.samples import Samples
from mftorch.data.sites import Files
from mftorch.data.time_series import Logs, Period, read_logs
from mftorch.errors import InputError, suggestion
from mftorch.tasks.task import Task


class LogsTask(Task):
    """Learn for the site `target` from its own logs and those of the other sites.

    Args:
        files: The logs, as `read_logs` takes them.
        target: The site to be controlled. With a `capacity`, all sites are brought into its units.
        sources: The sites to learn from besides; by default all the others.
        train: The first and last time of the target's logs to learn from. The rest is `held_out`.
        options: Those of `read_logs`, and those of Task such as `gamma` and `action_mask`.
    """

    def __init__(
        self,
        files: Files = None,
        target: str | None = None,
        sources: list[str] | None = None,
        train: Period | None = None,
        **options: Any,
    ):
        reading, planning = (set(signature(owner).parameters) for owner in (read_logs, Task))
        for name in options.keys() - reading - planning:
            raise InputError(f"Logs have no option '{name}'. {suggestion(name, reading | {'gamma', 'action_mask'})}")
        for name in ("files", "time", "state", "action", "reward"):
            if (options | {"files": files}).get(name) is None:
                raise InputError(f"Logs need the option '{name}'.")
        given = {name: options.pop(name) for name in options.keys() & reading}
        units: dict[str, Any] = {} if target is None else {"units_of": str(target)}
        self.logs = logs = read_logs(files, **units | given)
        if target is None and (len(logs) > 1 or "capacity" in given):
            raise InputError(f"Name the site to be controlled with target=. The logs hold {', '.join(logs)}.")
        self.site = _site(logs, next(iter(logs)) if target is None else target)
        others = [name for name in logs if name != self.site] if sources is None else [_site(logs, n) for n in sources]
        if self.site in others:
            raise InputError(f"The site '{self.site}' is the target, so it cannot be a source too.")
        own = logs[self.site] if train is None else logs.during(self.site, train)
        if not len(own):
            raise InputError(f"The site '{self.site}' has no transition within train={train}.")
        if logs.levels:
            box = spaces.Box(logs.levels[0], logs.levels[-1], (), np.float64)
            options |= {"action_space": box, "action_levels": logs.levels}
        options["periodic"] = (own.periodic or {}) | dict(options.get("periodic") or {})
        super().__init__(target=own, sources={name: logs[name] for name in others}, **options)
        self.held_out: Samples = self.target[:0]
        if train is not None:
            self.held_out = self.encode(logs.during(self.site, train, outside=True), "The held-out logs")

    def during(self, period: Period) -> Samples:
        """The target's transitions within `period`."""
        return self.encode(self.logs.during(self.site, period), "The held-out logs")


def _site(logs: Logs, name: Any) -> str:
    if str(name) not in logs:
        raise InputError(f"The logs have no site '{name}'. {suggestion(str(name), logs)}")
    return str(name)
