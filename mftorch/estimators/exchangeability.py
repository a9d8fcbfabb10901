"""Whether real outcomes could have been further draws of a simulator, and which outcomes are rare events.

If the simulator is right, a real outcome and the draws for the same step are exchangeable: any of them might have
been the real one. That holds whatever their distribution is, so a rare loss that the real steps happen not to show
is no evidence against the simulator.
"""

import numpy as np
from scipy import stats

LEVEL = 0.005  # the chance of taking a right simulator for a wrong one
_RESAMPLES, _MOST_ROWS, _PLACES, _MOST_COLUMNS = 1000, 600, 24, 64
_RARE_SPREADS, _RARE_SHARE = 8.0, 0.25


def departures(real: np.ndarray, draws: np.ndarray, points: np.ndarray, tolerance: np.ndarray | float) -> np.ndarray:
    """(B,) which outcomes differ by more than chance and the `tolerance`, by a randomisation test.

    `real` is (N, B), `draws` (N, M, B) and `points` (N, P) says where each step was taken. The statistics are sums of
    the real outcomes' deviations, of their ranks and of their distances, over all steps and around some of them.
    """
    rng = np.random.default_rng(0)
    gaps = draws - real[:, None]
    gaps = np.where(np.abs(gaps) > np.broadcast_to(tolerance, real.shape)[:, None], gaps, 0)
    rows = np.flatnonzero(gaps.any((1, 2)))
    rows = rows[-1 :: -(1 + len(rows) // _MOST_ROWS)] if len(rows) else rows
    columns = np.flatnonzero(gaps.any((0, 1)))
    columns, found = columns[:: 1 + len(columns) // _MOST_COLUMNS], np.zeros(real.shape[1], bool)
    if not len(rows):
        return found
    places, count = _places(points[rows], rng), draws.shape[1] + 1
    chosen = np.c_[np.zeros(len(rows), int), rng.integers(count, size=(len(rows), _RESAMPLES))]
    largest = np.zeros((len(columns), 1 + _RESAMPLES))
    for peak, column in zip(largest, columns, strict=True):
        values = np.c_[np.zeros(len(rows)), gaps[rows, :, column]]
        values = (values - values.mean(1, keepdims=True)) / (np.abs(values).max() or 1)
        ranks = stats.rankdata(values, axis=1)
        for scores in (values, ranks, stats.rankdata(np.abs(ranks - (count + 1) / 2), axis=1)):
            centred = scores - scores.mean(1, keepdims=True)
            spread = np.sqrt(places**2 @ centred.var(1)) + 1e-100
            sums = places @ np.take_along_axis(centred, chosen, 1)
            np.maximum(peak, (np.abs(sums) / spread[:, None]).max(0), out=peak)
    found[columns] = largest[:, 0] > np.quantile(largest[:, 1:].max(0), 1 - LEVEL) * (1 + 1e-9)
    return found


def _places(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(C, N) weights: all steps, each side of each column's median, and the nearest steps to a few."""
    scaled = (points - points.mean(0)) / (points.std(0) + 1e-100)
    centres = scaled[rng.permutation(len(scaled))[:_PLACES]]
    order = ((centres[:, None] - scaled) ** 2).sum(-1).argsort(1).argsort(1)
    above = (scaled > np.median(scaled, 0)).T[:_PLACES]
    return np.r_[np.ones((1, len(points))), above, ~above, order < len(points) / 4, order < max(4, len(points) / 16)]


def unheard_of(real: np.ndarray, simulated: np.ndarray) -> bool:
    """Whether a real value lies so far beyond all the simulated ones that a single one settles it."""
    return bool((np.abs(real - simulated.mean()) > 3 * np.ptp(simulated) + 1e-6 * np.abs(real)).any())


def rare_events(values: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Which `values` lie so far from what is `usual` for their step that they are events of another kind.

    The last axis holds the outcomes. The yardstick is how much the other values of an outcome vary, over all steps.
    """
    flat, distance = values.reshape(-1, values.shape[-1]), np.abs(values - usual).reshape(-1, values.shape[-1])
    near = distance <= np.quantile(distance, 1 - _RARE_SHARE, axis=0)
    spread = np.maximum(flat.std(0, where=near) / 2, np.quantile(distance, 1 - _RARE_SHARE, axis=0))
    return (distance > _RARE_SPREADS * spread + 1e-6 * np.abs(flat).max(0)).reshape(values.shape)


def rate_ratio(observed: np.ndarray | float, expected: np.ndarray | float) -> np.ndarray:
    """How many times as often a rare event really happens as it was expected to: 1 until the count refutes that."""
    chance = np.minimum(stats.poisson.cdf(observed, expected), stats.poisson.sf(np.subtract(observed, 1), expected))
    return np.where(chance < LEVEL, np.add(observed, 0.5) / np.add(expected, 0.5), 1.0)


def typical_gaps(real: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The (N, B) real outcomes less the mean of their (N, M, B) draws, with rare events left out of both.

    A simulator that is moved by these keeps its own rare events. They stay in the gaps only where the real steps show
    them too seldom or too often to be the simulator's.
    """
    middle = np.median(draws, 1)
    rare = rare_events(draws, middle[:, None])
    usual = np.where(rare.all(1), middle, (draws * ~rare).sum(1) / np.maximum((~rare).sum(1), 1))
    # A real step is one of those events if it lies nearer to them than to the usual outcome.
    own = np.abs(real - usual) > np.where(rare, np.abs(draws - usual[:, None]), np.inf).min((0, 1)) / 2
    ratio = rate_ratio(own.sum(0), rare.mean(1).sum(0))
    return np.where(ratio == 1, (real - usual) * ~own, real - draws.mean(1))
