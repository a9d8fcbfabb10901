"""One site's rows, brought to one row for each point in time, and the account of what became of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mftorch.data.zones import local_clock
from mftorch.errors import InputError

UNSTATED = np.inf  # in a row that says nothing of a column. NaN says that the value is not known.
_MOST_STEPS = 5_000_000


@dataclass(frozen=True)
class Record:
    """N rows of one site. Missing values are NaN."""

    file: str
    dated: bool
    zoned: bool
    rows: np.ndarray  # their numbers in the file
    instants: np.ndarray
    clock: np.ndarray
    values: dict[str, np.ndarray]
    aside: dict[str, np.ndarray]  # the numbers of further rows that hold no data, under each reason

    def __getitem__(self, rows: np.ndarray) -> Record:
        values = {name: column[rows] for name, column in self.values.items()}
        return replace(self, rows=self.rows[rows], instants=self.instants[rows], clock=self.clock[rows], values=values)


@dataclass
class Account:
    """What became of a site's rows. Each one is either used or dropped for one reason."""

    rows: int
    used: int = 0
    transitions: int = 0
    dropped: dict[str, np.ndarray] = field(default_factory=dict)  # the row numbers under each reason
    beyond_levels: int = 0  # actions that lie more than half a spacing outside the outermost levels
    read: int = 0  # the rows of the files, before they were joined on time

    @classmethod
    def of(cls, record: Record) -> Account:
        rows = len(record.rows) + sum(map(len, record.aside.values()))
        return cls(rows, dropped={reason: rows for reason, rows in record.aside.items() if len(rows)}, read=rows)

    def drop(self, reason: str, rows: np.ndarray) -> None:
        if len(rows):
            self.dropped[reason] = rows

    def __str__(self) -> str:
        lines = [f"{self.used:,} of {self.rows:,} rows give {self.transitions:,} transitions"]
        if self.read not in (0, self.rows):
            lines.append(f"  these rows were put together by time from {self.read:,} logged rows")
        for reason, rows in self.dropped.items():
            shown = ", ".join(map(str, np.sort(rows)[:5])) + (", ..." if len(rows) > 5 else "")
            lines.append(f"  dropped {len(rows):,} {reason} (row{'s' * (len(rows) > 1)} {shown})")
        if self.beyond_levels:
            lines.append(f"  {self.beyond_levels:,} actions lie well outside the levels, and count as the nearest")
        return "\n".join(lines)


def stacked(parts: Sequence[Record]) -> Record:
    """One site's rows from several files or variables, such as a file a year or a file a sensor."""
    file = " and ".join(dict.fromkeys(part.file for part in parts))
    if len({part.zoned for part in parts if len(part.rows)}) > 1:
        raise InputError(f"Of {file}, only some give their times' offset from UTC. Give the others' time_zone.")
    rows, instants, clock = (np.concatenate([vars(p)[name] for p in parts]) for name in ("rows", "instants", "clock"))
    values = {
        name: np.concatenate([part.values.get(name, np.full(len(part.rows), UNSTATED)) for part in parts])
        for name in dict.fromkeys(name for part in parts for name in part.values)
    }
    aside = {
        reason: np.concatenate([part.aside[reason] for part in parts if reason in part.aside])
        for reason in dict.fromkeys(reason for part in parts for reason in part.aside)
    }
    return replace(parts[0], file=file, rows=rows, instants=instants, clock=clock, values=values, aside=aside)


def in_order(record: Record, account: Account) -> Record:
    """One row for each time, in their order, with all that the rows of that time state."""
    timeless = np.isnan(record.instants)
    account.drop("without a time", record.rows[np.isnan(record.clock)])
    account.drop("in an hour that the clocks show twice", record.rows[timeless & ~np.isnan(record.clock)])
    record = record[np.argsort(record.instants, kind="stable")[: (~timeless).sum()]]
    first = np.diff(record.instants, prepend=-np.inf) != 0
    merged, moments, adds = record[first], first.cumsum() - 1, first.copy()
    for name, values in record.values.items():
        stated = np.flatnonzero(values != UNSTATED)
        again = np.flatnonzero(np.diff(moments[stated]) == 0) + 1
        differs = ~np.isclose(values[stated[again]], values[stated[again - 1]], rtol=0, atol=0, equal_nan=True)
        if differs.any():
            one, other = record.rows[stated[again[differs.argmax()] - np.array([1, 0])]]
            raise InputError(
                f"{record.file}, rows {one} and {other}, have the same time but differ in '{name}'. Keep one of them, "
                "name the column that tells sites apart, give time_zone if the clocks went back, or give "
                "time=[date, clock] if these are two columns."
            )
        merged.values[name][moments[stated]] = values[stated]
        adds[np.delete(stated, again)] = True
    account.drop("repeating another row", record.rows[~adds])
    return merged


def carried(record: Record, names: Sequence[str], step: float | None, zone: str | None) -> Record:
    """The record in which each value of the named columns holds until the next, and no value is unstated.

    A row that only notes such a change is left out. If all columns are carried, there is one row a `step`.
    """
    values, changes = {}, np.any([record.values[name] != UNSTATED for name in names], 0)
    for name, column in record.values.items():
        if name in names:
            column = column[np.maximum.accumulate(np.where(column != UNSTATED, np.arange(len(column)), 0))]
        values[name] = np.where(column != UNSTATED, column, np.nan)
    record = replace(record, values=values)
    if not names or not len(record.rows):
        return record
    if sampled := [~np.isnan(column) for name, column in values.items() if name not in names]:
        return record[np.any(sampled, 0) | ~changes]
    if step is None:
        return record
    start = record.instants[0] + -record.clock[0] % step
    if (count := (record.instants[-1] - start) // step + 1) > _MOST_STEPS:
        raise InputError(f"{record.file} would give {count:,.0f} steps, and the limit is {_MOST_STEPS:,}. Raise step.")
    instants = start + step * np.arange(count)
    record = record[np.searchsorted(record.instants, instants + 1e-6 * step) - 1]
    clock = local_clock(instants, zone) if zone else record.clock - record.instants + instants
    return replace(record, instants=instants, clock=clock)
