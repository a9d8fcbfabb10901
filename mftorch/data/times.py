"""A table's time column, in whichever one spelling fits all of its cells."""

import re
from collections.abc import Sequence
from datetime import datetime
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mftorch.data.table_file import TableFile
from mftorch.errors import InputError
from mftorch.settings import checked

if TYPE_CHECKING:
    import pandas as pd

DAY = 86_400.0
_COUNTS = {"unix": (1.0, 0.0), "unix_ms": (1e-3, 0.0), "excel": (DAY, -25_569 * DAY)}  # seconds a unit, and at zero
_OFFSET = r"(:\d\d(?:\.\d+)?) ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$"
_ORDERS = ("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d/%b/%Y", "%d/%B/%Y", "%b/%d/%Y", "%B/%d/%Y")
_DATES = [
    *(order.replace("/", mark).replace("%Y", year) for order, mark, year in product(_ORDERS, "/- ", ("%Y", "%y"))),
    *("%d.%m.%Y", "%d.%m.%y", "%Y.%m.%d", "%b %d, %Y", "%B %d, %Y", "%b %Y", "%B %Y", "%m/%Y"),
]
_CLOCKS = [
    *(gap + clock for gap, clock in product(" T", ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%H:%M:%S%z"))),
    *("", " %I:%M %p", " %I:%M:%S %p"),
]


class Times(NamedTuple):
    """(N,) seconds since 1970 for dates, and otherwise the column's own numbers. NaN where declared missing."""

    instants: np.ndarray  # for order and gaps
    clock: np.ndarray  # as the local calendar shows them
    dated: bool


def read_times(table: TableFile, name: str, spelling: str | None = None) -> Times:
    """`spelling` is a strftime format, or `unix`, `unix_ms` or `excel` for dates that are stored as numbers."""
    import pandas as pd

    cells = table.frame[name]
    if cells.dtype.kind == "M":
        if isinstance(cells.dtype, pd.ArrowDtype):
            cells = cells.array.__arrow_array__().to_pandas(date_as_object=False).set_axis(cells.index)
        table.require(cells.notna().to_numpy() | table.absent(name), name, "a time")
        return Times(_seconds(pd.to_datetime(cells, utc=True)), _seconds(cells.dt.tz_localize(None)), True)
    if spelling in _COUNTS:
        unit, zero = _COUNTS[spelling]
        seconds = table.numbers([name])[:, 0] * unit + zero
        table.require(~(np.abs(seconds) > 1e11), name, f"a date in the form '{spelling}'")
        return Times(seconds, seconds, True)
    codes, distinct = table.text(name).factorize()
    text = pd.Series(distinct)
    compact = text.str.fullmatch(r"(?:1[89]|2[01])\d\d[01]\d[0-3]\d(?:\d{4}|\d{6})?").all()
    if spelling is None and not compact and text.str.fullmatch(r"-?\d+(?:[.,]\d*)?(?:[eE][-+]?\d+)?").mean() > 0.5:
        counts = table.numbers([name])[:, 0]
        return Times(counts, counts, False)

    def rows(values: np.ndarray) -> np.ndarray:
        return np.append(values, np.nan)[codes]

    if spelling is None and compact and len(text):
        spelling = "%Y%m%d%H%M%S"[: len(text[0]) - 2]
    readings = {form: _parse(text, form) for form in ([spelling] if spelling else _candidates(text))}
    best = min(readings, key=lambda form: np.isnan(readings[form]).sum())
    instants = rows(readings[best])
    table.require(~np.isnan(instants) | (codes < 0), name, f"a time like the others ({best}); see time_format")
    for form, other in readings.items():
        if not np.isnan(other).any():
            advice = f"one reading, but it fits both. Give time_format='{best}' or time_format='{form}'"
            table.require((rows(other) == instants) | (codes < 0), name, advice)
    zoned = text.str.contains(_OFFSET.replace("(:", "(?::", 1)).to_numpy(bool)
    if not zoned.any():
        return Times(instants, instants, True)
    table.require(rows(zoned) != 0, name, "an offset from UTC, as other rows have")
    return Times(instants, rows(_parse(text.str.replace(_OFFSET, r"\1", regex=True), best.removesuffix("%z"))), True)


def _candidates(text: "pd.Series") -> list[str]:
    """The formats that fit the first cell. Spreadsheets drop a time of midnight, which ISO 8601 allows too."""

    def fits(form: str) -> bool:
        try:
            return datetime.strptime(text[0], form).year > 999
        except ValueError:
            return False

    if not len(text) or text[:1].str.match(r"\d{4}-\d\d").all():
        return ["ISO8601"]
    return [form for form in map("".join, product(_DATES, _CLOCKS)) if fits(form)] or ["ISO8601"]


def _parse(text: "pd.Series", form: str) -> np.ndarray:
    import pandas as pd

    # Whatever the format, pandas reads these two words as the present moment.
    text = text.mask(text.isin(["now", "today"]))
    try:
        return _seconds(pd.to_datetime(text, format=form, errors="coerce", utc=True, cache=False))
    except ValueError as error:
        raise InputError(f"Cannot use time_format={form!r}: {error}") from None


def _seconds(times: "pd.Series") -> np.ndarray:
    return (times.dt.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def duration(step: float | str, dated: bool) -> float:
    """`step` in the units of Times."""
    import pandas as pd

    if not dated:
        return checked("step", step, float, 1e-300)
    try:
        seconds = pd.Timedelta(step).total_seconds() if isinstance(step, str) else 0.0
    except ValueError:
        seconds = 0.0
    if not seconds > 0:
        raise InputError(f"With dates, step must be a duration such as '1D', '30D' or '15min', not {step!r}.")
    return seconds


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
