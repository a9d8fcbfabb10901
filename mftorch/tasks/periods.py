"""The years, or shorter periods, by which held-out logs are scored."""

from typing import NamedTuple

import numpy as np

from mftorch.data.dates import DAY

# Each unit's length in months or days, and how many make it the unit. Shorter ones are less independent of each other,
# so two years are preferred to 24 months.
_UNITS = {"year": ("M", 12, 2), "month": ("M", 1, 5), "week": ("D", 7, 5), "day": ("D", 1, 5)}
_PARTS = 10  # of logs that have no dates, or span only a few days
_WHOLE = 0.8  # a period is scored if this share of it has rows


class Periods(NamedTuple):
    unit: str
    edges: np.ndarray  # (P + 1,) times
    labels: list[str]  # when each starts

    @classmethod
    def of(cls, times: np.ndarray, origin: float, dated: bool) -> Periods:
        """For rows with these (N, 2) times. Years start in the month of `origin`, so that water years stay whole."""
        for unit, (kind, size, least) in _UNITS.items() if dated else ():
            first, last, zero = (
                np.array([times.min(), times.max(), origin]).astype("datetime64[s]").astype(f"datetime64[{kind}]")
            )
            since = np.arange((first - zero).astype(int) // size * size, (last - zero).astype(int) + size + 1, size)
            starts = zero + since.astype(f"timedelta64[{kind}]")
            periods = cls(unit, starts.astype("datetime64[D]").astype(float) * DAY, list(map(str, starts[:-1])))
            if periods.whole(times).sum() >= least:
                return periods
        edges = np.unique(np.r_[times[np.arange(_PARTS) * len(times) // _PARTS, 0], times.max()])
        labels = [str(np.datetime64(int(edge), "s")) if dated else f"{edge:g}" for edge in edges[:-1]]
        return cls("period", edges, labels)

    def number(self, times: np.ndarray) -> np.ndarray:
        """(N,) the period of each row."""
        return np.searchsorted(self.edges[1:-1], times.mean(1), side="right")

    def covered(self, times: np.ndarray) -> np.ndarray:
        """(P,) the share of each period that these rows span."""
        return np.bincount(self.number(times), times[:, 1] - times[:, 0], len(self.labels)) / np.diff(self.edges)

    def whole(self, times: np.ndarray) -> np.ndarray:
        return self.covered(times) >= _WHOLE


def overlaps(times: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(N,) whether the middle of each of the (N, 2) spans lies within one of the `others`, which are in order."""
    middles = times.mean(1)
    return middles < np.r_[-np.inf, others[:, 1]][np.searchsorted(others[:, 0], middles, side="right")]
