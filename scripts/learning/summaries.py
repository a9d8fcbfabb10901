"""The learning benchmark's figures: paired tests, and medians and ratios of step counts that a cap may have cut."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

import numpy as np

from mftorch.estimators.bootstrap import bootstrap_mean
from mftorch.estimators.intervals import Interval

type BySeed = dict[int, float]


def number(value: float) -> str:
    size = abs(value)
    return f"{value:,.{0 if size >= 100 else 2 if size >= 1 else 3}f}"


def mean(values: BySeed) -> Interval | None:
    return bootstrap_mean(np.array(list(values.values()))) if values else None


def difference(first: BySeed, second: BySeed, scale: float = 1.0) -> Interval | None:
    """The mean of `first` minus `second` over the seeds that both have, in units of `scale`."""
    return mean({seed: (value - second[seed]) / scale for seed, value in first.items() if seed in second})


def shown(interval: Interval | None, percent: bool = False) -> str:
    if interval is None:
        return "not run"
    estimate, low, high = (f"{value:+.1%}" if percent else number(value) for value in interval)
    return f"{estimate} [{low}, {high}]" if np.isfinite(interval.low) else estimate


class Bounds(NamedTuple):
    """A quantity that is known only to lie from `low` to `high`."""

    low: float
    high: float

    def __truediv__(self, other: Bounds) -> Bounds:
        return Bounds(_ratio(self.low, other.high), _ratio(self.high, other.low))

    def __format__(self, form: str) -> str:
        low, high = format(self.low, form), format(self.high, form)
        if self.low == self.high:
            return "infinite" if self.low == inf else low
        if self.high == inf:
            return f"> {low}" if self.low else "unknown"
        return f"{low} to {high}" if self.low else f"< {high}"


def _ratio(ours: float, theirs: float) -> float:
    """Two learners that both need no step are equal."""
    if ours == theirs == 0:
        return 1.0
    return ours / theirs if theirs else inf


def median(values: Iterable[Bounds]) -> Bounds | None:
    listed = list(values)
    return Bounds(*map(float, np.median(listed, axis=0))) if listed else None


def median_steps(runs: Iterable[tuple[int, bool]]) -> Bounds | None:
    """`runs` are each the steps spent and whether they reached the bar. One that did not would have needed more."""
    return median(Bounds(steps, steps if passed else inf) for steps, passed in runs)
