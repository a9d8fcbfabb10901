"""Time zones. Times are seconds since 1970: instants in UTC, and a clock in local time."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from mftorch.errors import InputError, suggestion

# Names such as CST and IST stand for several offsets. These zones say which is meant, unless the user names another.
_USUAL = (
    *("UTC", "Pacific/Honolulu", "Pacific/Auckland", "Asia/Tokyo"),
    *(f"America/{city}" for city in ("Anchorage", "Los_Angeles", "Denver", "Chicago", "New_York", "Halifax")),
    *(f"Europe/{city}" for city in ("London", "Lisbon", "Berlin", "Athens")),
    *(f"Australia/{city}" for city in ("Perth", "Adelaide", "Sydney")),
)
_NIGHT = 3 * 3600.0  # the rows this near to a repeated hour show in which order it was written


def offset(label: str, zone: str | None) -> float:
    """The seconds by which a time that ends in `label`, such as Z, +02:00 or EDT, is ahead of UTC, or else NaN."""
    if written := re.fullmatch(r"(?:UTC|GMT)?([-+])(\d\d?):?([0-5]\d)?", label):
        ahead = 3600 * int(written[2]) + 60 * int(written[3] or 0)
        return np.nan if ahead > 14 * 3600 else -ahead if written[1] == "-" else ahead
    for name in (*([] if zone is None else [zone]), *_USUAL) if label else ():
        for moment in (datetime(2020, month, 1, tzinfo=_zone(name)) for month in (1, 7)):
            if moment.tzname() == {"Z": "UTC"}.get(label, label):
                return (moment.replace(tzinfo=_zone("UTC")) - moment).total_seconds()
    return np.nan


def seconds(times: Any) -> np.ndarray:
    """What the clock shows at pandas' times, and NaN for NaT."""
    import pandas as pd

    return (pd.DatetimeIndex(times).tz_localize(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def local_clock(instants: np.ndarray, zone: str) -> np.ndarray:
    return instants + (seconds(_whole(instants).tz_localize("UTC").tz_convert(_zone(zone))) - np.floor(instants))


def to_utc(clock: np.ndarray, zone: str) -> tuple[np.ndarray, np.ndarray]:
    """The instants of one series in the order of its file, and where its clock shows a time that the zone skips.

    When the clocks go back, the order of the rows tells the two hours apart. Where it does not, the instant is NaN.
    """

    def placed(rows: Any, ambiguous: Any) -> np.ndarray:
        local = _whole(clock[rows]).tz_localize(_zone(zone), ambiguous, nonexistent="NaT")
        return seconds(local.tz_convert("UTC")) + clock[rows] % 1

    instants = placed(slice(None), "NaT")
    unsure = np.flatnonzero(np.isnan(instants) & ~np.isnan(clock))
    summer, winter = (placed(unsure, np.full(len(unsure), choice)) for choice in (True, False))
    twice = np.sort(clock[unsure[~np.isnan(summer)]])
    for night in twice[np.diff(twice, prepend=-np.inf) > _NIGHT]:
        rows = np.flatnonzero(np.abs(clock - night) <= _NIGHT)
        rows = rows[::-1] if clock[rows[0]] > clock[rows[-1]] else rows
        inside = np.isin(rows, unsure)
        places = np.searchsorted(unsure, rows[inside])
        back = (np.diff(clock[rows[inside]], prepend=-np.inf) <= 0).cumsum()
        found = instants[rows]
        found[inside] = np.where(back, winter[places], summer[places])
        if back[-1] == 1 and (np.diff(found) >= 0).all():
            instants[rows] = found
    return instants, np.isin(np.arange(len(clock)), unsure[np.isnan(summer)])


def _whole(times: np.ndarray) -> Any:
    import pandas as pd

    return pd.DatetimeIndex(np.floor(times).astype("datetime64[s]"))


def _zone(name: str) -> ZoneInfo:
    with suppress(KeyError, ValueError, TypeError, OSError):
        return ZoneInfo(name)
    known = available_timezones()
    advice = suggestion(str(name), known)
    raise InputError(
        f"There is no time zone {name!r}. " + (advice if len(advice) < 100 else "Give one such as 'America/New_York'.")
    )
