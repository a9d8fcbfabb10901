"""Logs one row at a time, which is how a user's equations take them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from mftorch.data.time_series import Logs, Reward

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Rows:
    """N steps, each from one row of a site's logs to the next."""

    states: np.ndarray  # (N, D)
    actions: np.ndarray  # (N,) as logged
    next_states: np.ndarray  # (N, D)
    extras: np.ndarray  # (N, E)
    times: np.ndarray  # (N, 2) when each starts and ends
    run: np.ndarray  # (N,) rises by 1 from a row to the one that continues it, and otherwise by more

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        *columns, runs = ([getattr(part, item.name) for part in parts] for item in fields(cls))
        starts = np.cumsum([0, *(run.max(initial=0) + 2 for run in runs)])
        runs = [run + start for run, start in zip(runs, starts, strict=False)]
        return cls(*map(np.concatenate, (*columns, runs)))

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, rows: Any) -> "Rows":
        taken = isinstance(rows, np.ndarray) and rows.dtype.kind == "i"  # `take` copies rows several times faster
        return Rows(*(values.take(rows, 0) if taken else values[rows] for values in vars(self).values()))

    def followed(self, count: int) -> np.ndarray:
        """The rows that begin `count` steps in a row."""
        rows = np.arange(len(self) + 1 - count)
        return rows[self.run[rows + count - 1] - self.run[rows] == count - 1]


class Recorder:
    """Stands in for a reward function while the logs are read, and keeps each site's frame of steps."""

    def __init__(self, reward: Reward):
        self.reward = reward
        self.frames: dict[str, pd.DataFrame] = {}

    def __call__(self, frame: "pd.DataFrame") -> Any:
        self.frames[frame["site"].iloc[0]] = frame
        return self.reward(frame.copy())

    def rows(self, logs: Logs, site: str, action: str, extras: list[str]) -> Rows:
        frame, steps, (first, last) = self.frames.pop(site), logs[site], logs.times[site].T
        names, hold = list(steps.columns or ()), len(frame) // len(steps)
        edges = np.linspace(first, last, hold + 1, axis=1)
        states, next_states, others = (
            frame[columns].to_numpy(float) for columns in (names, [f"next_{name}" for name in names], extras)
        )
        times = np.c_[edges[:, :-1].ravel(), edges[:, 1:].ravel()]
        run = np.arange(len(frame)) + np.repeat(steps.episode, hold)
        return Rows(states, frame[action].to_numpy(float), next_states, others, times, run)
