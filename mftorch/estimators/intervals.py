"""Confidence intervals for means and correlations."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from mftorch.estimators.control_variates import correlation

LEVEL = 0.95
# A few pairs that agree closely do not show that the simulator is never far off, so the residuals get one more,
# of this many standard deviations of the scores. With very few pairs it adds at most half of their variance.
_UNSEEN_RESIDUAL = 3.0


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.estimate:.5g} ({LEVEL:.0%} interval {self.low:.5g} to {self.high:.5g})"


def student(estimate: float, error: float, freedom: int, skew: float = 0.0) -> Interval:
    """Student's interval, lengthened on the side of the long tail. `skew` is the estimate's own skewness."""
    quantile = stats.t.ppf((1 + LEVEL) / 2, freedom)
    lean = skew * (2 * quantile**2 + 1) / 6
    low, high = estimate - error * (quantile - min(lean, 0)), estimate + error * (quantile + max(lean, 0))
    return Interval(float(estimate), float(low), float(high))


def mean_interval(values: np.ndarray) -> Interval:
    """For the mean of at least 2 independent values."""
    count = len(values)
    return student(values.mean(), values.std(ddof=1) / count**0.5, count - 1, _skew_of_mean(values))


def controlled_interval(values: np.ndarray, paired: np.ndarray, further: np.ndarray) -> Interval:
    """For the mean of at least 4 `values`, each `paired` with a control, of which `further` are independent draws.

    The control's mean is measured and never assumed, so a control that is biased or useless costs only width.
    """
    count, centred = len(values), paired - paired.mean()
    gap, spread = paired.mean() - further.mean(), centred @ centred
    # A control that varies far less in the pairs than elsewhere would be extrapolated without limit.
    if spread <= 0.1 * count * further.var() or np.ptp(paired) == 0:
        return mean_interval(values)
    slope = centred @ values / spread
    residuals = values - values.mean() - slope * centred
    unseen = min(_UNSEEN_RESIDUAL**2, (count - 2) / 2) * slope**2 * paired.var(ddof=1)
    variance = (residuals @ residuals + unseen) / (count - 2) * (1 / count + gap**2 / spread)
    error = np.sqrt(variance + slope**2 * further.var(ddof=1) / len(further))
    return student(values.mean() - slope * gap, error, count - 2, _skew_of_mean(residuals))


def jackknife_interval(estimate: float, without_each: np.ndarray) -> Interval:
    """From the estimates that leave out one block of the data each."""
    count = len(without_each)
    return student(estimate, np.sqrt((count - 1) * without_each.var()), count - 1)


def correlation_interval(values: np.ndarray, control: np.ndarray) -> Interval:
    """Fisher's interval. With fewer than 4 pairs, or a constant side, it spans everything."""
    found = float(np.clip(correlation(values, control), -1, 1))
    if len(values) < 4 or np.ptp(values) == 0 or np.ptp(control) == 0:
        return Interval(found if len(values) > 3 else 0.0, -1.0, 1.0)
    centre = np.arctanh(np.clip(found, -1 + 1e-12, 1 - 1e-12))
    reach = stats.norm.ppf((1 + LEVEL) / 2) / np.sqrt(len(values) - 3)
    return Interval(found, float(np.tanh(centre - reach)), max(found, float(np.tanh(centre + reach))))


def _skew_of_mean(values: np.ndarray) -> float:
    centred = values - values.mean()
    return float((centred**3).sum() / (centred**2).sum() ** 1.5) if centred.std() > 1e-100 else 0.0
