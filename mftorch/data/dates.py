"""Dates and times that are written as text, in whichever one reading fits them all."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np

from mftorch.data.zones import offset, seconds
from mftorch.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

DAY = 86_400.0
type Require = Callable[[np.ndarray, str], None]  # names the first cell that is not valid, and what was expected

_OFFSET = r"(Z|[-+]\d\d:?\d\d)$"
_NO_COLONS = r"^(\d{8}[ T]?|[\d/.-]{8,10}[ T])(\d\d)(\d\d)(\d\d(?:\.\d+)?)?($|[ Z+-])"
# No library reads 24:00, or a million distinct times quickly. A log has few dates, so only those go to a parser.
_PARTS = (
    r"(?s)^(?P<date>.*?)(?:[ T,_]+(?P<hour>\d\d?):(?P<minute>[0-5]\d):?(?P<second>[0-5]\d(?:\.\d+)?)?"
    r"\pZ*(?:(?P<half>[AaPp])\.?[Mm]\.?)?\pZ*(?P<zone>[A-Za-z]*(?:[-+][\d:]+)?))?$"
)


def read_dates(
    text: "pd.Series", form: str | None, zone: str | None, require: Require
) -> tuple[np.ndarray, np.ndarray]:
    """(N,) the seconds since 1970 that the cells show, and their offsets from UTC: all NaN if they have none.

    The strftime format `form` may describe the dates alone.
    """
    import pandas as pd
    import pyarrow as pa
    from pyarrow import compute

    cells = pa.array(text.str.replace(_NO_COLONS, r"\1 \2:\3:\4\5", regex=True), pa.large_string())
    parts = pa.table(pa.chunked_array([compute.extract_regex(cells, _PARTS)]))
    parts = parts.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"), use_threads=False)
    codes, distinct = parts["date"].factorize()
    dates, time = pd.Series(distinct).str.strip(), _time_of_day(parts)
    readings = _readings(dates) if form is None else {form: _parsed(dates, re.split("[ T,_]*%[HI]", form)[0])}
    readings = {name: days[codes] + time for name, days in readings.items()}
    best = min(readings, key=lambda name: np.isnan(readings[name]).sum())
    clock, (marks, labels) = readings[best], parts["zone"].factorize()
    offsets = np.array([offset(label.upper(), zone) for label in labels], float)[marks]
    if form is not None and np.isnan(clock).any():
        whole = _parsed(text.str.replace(_OFFSET, "", regex=True) if "%z" in form else text, form.removesuffix("%z"))
        if np.isnan(whole).sum() < np.isnan(clock).sum():
            clock, offsets = whole, whole - _parsed(text, form) if "%z" in form else offsets
    advice = "a date and time like the others. See time_format, and time=[date, clock] for two columns"
    require(~np.isnan(clock), advice if form is None else f"a time in the form '{form}'")
    for name, other in readings.items():
        if name != best and not np.isnan(other).any():
            require(other == clock, f"one reading, but it fits both. Give time_format='{best}' or time_format='{name}'")
    if any(labels) or not np.isnan(offsets).all():
        require((parts["zone"] == "").to_numpy(bool) | ~np.isnan(offsets), "a known zone. Give time_zone")
        require(~np.isnan(offsets), "an offset from UTC, as other rows have")
    if "%y" in form if form else not dates.str.contains(r"\d{4}").all():
        clock = _in_the_past(clock, require)
    return clock, offsets


def _time_of_day(parts: "pd.DataFrame") -> np.ndarray:
    """(N,) seconds, up to the next midnight. Spreadsheets drop a time of 0:00."""
    hour, minute, second = (
        ("0" + parts[name]).astype("float64[pyarrow]").to_numpy(float) for name in ("hour", "minute", "second")
    )
    halves, later = (parts["half"] != "").to_numpy(bool), parts["half"].isin(["P", "p"]).to_numpy(bool)
    time = 3600 * np.where(halves, hour % 12 + 12 * later, hour) + 60 * minute + second
    return np.where((time > DAY) | (halves & (hour > 12)), np.nan, time)


def _readings(dates: "pd.Series") -> dict[str, np.ndarray]:
    """The dates under each order of day, month and year that the first one allows, by the format of that order."""
    first = next(iter(dates), "")
    if re.match(r"\d{4}(-\d\d|\d{4}|$)|$", first):
        # An offset after an hour without minutes would move the clock to UTC.
        return {"ISO8601": _parsed(dates.mask(dates.str.contains(r"[T ].*[-+Z]")), "ISO8601")}
    if re.match(r"\D*\d{4}", first):
        orders = ["ymd"]
    else:
        orders = ["dmy"] if re.search(r"[.A-Za-z]", first) else ["dmy", "mdy", "ymd"]
    count = len(re.findall(r"\d+", first))
    orders = [order for order in orders if _date(first, order, count)] or orders[:1]
    return {_format(first, order): seconds([_date(date, order, count) for date in dates.tolist()]) for order in orders}


def _date(text: str, order: str, count: int) -> datetime | None:
    """The date, if it has `count` numbers in this order. Left to itself, dateutil tries the other orders too."""
    from dateutil.parser import parse

    numbers = re.findall(r"\d+", text)
    with suppress(ValueError, OverflowError):
        date = parse(text, default=datetime.min, dayfirst=order == "dmy", yearfirst=order == "ymd", ignoretz=True)
        leading = {"d": date.day, "m": date.month, "y": date.year % 100}[order[0]]
        if 0 < len(numbers) == count <= 3 and int(numbers[0]) % 100 == leading and date.year > 999:
            return date
    return None


def _format(date: str, order: str) -> str:
    fields = iter(order)
    return re.sub(r"\d+", lambda number: "%" + next(fields, "").replace("y", "yY"[len(number[0]) > 2]), date)


def _parsed(text: "pd.Series", form: str) -> np.ndarray:
    import pandas as pd

    # Whatever the format, pandas reads these two words as the present moment.
    text = text.mask(text.isin(["now", "today"]))
    try:
        return seconds(pd.to_datetime(text, format=form, errors="coerce", utc=True, cache=False))
    except (ValueError, re.error) as error:
        raise InputError(f"Cannot use time_format={form!r}: {error}") from None


def _in_the_past(clock: np.ndarray, require: Require) -> np.ndarray:
    """Years of two digits are the latest that end by next year, since a log records what has happened."""
    import pandas as pd

    days, latest = pd.DatetimeIndex((clock // DAY).astype("datetime64[D]")), datetime.now().year + 1
    if (days.year == latest).any():
        require(days.year != latest + 1, "a year of four digits, since this one could lie in either century")
    return np.where(days.year > latest, seconds(days - pd.DateOffset(years=100)) + clock % DAY, clock)
