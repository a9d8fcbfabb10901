"""A policy as a lookup table that a spreadsheet opens."""

from calendar import month_abbr
from collections.abc import Mapping, Sequence
from datetime import date
from math import floor, log10, prod
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from mftorch.data.table_file import column_key
from mftorch.data.time_series import SEASONS
from mftorch.data.transitions import numbers
from mftorch.errors import InputError, suggestion
from mftorch.experiments.spreadsheets import write_csv
from mftorch.learners.base import Learner

type Grid = Mapping[str, float | Sequence[float]]

MOST_CELLS = 1_000_000
_SHARES = 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97  # the quantiles of a skewed column that get a row
_DAY_OF_YEAR = SEASONS["year"][0]
_MID_MONTHS = np.array([date(2001, month, 15).timetuple().tm_yday for month in range(1, 13)], float)


def export_table(learner: Learner, path: str | PathLike[str], grid: Grid | None = None) -> int:
    """Write the greedy action at each point of a grid of states, as CSV in the task's own units.

    `grid` gives the values of any column. The others get every label, or round values that cover the data;
    `day_of_year` becomes a column for the 15th of each month. A cell is empty where no action is legal.

    For a policy from time series, NAME.marked.csv repeats the table with an asterisk before each cell that has no
    evidence, and their number is returned. The table itself holds only numbers, so that programs can read it.
    """
    task = learner.task
    if task.loop is not None:
        task.loop.require_no_past("A table cannot hold it. Export it to ONNX.")
    axes = _axes(learner, grid or {})
    if (count := prod(map(len, axes.values()))) > MOST_CELLS:
        raise InputError(f"The table would have {count:,} cells. Give a grid with fewer values, or export to ONNX.")
    by_month = axes.get(_DAY_OF_YEAR) is _MID_MONTHS
    names = sorted(axes, key=lambda name: by_month and name == _DAY_OF_YEAR)
    points = np.stack(np.meshgrid(*(axes[name] for name in names), indexing="ij"), -1).reshape(count, -1)
    states = task.observations.checked(points[:, [names.index(name) for name in task.layout.names]])
    best, evident = decisions(learner, states)
    parts = ["action"] if best.shape[1] == 1 else [f"action_{part}" for part in range(best.shape[1])]
    distinct, places = np.unique(best, return_inverse=True)
    kind: Any = task.actions.space.dtype
    written = [None if np.isnan(value) else _number(value.astype(kind)) for value in distinct]
    cells = np.array(written, object)[places.reshape(best.shape)]
    if by_month:
        names, points = names[:-1], points[::12, :-1]
        parts = [month if len(parts) == 1 else f"{month} {part}" for month in month_abbr[1:] for part in parts]

    def write(file: Path) -> None:
        rows = zip(points, cells.reshape(len(points), -1), strict=True)
        write_csv(file, [[*names, *parts], *([*map(_number, point), *row] for point, row in rows)])

    write(Path(path))
    if learner.domain.guard is None:
        return 0
    lacking = ~evident & ~np.isnan(best[:, 0])
    cells[lacking, 0] = [f"*{cell}" for cell in cells[lacking, 0]]
    write(marked_path(Path(path)))
    return int(lacking.sum())


def marked_path(path: Path) -> Path:
    return path.with_suffix(f".marked{path.suffix}")


def decisions(learner: Learner, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(N, K) the greedy actions in the task's own units, or NaN where none is legal, and (N,) whether there is
    evidence for each. Only a policy from time series can tell that it has none."""
    codec, guard = learner.task.actions, learner.domain.guard
    possible = np.ones(len(states), bool) if codec.continuous else learner.domain.allowed(states).any(1)
    best, actions = learner.best_actions(states[possible]), np.full((len(states), codec.size), np.nan)
    actions[possible], evident = codec.decode_all(best).reshape(-1, codec.size), np.array(possible)
    if guard is not None:
        evident[possible] = guard.evident(states[possible], best)
    return actions, evident


def covered_states(learner: Learner) -> np.ndarray:
    """Rows whose columns are each spread as the policy's data is. Equations take training far beyond the logs, and
    there the rarest extremes are left out."""
    guard = learner.domain.guard
    return learner.target.states if guard is None or guard.follows else guard.support.quantiles[1:-1]


def _axes(learner: Learner, grid: Grid) -> dict[str, np.ndarray]:
    layout, seen = learner.task.layout, covered_states(learner)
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
    """Even steps or, where most of the values would fall between two of those, rounded quantiles with fewer steps."""
    low, high = values.min(), values.max()
    if not max(-low, high) < 1e18:
        raise InputError(f"The policy holds no samples that show the range of '{name}'. Give its grid.")
    ticks = _ticks(low, high, 12)
    if low == high or len(ticks) < 2:
        return np.unique([low, high])
    if len(values) < len(_SHARES) or np.bincount(np.searchsorted(ticks, values)).max() <= len(values) / 2:
        return ticks
    marks = np.unique(np.quantile(values, _SHARES))
    gaps = np.gradient(marks) if len(marks) > 1 else np.diff(ticks[:2])
    rounded = np.array([round(mark, -floor(log10(gap))) for mark, gap in zip(marks.tolist(), gaps, strict=True)])
    return np.union1d(rounded[(rounded >= low) & (rounded <= high)], _ticks(low, high, 5))


def _ticks(low: float, high: float, most: int) -> np.ndarray:
    from matplotlib.ticker import MaxNLocator

    ticks = np.array(MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high))
    return np.array([float(f"{tick:.12g}") for tick in ticks[(ticks >= low) & (ticks <= high)]])


def _number(value: np.number) -> float:
    """With the digits that it has in its own precision, and no point if it is whole."""
    return int(value) if float(value).is_integer() else float(str(value))
