"""Splitting a budget between an expensive system and a simulator that serves as its control variate."""

import math
from typing import NamedTuple


class Allocation(NamedTuple):
    high: int  # expensive runs
    low: int  # simulator runs, the paired ones included
    saving: float  # how many times less variance than the whole budget gives in expensive runs alone


def variance_factor(correlation: float, ratio: float) -> float:
    """What is left of a mean's variance with `ratio` simulator runs for each expensive one."""
    return 1 - (1 - 1 / ratio) * correlation**2


def allocate(correlation: float, cost_ratio: float, budget: int) -> Allocation:
    """The best split, in whole runs, of the cost of `budget` expensive runs (Peherstorfer et al., 2016).

    One expensive run costs as much as `cost_ratio` simulator runs. A simulator that does not pay gets none.
    """
    alone = Allocation(budget, 0, 1.0)
    ratio = math.sqrt(cost_ratio * correlation**2 / max(1 - correlation**2, 1e-12))
    high = max(1, math.floor(share := budget / (1 + ratio / cost_ratio)))
    low = math.floor(min(ratio * share, (budget - high) * cost_ratio))
    if low <= high:
        return alone
    saving = high / budget / variance_factor(correlation, low / high)
    return Allocation(high, low, saving) if saving > 1 else alone
