"""The rows of time-series files, gathered by site."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from mftorch.data.records import UNSTATED, Record, stacked
from mftorch.data.table_file import TableFile, column_key
from mftorch.data.tables import matching_files, short_name
from mftorch.data.times import read_times
from mftorch.data.zones import to_utc
from mftorch.errors import InputError, suggestion

Files = Any  # a path, a pattern or a DataFrame; a list of them; or a dict of them by site


@dataclass(frozen=True)
class Columns:
    """The user's names. `{site}` in one stands for the site of each file."""

    time: list[str]
    site: str | None
    state: list[str]
    action: str
    reward: list[str]
    extra: list[str]
    terminated: list[str]
    pivot: list[str]
    carry: list[str]

    def __post_init__(self) -> None:
        names = (*self.time, *self.state, *self.of_action, *self.pivot, *self.carry)
        if not self.state or len(self.time) not in (1, 2) or not all(isinstance(name, str) for name in names):
            raise InputError(
                "action must be the name of a column, state one name or a list of them, and time one name or two: "
                "the date's and the clock's."
            )
        if len(self.pivot) not in (0, 2):
            raise InputError("pivot must be two columns: the one that names each row's variable, and its value's.")
        used = self.short([*self.state, *self.of_action])
        for name in set(self.short(self.carry)) - set(used):
            raise InputError(f"The carried column '{name}' is not in use. {suggestion(name, set(used))}")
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
class SiteReader:
    """The options are those of `read_logs`."""

    columns: Columns
    missing: Sequence[str | float]
    genuine: Sequence[float]
    time_format: str | None
    time_zone: str | None
    decimal: str | None
    sheet: str | None
    join: bool

    def read(self, files: Files) -> dict[str, Record]:
        parts: dict[str, list[Record]] = {}
        for key, source in self._sources(files):
            for site, record in self._records(key, source):
                parts.setdefault(site, []).append(record)
        if len({record.dated for records in parts.values() for record in records}) != 1:
            raise InputError("The logs need at least one file, and their times must be all dates or all numbers.")
        spellings: dict[str, str] = {}
        for site in parts:
            if (other := spellings.setdefault(site.casefold(), site)) != site:
                raise InputError(f"The sites '{other}' and '{site}' differ only in letter case. Spell each in one way.")
        records = {site: stacked(parts[site]) for site in sorted(parts)}
        for site, record in records.items():
            for name in self.columns.short([*self.columns.state, *self.columns.of_action]):
                if name not in record.values:
                    raise InputError(f"{record.file} gives no value of '{name}' for the site '{site}'.")
        return records

    def _sources(self, files: Files) -> Iterator[tuple[str, Any]]:
        """Each table, with the site that it holds unless a column says otherwise."""
        for key, given in files.items() if isinstance(files, Mapping) else [("log" if self.join else None, files)]:
            for source in given if isinstance(given, list | tuple) else [given]:
                if isinstance(source, str | PathLike):
                    yield from (
                        (short_name(path) if key is None else str(key), path) for path in matching_files(Path(source))
                    )
                else:
                    yield "log" if key is None else str(key), source

    def _records(self, key: str, source: Any) -> Iterator[tuple[str, Record]]:
        """A table's rows by site, and under `pivot` by variable too. Its rows of units count with the first."""

        def keys(names: Sequence[str]) -> list[str]:
            return [column_key(name.replace("{site}", key)) for name in names]

        columns, used = self.columns, [*self.columns.state, *self.columns.of_action]
        time, site, pivot = keys(columns.time), keys([columns.site] if columns.site else []), keys(columns.pivot)
        wanted = dict(zip(columns.short(used), keys(used), strict=True))
        required = [*time, *site, *(pivot or ([] if self.join else wanted.values()))]
        table = TableFile(source, required, self.missing, self.decimal, sheet=self.sheet, genuine=self.genuine)
        instants, clock, dated, zoned = read_times(table, time, self.time_format, self.time_zone)
        whole = Record(table.name, dated, zoned, table.frame.index.to_numpy(), instants, clock, {}, {})
        sites = list(_sites(table, site[0])) if site else [(key, np.arange(len(clock)))]
        unused, aside = np.ones(len(clock), bool), {"of units or formats": table.unit_rows}
        series = _variables(table, pivot, wanted) if pivot else [(unused, self._held(table, wanted))]
        for held, names in series:
            unused = unused & ~held
            values = {name: self._values(table, held, name, column) for name, column in names.items()}
            for label, rows in sites:
                if len(own := rows[held[rows]]):
                    yield label, self._placed(replace(whole, values=values, aside=aside)[own], table, time[0])
                    aside = {}
        for label, rows in sites:
            if len(own := rows[unused[rows]]):
                yield label, replace(whole[own[:0]], aside={"of other variables": whole.rows[own]})

    def _held(self, table: TableFile, wanted: dict[str, str]) -> dict[str, str]:
        """The wanted columns that the table has. A file of one point also answers to its own name."""
        held = {name: column for name, column in wanted.items() if column in table.names}
        own = [name for name, column in wanted.items() if table.path and column == column_key(short_name(table.path))]
        spare = [column for column in table.names if column not in table.required]
        points = spare if len(spare) == 1 else [column for column in spare if column.startswith("value")]
        if self.join and len(points) == 1:
            held = dict.fromkeys(own, points[0]) | held
        if not held:
            raise InputError(f"{table.name} has none of the columns {list(wanted.values())}. It has {spare}.")
        return held

    def _values(self, table: TableFile, held: np.ndarray, name: str, column: str) -> np.ndarray:
        if name in self.columns.short(self.columns.carry):
            held = held & table.frame[column].notna().to_numpy()
        part, values = table.only(held), np.full(len(held), UNSTATED)
        flag = name in self.columns.short(self.columns.terminated)
        values[held] = part.flags(column) if flag else part.measurements(column)
        return values

    def _placed(self, record: Record, table: TableFile, time: str) -> Record:
        """One site's series, with its local times placed in the time zone."""
        if self.time_zone is None or record.zoned:
            return record
        instants, skipped = to_utc(record.clock, self.time_zone)
        expected = f"a time that exists in {self.time_zone}. Give no time_zone if the clock ignores summer time"
        if skipped.any():
            table.require(~table.frame.index.isin(record.rows[skipped]), time, expected)
        return replace(record, instants=instants, zoned=True)


def _variables(
    table: TableFile, pivot: list[str], wanted: dict[str, str]
) -> Iterator[tuple[np.ndarray, dict[str, str]]]:
    """Where the rows of each wanted variable are, and the column of its values."""
    variable, value = pivot
    codes, spellings = table.text(variable).factorize()
    labels = np.array([*map(_label, spellings), ""])
    wanted = {name: _label(key) for name, key in wanted.items()}
    if not set(wanted.values()) & set(labels):
        first = next(iter(wanted.values()))
        raise InputError(f"{table.name} has no '{first}' in the column '{variable}'. {suggestion(first, labels[:-1])}")
    return (((labels == label)[codes], {name: value}) for name, label in wanted.items() if label in labels)


def _label(variable: str) -> str:
    return column_key(normalize("NFKC", variable)).rstrip(".")


def _sites(table: TableFile, name: str) -> Iterator[tuple[str, np.ndarray]]:
    labels = table.text(name)
    table.require(labels.notna().to_numpy(), name, "the name of a site")
    spelled, spellings = labels.factorize()
    codes, sites = spellings.str.normalize("NFC").factorize()
    codes = codes[spelled]
    return zip(sites, np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1]), strict=True)
