"""The rows of time-series files, gathered by site."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from mftorch.data.table_file import TableFile, column_key
from mftorch.data.tables import matching_files, short_name
from mftorch.data.times import read_times
from mftorch.errors import InputError

Files = Any  # a path, a pattern or a DataFrame; a list of them; or a dict of them by site


@dataclass(frozen=True)
class Columns:
    """The user's names. `{site}` in one stands for the site of each file."""

    time: str
    site: str | None
    state: list[str]
    action: str
    reward: list[str]
    extra: list[str]
    terminated: list[str]

    def __post_init__(self) -> None:
        if not self.state or not all(isinstance(name, str) for name in (self.time, *self.state, *self.of_action)):
            raise InputError("time and action must each be the name of a column, and state one name or a list of them.")
        if self.short([self.action])[0] in (state := self.short(self.state)) or len(set(state)) < len(state):
            raise InputError(f"The state's columns {state} and the action's must all be different.")

    @property
    def of_action(self) -> list[str]:
        """The columns that are read from the action's row."""
        return [self.action, *self.reward, *self.extra, *self.terminated]

    @staticmethod
    def short(names: Sequence[str]) -> list[str]:
        """What the columns are called once they are read."""
        return [column_key(name.replace("{site}", "")).strip("_") for name in names]


@dataclass(frozen=True)
class Record:
    """N rows of one site. Missing values are NaN."""

    file: str
    dated: bool
    rows: np.ndarray  # their numbers in the file
    instants: np.ndarray
    clock: np.ndarray
    values: dict[str, np.ndarray]

    def __getitem__(self, rows: np.ndarray) -> "Record":
        values = {name: column[rows] for name, column in self.values.items()}
        return replace(self, rows=self.rows[rows], instants=self.instants[rows], clock=self.clock[rows], values=values)


def read_sites(
    files: Files, columns: Columns, missing: Sequence[str | float], time_format: str | None, decimal: str | None
) -> dict[str, Record]:
    parts: dict[str, list[Record]] = {}
    for key, source in _sources(files):
        used = [columns.time, *columns.state, *columns.of_action, *filter(None, [columns.site])]
        keys = {name: column_key(name.replace("{site}", key)) for name in used}
        table = TableFile(source, list(keys.values()), missing, decimal)
        instants, clock, dated = read_times(table, keys[columns.time], time_format)
        values = {
            columns.short([name])[0]: (
                table.flags(keys[name]) if name in columns.terminated else table.numbers([keys[name]])[:, 0]
            )
            for name in (*columns.state, *columns.of_action)
        }
        record = Record(table.name, dated, table.frame.index.to_numpy(), instants, clock, values)
        for site, rows in _sites(table, keys[columns.site]) if columns.site else [(key, np.arange(len(clock)))]:
            parts.setdefault(site, []).append(record[rows])
    if len({record.dated for records in parts.values() for record in records}) != 1:
        raise InputError("The logs need at least one file, and their times must be all dates or all numbers.")
    spellings: dict[str, str] = {}
    for site in parts:
        if (other := spellings.setdefault(site.casefold(), site)) != site:
            raise InputError(f"The sites '{other}' and '{site}' differ only in letter case. Spell each in one way.")
    return {site: _joined(parts[site]) for site in sorted(parts)}


def _sources(files: Files) -> Iterator[tuple[str, Any]]:
    """Each table, with the site that it holds unless a column says otherwise."""
    for key, given in files.items() if isinstance(files, Mapping) else [(None, files)]:
        for source in given if isinstance(given, list | tuple) else [given]:
            if isinstance(source, str | PathLike):
                yield from (
                    (short_name(path) if key is None else str(key), path) for path in matching_files(Path(source))
                )
            else:
                yield "log" if key is None else str(key), source


def _sites(table: TableFile, name: str) -> Iterator[tuple[str, np.ndarray]]:
    labels = table.text(name)
    table.require(labels.notna().to_numpy(), name, "the name of a site")
    spelled, spellings = labels.factorize()
    codes, sites = spellings.str.normalize("NFC").factorize()
    codes = codes[spelled]
    return zip(sites, np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1]), strict=True)


def _joined(records: list[Record]) -> Record:
    """One site's rows from several files, such as one a year."""
    rows, instants, clock = (
        np.concatenate([getattr(r, name) for r in records]) for name in ("rows", "instants", "clock")
    )
    values = {name: np.concatenate([r.values[name] for r in records]) for name in records[0].values}
    return Record(" and ".join(dict.fromkeys(r.file for r in records)), records[0].dated, rows, instants, clock, values)
