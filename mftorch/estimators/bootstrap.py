"""Bootstrap intervals over seeds, which keep their 95% with few and skewed values."""

import numpy as np
from scipy import stats

from mftorch.estimators.intervals import Interval

RESAMPLES = 4000


def resampled_rows(count: int, resamples: int = RESAMPLES) -> np.ndarray:
    """(resamples, count) row numbers. The same values always get the same interval."""
    return np.random.default_rng(0).integers(count, size=(resamples, count))


def bootstrap_mean(values: np.ndarray) -> Interval:
    """The studentised bootstrap, and never narrower than Student's interval.

    The plain percentile bootstrap covers too rarely with 20 seeds, more so when a few of them collapse.
    """
    count, mean = len(values), float(values.mean())
    if count < 2:
        return Interval(mean, -np.inf, np.inf)
    spread, critical = values.std(ddof=1), stats.t.ppf(0.975, count - 1)
    drawn = values[resampled_rows(count)]
    # A resample of equal values has no spread; the floor keeps its statistic finite.
    scores = (drawn.mean(1) - mean) / np.maximum(drawn.std(1, ddof=1), 0.1 * spread + 1e-300) * count**0.5
    low, high = np.quantile(scores, (0.025, 0.975)) if count >= 6 else (0, 0)
    error = spread / count**0.5
    return Interval(mean, float(mean - max(high, critical) * error), float(mean - min(low, -critical) * error))


def bootstrap_interquartile_mean(values: np.ndarray) -> Interval:
    """The mean of the middle half. Fewer than 8 values have too small a middle, and get the mean's range too."""
    estimate = float(stats.trim_mean(values, 0.25))
    low, high = percentile_bounds(stats.trim_mean(values[resampled_rows(len(values))], 0.25, axis=1), len(values))
    if len(values) < 8:
        mean = bootstrap_mean(values)
        low, high = min(low, mean.low), max(high, mean.high)
    return Interval(estimate, low, high)


def percentile_bounds(estimates: np.ndarray, count: int) -> tuple[float, float]:
    """Percentiles of resampled `estimates`, widened for a sample of only `count` (Hesterberg, 2015)."""
    if count < 2:
        return -np.inf, np.inf
    tail = stats.norm.cdf(-stats.t.ppf(0.975, count - 1) * (count / (count - 1)) ** 0.5)
    low, high = np.quantile(estimates, (tail, 1 - tail), method="nearest")
    return float(low), float(high)
