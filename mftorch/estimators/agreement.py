"""Whether real outcomes look like a simulator's draws for the same steps."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from mftorch.estimators.control_variates import correlation

_NEGLIGIBLE = 0.01
_CHANCE = 0.002  # of taking noise for a gap, in each test


class Gap(NamedTuple):
    excess: np.ndarray  # (N,) how much further each real outcome is from the draws than they are from each other
    share: float  # its mean, as a share of the distance between the real outcomes of unrelated steps, if any
    clear: bool  # it is beyond chance
    follows: bool  # the draws are right on most steps, or rise and fall with the real outcomes


def gap(real: np.ndarray, draws: np.ndarray, labels: bool = False) -> Gap:
    """For (N,) outcomes and (N, K) draws. The excess has mean zero wherever the two have one distribution.

    With `labels`, values are either equal or 1 apart.
    """

    def distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return 1.0 * (first != second) if labels else np.abs(first - second)

    excess = (distance(real[:, None], draws) - distance(draws, np.roll(draws, 1, 1))).mean(1)
    unrelated = distance(real, np.random.default_rng(0).permutation(real)).mean()
    size = abs(excess.mean())
    clear = _beyond_chance(excess) or (not labels and _beyond_chance(real - draws.mean(1)))
    # What is constant in reality has no spread of its own, so a gap in it is measured against its size.
    constant = unrelated <= 1e-9 * np.abs(real).max()
    scale = max(np.abs(real).max() if constant else unrelated, size)
    capped = float(size / scale) if scale > 0 else 0.0
    share = float(size / unrelated) if not constant else np.inf if capped > _NEGLIGIBLE else capped
    mostly_right = bool(np.median(np.abs(excess)) <= 0.25 * scale)
    if labels or constant:
        return Gap(excess, share, clear, mostly_right or capped < 0.5 or not labels)
    # Noise limits the correlation even for a perfect simulator, which is what one of its own draws shows.
    means = draws[:, 1:].mean(1)
    found, best = correlation(real, means), correlation(draws[:, 0], means)
    tracks = np.ptp(means) > 0 and found >= 0.5 * best
    return Gap(excess, share, clear, bool(tracks or (mostly_right and found > -0.5)))


def _beyond_chance(values: np.ndarray) -> bool:
    count = len(values)
    return count > 1 and bool(
        abs(values.mean()) > stats.t.isf(_CHANCE / 2, count - 1) * values.std(ddof=1) / count**0.5
    )
