"""A table's time column as numbers, and the durations and periods that are compared with it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mftorch.data.dates import DAY, read_dates
from mftorch.data.table_file import TableFile
from mftorch.data.zones import local_clock, seconds
from mftorch.errors import InputError
from mftorch.settings import checked

_COUNTS = {"unix": (1.0, 0.0), "unix_ms": (1e-3, 0.0), "excel": (DAY, -25_569 * DAY)}  # seconds a unit, and at zero


class Times(NamedTuple):
    """(N,) seconds since 1970 for dates, and otherwise the column's own numbers. NaN where they are not known."""

    instants: np.ndarray  # for order and gaps
    clock: np.ndarray  # as the local calendar shows them
    dated: bool
    zoned: bool = False  # whether the instants are known to be in UTC


def read_times(table: TableFile, names: Sequence[str], spelling: str | None, zone: str | None) -> Times:
    """The times in one column, or in a column of dates and one of clock times.

    `spelling` is a strftime format, or `unix`, `unix_ms` or `excel` for dates that are stored as numbers. In a
    `zone`, times that have an offset get its clock; `zones.to_utc` finds the instants of the others.
    """
    times = _written(table, names, spelling, zone)
    if zone is not None and not times.dated:
        raise InputError(f"A time_zone needs dates, but '{names[0]}' holds numbers. Give time_format=excel or unix.")
    return times._replace(clock=local_clock(times.instants, zone)) if zone and times.zoned else times


def _written(table: TableFile, names: Sequence[str], spelling: str | None, zone: str | None) -> Times:
    import pandas as pd

    name, cells = names[0], table.frame[names[0]]
    if len(names) == 1 and cells.dtype.kind == "M":
        if isinstance(cells.dtype, pd.ArrowDtype):
            cells = cells.array.__arrow_array__().to_pandas(date_as_object=False).set_axis(cells.index)
        table.require(cells.notna().to_numpy() | table.absent(name), name, "a time")
        return Times(seconds(pd.to_datetime(cells, utc=True)), seconds(cells), True, cells.dt.tz is not None)
    if len(names) == 1 and spelling in _COUNTS:
        unit, zero = _COUNTS[spelling]
        counts = table.numbers([name])[:, 0] * unit + zero
        table.require(~(np.abs(counts) > 1e11), name, f"a date in the form '{spelling}'")
        return Times(counts, counts, True, spelling != "excel")
    cells = table.text(name)
    if len(names) == 2:
        hours = table.text(names[1]).str.replace(r"^(\d+)\.0$", r"\1", regex=True)
        # Whole numbers are hours, unless some show that they are hours and minutes, as 130 does.
        hours = (
            hours.str.zfill(4)
            if hours.str.fullmatch(r"\d{3,4}").any()
            else hours.str.replace(r"^(\d+)$", r"\1:00", regex=True)
        )
        cells = cells.str.replace(r"[ T]00:00(:00)?$", "", regex=True) + " " + hours
    codes, distinct = cells.factorize()
    text = pd.Series(distinct)
    compact = text.str.fullmatch(r"(?:1[89]|2[01])\d\d[01]\d[0-3]\d(?:\d{4}|\d{6})?").all()
    if spelling is None and not compact and text.str.fullmatch(r"-?\d+(?:[.,]\d*)?(?:[eE][-+]?\d+)?").mean() > 0.5:
        counts = table.numbers([name])[:, 0]
        return Times(counts, counts, False)

    def require(valid: np.ndarray, expected: str) -> None:
        table.require(np.append(valid, True)[codes], name, expected, cells)

    clock, offsets = (np.append(values, np.nan)[codes] for values in read_dates(text, spelling, zone, require))
    return Times(clock - np.nan_to_num(offsets), clock, True, not np.isnan(offsets).all())


def duration(step: float | str, dated: bool) -> float:
    """`step` in the units of Times."""
    import pandas as pd

    if not dated:
        return checked("step", step, float, 1e-300)
    try:
        length = pd.Timedelta(step).total_seconds() if isinstance(step, str) else 0.0
    except ValueError:
        length = 0.0
    if not length > 0:
        raise InputError(f"With dates, step must be a duration such as '1D', '30D' or '15min', not {step!r}.")
    return length


def period_rows(clock: np.ndarray, period: Sequence[Any], dated: bool) -> np.ndarray:
    """Where `clock` lies from the period's first time to its last. A last time of 2002-09 includes that month."""
    import pandas as pd

    if isinstance(period, str) or not hasattr(period, "__len__") or len(period) != 2:
        raise InputError(f"A period is a first and a last time, such as [2001-10-01, 2003-09-30], not {period!r}.")
    inside = np.ones(clock.shape, bool)
    for edge, last in zip(period, (False, True), strict=True):
        if edge is None:
            continue
        if not dated:
            limit = checked("Each end of the period", edge, float, -np.inf)
        else:
            try:
                if not re.match(r"\d{4}(-|$)", str(edge)):
                    raise ValueError("write it as year-month-day")
                # The next period's start, because a float would round this one's last instant up to it.
                limit = (pd.Period(str(edge)) + int(last)).start_time.timestamp()
            except ValueError as error:
                raise InputError(f"Cannot read the time {edge!r}: {error}.") from None
        inside &= clock >= limit if not last else clock < limit if dated else clock <= limit
    return inside
