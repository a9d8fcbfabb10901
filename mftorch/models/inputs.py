"""Inputs that no action changes, such as the weather: drawing them by season, and bringing another site's into line."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.spatial import KDTree

from mftorch.estimators.control_variates import correlation
from mftorch.estimators.weights import Belief, sure_shift

# For each season, the gap that counts as much as `_INPUT_GAP` does. Weather changes over weeks, and tariffs and
# timetables from one row to the next.
_SEASON_GAPS = {"day_of_year": 15.0, "day_of_week": 0.25, "hour_of_day": 0.25}
_INPUT_GAP = 1.0  # in normal scores, so that floods are told apart as finely as they are rare
_BLUR = 0.1  # of those gaps; without it, the same few of many equal rows would be drawn every time
_MOST_NEIGHBOURS = 30  # otherwise the square root of the rows; more would reach into other hours or seasons
_QUANTILES = 257
_HARMONICS = 2  # of a seasonal mean: enough for a second peak, such as snowmelt, and few enough for one year's rows
_SKEWED = 1.0  # an input with more skewness is compared on a scale that is logarithmic for large values


class Resampler:
    """The nearest-neighbour bootstrap (Lall and Sharma, 1996): what follows a state is what followed one of the rows
    most like it in season and inputs. `columns` names the inputs and the seasons, with the period of each or 0."""

    def __init__(self, values: np.ndarray, weights: np.ndarray, columns: dict[str, float], rng: np.random.Generator):
        self.weights, self.columns, self._shares = weights, columns, (total := weights.cumsum()) / total[-1]
        shares = stats.norm.cdf(reach := stats.norm.ppf(1 - 0.5 / max(len(values), 2)) * np.linspace(-1, 1, _QUANTILES))
        self.scores, self.quantiles = reach / _INPUT_GAP, np.quantile(values, shares, axis=0).T
        self.tree = KDTree(self._points(values, rng))
        self.ranks = np.arange(1, 1 + min(round(len(values) ** 0.5), _MOST_NEIGHBOURS))

    def draw(self, values: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(N,) a row for each of the (N, C) values, by its uniform number in `shares`."""
        if not self.columns:
            return np.searchsorted(self._shares, shares)
        rows = self.tree.query(self._points(values, rng), self.ranks)[1]
        chances = self.weights[rows].cumsum(1)
        return rows[np.arange(len(rows)), (chances < shares[:, None] * chances[:, -1:]).sum(1)]

    def _points(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        parts = [np.zeros(len(values))] * (not self.columns)
        for column, quantiles, (name, period) in zip(values.T, self.quantiles, self.columns.items(), strict=True):
            if period:
                radius = period / (2 * np.pi * _SEASON_GAPS.get(name, period / 24))
                parts += [radius * wave(2 * np.pi * column / period) for wave in (np.sin, np.cos)]
            else:
                parts.append(np.interp(column, quantiles, self.scores))
        return np.stack(parts, 1) + rng.normal(0, _BLUR, (len(values), len(parts)))


def harmonics(seasons: np.ndarray, periods: np.ndarray, count: int = _HARMONICS) -> np.ndarray:
    """(N, F) a constant, and the first `count` sines and cosines of each of the (N, S) seasons."""
    angles = (2 * np.pi * (seasons / periods)[:, :, None] * np.arange(1, count + 1)).reshape(len(seasons), -1)
    return np.c_[np.ones(len(seasons)), np.sin(angles), np.cos(angles)]


def regression(features: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Least squares, with one row's worth of ridge on all but the first feature, for seasons that were hardly seen."""
    ridge = np.diag(np.r_[0, np.ones(features.shape[1] - 1)])
    return np.linalg.solve(features.T @ features + ridge, features.T @ values)


class Scale(NamedTuple):
    """Of one input: as it is, or its inverse hyperbolic sine in units of `unit`."""

    unit: float

    @classmethod
    def of(cls, ours: np.ndarray, theirs: np.ndarray) -> Scale:
        skewed = all(np.ptp(values) > 0 and stats.skew(values) > _SKEWED for values in (ours, theirs))
        return cls(min(float(np.median(np.abs(x[x != 0]))) for x in (ours, theirs)) if skewed else 0.0)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.arcsinh(values / self.unit) if self.unit else values

    def back(self, values: np.ndarray) -> np.ndarray:
        return np.sinh(values) * self.unit if self.unit else values


class Persistence:
    """How much of the gap between a state's (N, C) inputs and those of its drawn row is left a row later. Adding that
    makes the bootstrap locally linear (after Prairie et al., 2006), where a short record has few near neighbours."""

    def __init__(self, values: np.ndarray, next_values: np.ndarray, waves: np.ndarray):
        self.low, self.high = next_values.min(0), next_values.max(0)
        self.scales, self.kept = [Scale.of(column, column) for column in values.T], []
        for scale, *pair in zip(self.scales, values.T, next_values.T, strict=True):
            both = scale(np.stack(pair, 1))
            self.kept.append(max(correlation(*(both - waves @ regression(waves, both)).T), 0))

    def __call__(self, values: np.ndarray, drawn: np.ndarray, followed: np.ndarray) -> np.ndarray:
        """What follows `values`, given what `followed` the `drawn` ones."""
        result = followed.copy()
        for column, (scale, kept) in enumerate(zip(self.scales, self.kept, strict=True)):
            gap = scale(values[:, column]) - scale(drawn[:, column])
            result[:, column] = np.where(gap, scale.back(scale(followed[:, column]) + kept * gap), followed[:, column])
        return result.clip(self.low, self.high)


class Extension:
    """Maintenance of variance extension (Hirsch, 1982) of one input: another site's values get the seasonal mean and
    the spread of the target's. Each site comes as its (N,) values and their (N, F) harmonics.

    Rows of the same times compare the sites under the same weather. Where `theirs` are of other times, a wet year
    looks like a wet site, so a difference counts only as far as it stands out from those within their record.
    """

    def __init__(self, ours: tuple[np.ndarray, np.ndarray], theirs: tuple[np.ndarray, np.ndarray], concurrent: bool):
        self.scale = scale = Scale.of(ours[0], theirs[0])
        self.floor = -np.inf if (ours[0] < 0).mean() > 0.01 or not scale.unit else min(ours[0].min(), 0)
        self.means = [regression(waves, scale(values)) for values, waves in (ours, theirs)]
        own, other = (scale(x) - waves @ mean for (x, waves), mean in zip((ours, theirs), self.means, strict=True))
        self.correlation = correlation(own, other) if concurrent else 0.0
        self.stretch, self.doubt = (own.std() / other.std() if other.std() > 0 and own.std() > 0 else 1.0), 0.0
        if not concurrent:
            parts = np.array_split(other, max(2, len(other) // len(own)))
            self.doubt = np.var([part.mean() for part in parts], ddof=1)
            spreads = np.log([part.std() + 1e-100 for part in parts])
            self.stretch = np.exp(sure_shift(np.log(self.stretch), spreads.var(ddof=1)))

    def __call__(self, values: np.ndarray, waves: np.ndarray) -> np.ndarray:
        ours, theirs = (waves @ mean for mean in self.means)
        moved = theirs + sure_shift(ours - theirs, np.array(self.doubt)) + self.stretch * (self.scale(values) - theirs)
        return np.maximum(self.scale.back(moved), self.floor)


def belief(features: np.ndarray, outcomes: np.ndarray, at: np.ndarray) -> Belief:
    """What a linear regression of the (N, C) outcomes says at the features `at`."""
    slopes = regression(features, outcomes)
    noise = (outcomes - features @ slopes).var(0) + 1e-6 * outcomes.var(0) + 1e-100
    return Belief(at @ slopes, noise * features.shape[1] / len(features), noise)
