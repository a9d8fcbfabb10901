"""Transitions from logs that have one row a site and a point in time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mftorch.data.dates import DAY
from mftorch.data.records import Account, Record, carried, in_order
from mftorch.data.sites import Columns, Files, SiteReader
from mftorch.data.times import duration, period_rows
from mftorch.data.transitions import Transitions, numbers
from mftorch.errors import InputError, suggestion
from mftorch.settings import checked

if TYPE_CHECKING:
    import pandas as pd

type Reward = Callable[["pd.DataFrame"], Any]
Period = Sequence[Any]  # the first and the last time, either of which may be None

# Each season's column, its period, the seconds in its unit, its value on 1 January 1970 and its first value
SEASONS = {
    "year": ("day_of_year", 365.2425, DAY, 1.0, 1.0),
    "week": ("day_of_week", 7.0, DAY, 4.0, 1.0),
    "day": ("hour_of_day", 24.0, 3600.0, 0.0, 0.0),
}
_SLACK = 0.25  # of a step: months differ in length, clocks change and loggers drift


@dataclass
class Logs(Mapping[str, Transitions]):
    """Each site's transitions, in the order of time. Printing it shows the account of the rows."""

    sites: dict[str, Transitions]
    accounts: dict[str, Account]
    times: dict[str, np.ndarray]  # (N, 2) when each transition starts and ends
    dated: bool
    levels: list[float] | None  # of the actions, if they were binned

    def __getitem__(self, site: str) -> Transitions:
        return self.sites[site]

    def __iter__(self) -> Iterator[str]:
        return iter(self.sites)

    def __len__(self) -> int:
        return len(self.sites)

    def __str__(self) -> str:
        return "\n".join(f"{site}: {account}" for site, account in self.accounts.items())

    def during(self, site: str, period: Period, outside: bool = False) -> Transitions:
        """The site's transitions that lie wholly within `period`, or with `outside` wholly beyond it."""
        inside = period_rows(self.times[site], period, self.dated)
        rows, whole = ~inside.any(1) if outside else inside.all(1), self[site]
        arrays: dict[str, Any] = {name: x[rows] for name, x in vars(whole).items() if isinstance(x, np.ndarray)}
        return replace(whole, **arrays)


def read_logs(
    files: Files,
    *,
    time: str | Sequence[str],
    state: str | Sequence[str],
    action: str,
    reward: str | Reward,
    site: str | None = None,
    extra: str | Sequence[str] = (),
    terminated: str | None = None,
    state_at: str = "start",
    step: float | str | None = None,
    hold: int = 1,
    action_levels: int | Sequence[float] | None = None,
    capacity: Mapping[str, Any] | None = None,
    scaled: str | Sequence[str] = (),
    units_of: str | None = None,
    season: str | Sequence[str] = (),
    missing: Sequence[str | float] = (),
    time_format: str | None = None,
    decimal: str | None = None,
    time_zone: str | None = None,
    sheet: str | None = None,
    pivot: Sequence[str] = (),
    join: bool = False,
    carry: str | Sequence[str] = (),
    genuine: Sequence[float] = (),
) -> Logs:
    """Build each site's transitions from time series. None crosses a site, a gap in time or a missing value.

    Args:
        files: A CSV, Excel or Parquet file, a pattern, a DataFrame, a list of these, or a dict of them by site.
        time, state, action, site, terminated: Column names. `{site}` in a name stands for the file's site.
            Without a `site` column, each file is one site, named by its key or its file name.
            `time` may be two columns, the date and the clock, or "" for an unnamed first column.
        reward: A column, or a function from a DataFrame of steps to their rewards. The frame has `site`,
            `time`, the state's columns, each with `next_` too, the action's column as logged, `action` as
            binned, and the `extra` columns.
        state_at: `start` if a row's action follows its state; `end` if its state is the result of its action.
        step: The time from one row to the next, such as "1D" or "15min". By default, the shortest usual one.
        hold: Joins this many steps into one transition, with their mean action and the sum of their rewards.
        action_levels: Each action counts as the nearest of these. A number asks for that many quantiles.
        capacity: Each site's size, by which its `scaled` columns are divided. Where columns need sizes
            of their own, give the sites' sizes under each column's name instead.
        units_of: A site whose capacity then multiplies them, so that they are all in that site's units.
        season: `year`, `week`, `day` or a list of these: periodic columns that are added to the state.
        missing: What stands for a missing value, such as "", "n/a" or -999.
        time_format, decimal: Needed only where a file could be read in two ways.
        time_zone: Such as "America/New_York". Times without an offset are read in it, and others get its clock.
        sheet: The sheet to read, where several in a workbook have the columns.
        pivot: For logs with one value a row: the column that names its variable, and the column of the value.
            The variables then count as columns.
        join: Each file holds some of a site's columns, and they are joined on time. The values in a file of one
            point also go by the file's name. Without keys or a `site` column, all files are one site.
        carry: Columns that are logged only when they change. Each value holds until the next.
        genuine: Values such as -999 that are real, although they look like markers of missing values.
    """
    seasons, paid = as_list(season), [reward] if isinstance(reward, str) else []
    for name in seasons:
        if not isinstance(name, str) or name not in SEASONS:
            raise InputError(f"There is no season {name!r}. {suggestion(str(name), SEASONS)}")
    if state_at not in ("start", "end"):
        raise InputError(f"state_at must be 'start' or 'end', not {state_at!r}.")
    if not paid and not callable(reward):
        raise InputError(f"reward must be a column's name or a function, not {reward!r}.")
    columns = Columns(
        as_list(time), site, as_list(state), action, paid, *map(as_list, (extra, terminated, pivot, carry))
    )
    reader = SiteReader(columns, as_list(missing), as_list(genuine), time_format, time_zone, decimal, sheet, join)
    records = reader.read(files)
    dated = next(iter(records.values())).dated
    if seasons and not dated:
        raise InputError(
            f"A season needs dates, but '{time}' holds numbers. If they are dates, give time_format=excel or unix."
        )
    _scale(records, capacity, as_list(scaled), units_of)
    given = None if step is None else duration(step, dated)
    accounts = {name: Account.of(record) for name, record in records.items()}
    for name, account in accounts.items():
        records[name] = carried(in_order(records[name], account), columns.short(columns.carry), given, time_zone)
        account.rows = len(records[name].rows) + sum(map(len, account.dropped.values()))
    seconds = given or _usual_step(list(records.values()))
    levels = _levels(action_levels, [record.values[columns.short([action])[0]] for record in records.values()])
    builder = _Builder(columns, reward, state_at == "end", seconds, checked("hold", hold, int, 1), levels, seasons)
    built = {name: builder.build(name, record, accounts[name]) for name, record in records.items()}
    sites, times = ({name: parts[index] for name, parts in built.items()} for index in range(2))
    return Logs(sites, accounts, times, dated, None if levels is None else levels.tolist())  # type: ignore[arg-type]


def as_list(value: Any) -> list[Any]:
    return [] if value is None else [value] if np.isscalar(value) else list(value)


def _scale(records: dict[str, Record], capacity: Any, scaled: list[str], units_of: str | None) -> None:
    if capacity is None and not scaled:
        return
    by_column = dict.fromkeys(scaled, capacity) if scaled else capacity
    if not isinstance(by_column, Mapping) or not all(isinstance(sizes, Mapping) for sizes in by_column.values()):
        raise InputError("Give capacity, a size for each site, with scaled, the columns that follow it.")
    for column, given in dict(zip(Columns.short(list(by_column)), by_column.values(), strict=True)).items():
        sizes = {str(site): checked(f"The capacity of {site}", size, float, 1e-300) for site, size in given.items()}
        for site in (*records, *as_list(units_of)):
            if site not in sizes:
                raise InputError(f"capacity has no entry for the site '{site}'. {suggestion(site, sizes)}")
        for site, record in records.items():
            if column not in record.values:
                raise InputError(f"The scaled column '{column}' is not in use. {suggestion(column, record.values)}")
            record.values[column] = record.values[column] * ((1 if units_of is None else sizes[units_of]) / sizes[site])


def _usual_step(records: list[Record]) -> float:
    """The shortest interval that is common. The median would bridge the gaps of a log that is mostly gaps."""
    intervals = np.concatenate([np.diff(record.instants) for record in records])
    if not len(intervals):
        raise InputError("No site has two rows with different times, so there are no transitions.")
    short = np.quantile(intervals, 0.1, method="lower")
    return float(np.median(intervals[(intervals >= short) & (intervals <= (1 + _SLACK) * short)]))


def _levels(wanted: int | Sequence[float] | None, actions: list[np.ndarray]) -> np.ndarray | None:
    if wanted is None:
        return None
    if np.isscalar(wanted):
        count = checked("action_levels", wanted, int, 2, 512)
        shares, pooled = (np.arange(count) + 0.5) / count, np.concatenate(actions)
        known = pooled[~np.isnan(pooled)]
        return np.unique(np.quantile(known, shares, method="nearest")) if len(known) else None
    levels = numbers(wanted, "action_levels")
    if levels.ndim != 1 or not 2 <= len(np.unique(levels)) == len(levels):
        raise InputError(f"action_levels must be a number of levels, or a list of distinct ones, not {wanted}.")
    return np.sort(levels)


@dataclass
class _Builder:
    columns: Columns
    reward: str | Reward
    state_at_end: bool
    step: float
    hold: int
    levels: np.ndarray | None
    seasons: list[str]

    def build(self, site: str, record: Record, account: Account) -> tuple[Transitions, np.ndarray]:
        """The site's transitions, and the (N, 2) times at which each starts and ends."""
        columns, rows = self.columns, self._steps(record, account)
        if not len(rows):
            raise InputError(f"{record.file} gives no transition for the site '{site}'.\n{account}")
        values, periodic = dict(record.values), {}
        for name, period, unit, zero, start in (SEASONS[season] for season in self.seasons):
            if name in values:
                raise InputError(f"The season would take the name of the column '{name}'. Use one or the other.")
            values[name], periodic[name] = (record.clock / unit + zero - start) % period + start, period
        state, acting = [*columns.short(columns.state), *periodic], rows + self.state_at_end
        actions = self._binned(values[columns.short([columns.action])[0]][acting].mean(1), account)
        if isinstance(self.reward, str):
            rewards = values[columns.short([self.reward])[0]][acting]
        else:
            steps = {name: values[name][acting.ravel()] for name in columns.short(columns.of_action)}
            steps |= {name: values[name][rows.ravel()] for name in state}
            steps |= {f"next_{name}": values[name][rows.ravel() + 1] for name in state}
            steps["action"] = actions.repeat(self.hold)
            rewards = self._rewards(self.reward, steps, site, record[acting.ravel()]).reshape(rows.shape)
        first, after, ended = rows[:, 0], rows[:, -1] + 1, self._ended(record)[acting[:, -1]]
        last = ended | (after != np.append(first[1:], -1))
        transitions = Transitions(
            observations=np.stack([values[name][first] for name in state], 1),
            actions=actions,
            rewards=rewards.sum(1),
            next_observations=np.stack([values[name][after] for name in state], 1),
            terminated=ended,
            truncated=last & ~ended,
            episode=np.cumsum(last) - last,
            name=site,
            columns=tuple(state),
            periodic=periodic,
        )
        return transitions, np.c_[record.clock[first], record.clock[after]]

    def _ended(self, record: Record) -> np.ndarray:
        names = self.columns.short(self.columns.terminated)
        return record.values[names[0]] == 1 if names else np.zeros(len(record.rows), bool)

    def _steps(self, record: Record, account: Account) -> np.ndarray:
        """(N, hold) the rows that start the steps of each transition."""
        rows = self._starts(record, account)
        # Runs are cut up from their ends, so that an ending is never among the steps left over.
        closing = np.flatnonzero((np.diff(rows, append=-1) != 1) | self._ended(record)[rows + self.state_at_end])
        run = np.searchsorted(closing, np.arange(len(rows)))
        lengths = np.diff(closing, prepend=-1)
        kept = closing[run] - np.arange(len(rows)) < (lengths - lengths % self.hold)[run]
        account.drop(f"left over from transitions of {self.hold} steps", record.rows[rows[~kept]])
        account.used, account.transitions = int(kept.sum()), int(kept.sum()) // self.hold
        return rows[kept].reshape(-1, self.hold)

    def _starts(self, record: Record, account: Account) -> np.ndarray:
        """The rows that start a step. The others go into the account."""
        columns, steps = self.columns, np.diff(record.instants, append=np.inf) / self.step

        def lacking(names: list[str]) -> np.ndarray:
            return np.any([np.isnan(record.values[name]) for name in columns.short(names)], 0)

        no_state, no_action = lacking(columns.state), lacking(columns.of_action)
        reasons = {
            "at the end of the record": np.isinf(steps),
            "before a gap in time": steps > 1 + _SLACK,
            "less than a step before the next row": steps < 1 - _SLACK,
            # Where a state is the result of its row's action, nothing follows the state that ended an episode.
            "at the end of an episode": self._ended(record) & self.state_at_end,
            "with a missing value": no_state | (no_action & (not self.state_at_end)),
            "before a row with a missing value": np.roll(no_state | (no_action & self.state_at_end), -1),
        }
        kept = np.ones(len(steps), bool)
        for reason, applies in reasons.items():
            account.drop(reason, record.rows[kept & applies])
            kept &= ~applies
        return np.flatnonzero(kept)

    def _binned(self, actions: np.ndarray, account: Account) -> np.ndarray:
        if (levels := self.levels) is None:
            return actions
        if len(levels) > 1:
            low, high = 1.5 * levels[[0, -1]] - 0.5 * levels[[1, -2]]
            account.beyond_levels = int(((actions < low) | (actions > high)).sum())
        return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, actions)]

    def _rewards(self, function: Reward, steps: dict[str, np.ndarray], site: str, acting: Record) -> np.ndarray:
        import pandas as pd

        time = pd.to_datetime(acting.clock.round(3), unit="s") if acting.dated else acting.clock
        frame = pd.DataFrame({"site": site, "time": time} | steps)
        try:
            rewards = np.asarray(function(frame), float)
        except KeyError as error:
            raise InputError(f"The reward function asks for {error}. Its steps have {list(frame.columns)}.") from error
        if rewards.shape != (len(frame),):
            raise InputError(f"The reward function must return {len(frame)} numbers, one a step, not {rewards.shape}.")
        if not (finite := np.isfinite(rewards)).all():
            row = finite.argmin()
            raise InputError(f"The reward function gave {rewards[row]} for {acting.file}, row {acting.rows[row]}.")
        return rewards
