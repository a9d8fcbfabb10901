"""A policy as a lookup table that a spreadsheet opens."""

from calendar import month_abbr
from collections.abc import Mapping, Sequence
from datetime import date
from math import prod
from os import PathLike
from pathlib import Path

import numpy as np

from mftorch.data.table_file import column_key
from mftorch.data.time_series import SEASONS
from mftorch.data.transitions import numbers
from mftorch.errors import InputError, suggestion
from mftorch.experiments.spreadsheets import write_csv
from mftorch.learners.base import Learner

Grid = Mapping[str, float | Sequence[float]]

MOST_CELLS = 1_000_000
_DAY_OF_YEAR = SEASONS["year"][0]
_MID_MONTHS = np.array([date(2001, month, 15).timetuple().tm_yday for month in range(1, 13)], float)


def export_table(learner: Learner, path: str | PathLike[str], grid: Grid | None = None) -> None:
    """Write the greedy action at each point of a grid of states, as CSV in the task's own units.

    `grid` gives the values of any column. The others get every label, or round values across the range of the
    target's samples; `day_of_year` becomes a column for the 15th of each month. A cell is empty where no
    action is legal.
    """
    task = learner.task
    axes = _axes(learner, grid or {})
    if (count := prod(map(len, axes.values()))) > MOST_CELLS:
        raise InputError(f"The table would have {count:,} cells. Give a grid with fewer values, or export to ONNX.")
    by_month = axes.get(_DAY_OF_YEAR) is _MID_MONTHS
    names = sorted(axes, key=lambda name: by_month and name == _DAY_OF_YEAR)
    points = np.stack(np.meshgrid(*(axes[name] for name in names), indexing="ij"), -1).reshape(count, -1)
    states = task.observations.checked(points[:, [names.index(name) for name in task.layout.names]])
    possible = np.ones(count, bool) if task.actions.continuous else learner.domain.allowed(states).any(1)
    best = task.actions.decode_all(learner.best_actions(states[possible])).reshape(-1, task.actions.size)
    parts = ["action"] if best.shape[1] == 1 else [f"action_{part}" for part in range(best.shape[1])]
    distinct, places = np.unique(best, return_inverse=True)
    cells = np.full((count, len(parts)), None)
    cells[possible] = np.array([_number(value) for value in distinct], object)[places.reshape(best.shape)]
    if by_month:
        names, points, cells = names[:-1], points[::12, :-1], cells.reshape(count // 12, -1)
        parts = [month if len(parts) == 1 else f"{month} {part}" for month in month_abbr[1:] for part in parts]
    rows = ([*map(_number, point), *row] for point, row in zip(points, cells, strict=True))
    write_csv(Path(path), [[*names, *parts], *rows])


def _axes(learner: Learner, grid: Grid) -> dict[str, np.ndarray]:
    layout, seen = learner.task.layout, learner.target.states
    keys, axes = [column_key(name) for name in layout.names], {}
    given = {column_key(name): numbers(values, f"the grid of '{name}'").ravel() for name, values in grid.items()}
    for key, values in given.items():
        if key not in keys:
            raise InputError(f"The state has no column '{key}'. {suggestion(key, layout.names)}")
        if not len(values):
            raise InputError(f"The grid of '{key}' is empty.")
    for column, (name, key) in enumerate(zip(layout.names, keys, strict=True)):
        low, high = layout.low[column], layout.high[column]
        if key in given:
            axes[name] = given[key]
        elif layout.discrete[column]:
            axes[name] = np.arange(low, high + 1)
        elif name == _DAY_OF_YEAR:
            axes[name] = _MID_MONTHS
        else:
            axes[name] = _round_values(name, seen[:, column] if len(seen) else np.array([low, high]))
    return axes


def _round_values(name: str, values: np.ndarray) -> np.ndarray:
    from matplotlib.ticker import MaxNLocator

    low, high = values.min(), values.max()
    if not max(-low, high) < 1e18:
        raise InputError(f"The policy holds no samples that show the range of '{name}'. Give its grid.")
    ticks = np.array(MaxNLocator(12, steps=[1, 2, 5, 10]).tick_values(low, high))
    ticks = np.array([float(f"{tick:.12g}") for tick in ticks[(ticks >= low) & (ticks <= high)]])
    return ticks if low < high and len(ticks) > 1 else np.unique([low, high])


def _number(value: np.number) -> float:
    """With the digits that it has in its own precision, and no point if it is whole."""
    return int(value) if float(value).is_integer() else float(str(value))
