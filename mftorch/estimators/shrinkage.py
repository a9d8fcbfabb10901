"""Empirical Bayes: how far to pull an estimate from few samples toward what its fellows suggest."""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma, expit, gammaln, logit

TINY = 1e-100
_STRENGTHS = np.logspace(-2, 5, 22)
_LOOSE, _EXCEPTIONS = 0.3, (0.002, 0.02, 0.1)
_SLACK = 1.5  # a simpler account is kept unless another is more likely by this much, in logs


class Effects(NamedTuple):
    """The variances of `value = effect of its group + noise`."""

    between: float
    within: float
    evidence: float

    def kept(self, counts: np.ndarray) -> np.ndarray:
        """The share of a group's mean that is its effect, and not noise."""
        return counts * self.between / (counts * self.between + self.within)


def effects(counts: np.ndarray, means: np.ndarray, scatter: float, floor: float) -> Effects:
    """From each group's count and mean, and the sum of squares within the groups. Effects have the mean 0."""
    repeats, squares = counts.sum() - len(counts), means**2
    between = float(squares.mean()) + floor
    within = max(scatter / repeats if repeats else 0.1 * between, floor)
    for _ in range(5):
        weights = (between / (between + within / counts)) ** 2
        between = max(float(weights @ (squares - within / counts) / weights.sum()), floor)
    spread = between + within / counts
    evidence = -(np.log(counts * spread) + squares / spread).sum() - repeats * np.log(within) - scatter / within
    return Effects(between, within, evidence / 2)


def ridge(
    gram: np.ndarray, moments: np.ndarray, squares: float, rows: float, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The posterior mean and covariance of a regression's coefficients, from X'X, X'y and y'y.

    The noise, and the coefficients' prior variance among the ascending `scales`, are the most likely ones.
    """
    sizes, axes = np.linalg.eigh(gram)
    seen = sizes > 1e-12 * max(sizes[-1], TINY)
    sizes, along = sizes * seen, moments @ axes * seen
    explained = along[seen] ** 2 / sizes[seen]
    noises = (squares / max(rows, 1) + 1e-12 * scales[-1] * sizes[-1] + TINY) * np.logspace(-10, 0.25, 42)
    spread = noises[:, None, None] + scales[:, None] * sizes[seen]
    rest = max(squares - explained.sum(), 0) / noises + max(rows - seen.sum(), 0) * np.log(noises)
    cost = (np.log(spread) + explained / spread).sum(2) + rest[:, None] + 2 * _SLACK * (scales > scales[0])
    noise, scale = np.unravel_index(cost.argmin(), cost.shape)
    precision = sizes + noises[noise] / scales[scale]
    return axes @ (along / precision), axes * (noises[noise] / precision) @ axes.T


def ending_evidence(counts: np.ndarray, ends: np.ndarray, chances: np.ndarray | float) -> np.ndarray:
    """The beta-binomial log likelihood of each group's `ends`, for each strength of a prior around `chances`."""
    strength, chance = _STRENGTHS[:, None], np.clip(chances, 1e-9, 1 - 1e-9)
    return (
        _rising(strength * chance, ends) + _rising(strength * (1 - chance), counts - ends) - _rising(strength, counts)
    )


def firmest(evidence: np.ndarray) -> float:
    """The largest strength that the evidence for each leaves plausible."""
    return float(_STRENGTHS[np.flatnonzero(evidence >= evidence.max() - _SLACK)[-1]])


def evidence_of_chance(evidence: np.ndarray) -> float:
    """How much more likely it is that the groups' chances are much alike than that they are far apart."""
    return float(evidence[_STRENGTHS >= 10].max() - evidence[_STRENGTHS <= 3].max())


class Forecasts(NamedTuple):
    """C forecasts of the E distinct outcomes that G groups of samples showed."""

    chances: np.ndarray  # (E, C) what each forecast gave the outcome
    counts: np.ndarray  # (E,)
    groups: np.ndarray  # (E,)
    draws: np.ndarray  # (G, C) the samples that the forecast rests on; with none it takes no part
    kinds: np.ndarray  # (G,) groups of one kind share their weights

    @property
    def totals(self) -> np.ndarray:
        return np.bincount(self.groups, self.counts, len(self.kinds))

    def evidence(self, base: np.ndarray, blur: np.ndarray, strengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(J, G) each group's log likelihood under J Dirichlet priors, and what `blur` leaves of their strengths."""
        left = 1 / (1 / strengths[:, None] + blur)
        # The first sample of an outcome needs no gamma function, and most samples are first ones.
        mass, again = left[:, self.groups] * base, self.counts > 1
        each = np.log(mass)
        each[:, again] = _rising(mass[:, again], self.counts[again])
        sums = np.array([np.bincount(self.groups, row, len(blur)) for row in each])
        return sums - _rising(left, self.totals), left

    def thinned(self, most: int) -> Forecasts:
        """A random choice of the groups, with about `most` outcomes among them."""
        kept = np.random.default_rng(0).random(len(self.kinds)) * len(self.counts) < most
        rows = kept[self.groups]
        groups = (kept.cumsum() - 1)[self.groups[rows]]
        return Forecasts(self.chances[rows], self.counts[rows], groups, self.draws[kept], self.kinds[kept])


class Mixture(NamedTuple):
    """A Dirichlet prior around a weighted mean of forecasts. A few groups may be exceptions, which hardly heed it."""

    weights: np.ndarray  # (kinds, C)
    strength: float  # in samples
    exceptions: float  # their share
    evidence: float

    def base(self, forecasts: Forecasts) -> tuple[np.ndarray, np.ndarray]:
        """The (E,) prior chances, and the (G,) reciprocal of the draws behind them."""
        mixture_weights = self.weights[forecasts.kinds] * credibility(forecasts.draws)
        mixture_weights /= mixture_weights.sum(1, keepdims=True)
        blur = (mixture_weights**2 / np.maximum(forecasts.draws, 1)).sum(1)
        return np.einsum("ij,ij->i", forecasts.chances, mixture_weights[forecasts.groups]) + TINY, blur

    def strengths(self, forecasts: Forecasts) -> np.ndarray:
        """(G,) the strength that gives the prior its expected share in each group, which may be an exception."""
        evidence, strengths = forecasts.evidence(*self.base(forecasts), np.array([self.strength, _LOOSE]))
        odd = expit(evidence[1] - evidence[0] + logit(self.exceptions))
        heeded = np.stack([1 - odd, odd]) / (strengths + forecasts.totals)
        return (heeded * strengths).sum(0) / heeded.sum(0)


def mixture(forecasts: Forecasts, start: np.ndarray, prior: np.ndarray, tied: bool) -> Mixture:
    """The most likely prior, by expectation maximisation from the (kinds, C) weights `start`.

    `prior` (C,) holds pseudo-counts. The kinds' weights are equal if `tied`, and else drawn toward their mean.
    """
    chances, counts, groups, draws, kinds = forecasts
    present, members = credibility(draws), np.eye(len(start))[kinds].T
    weights, of_entry, offered, tables = start, members[:, groups], chances * present[groups], np.ones(len(counts))
    for _ in range(3):
        exposure = np.bincount(groups, tables, len(kinds))
        for _ in range(12):
            credit = weights * (of_entry * (tables / _mixed(offered, weights, kinds[groups])) @ offered)
            asked = members * (exposure / _mixed(present, weights, kinds)) @ present
            pooled = (credit.sum(0) + prior) / (asked.sum(0) + prior.sum())
            weights = np.tile(pooled, (len(start), 1)) if tied else (credit + pooled) / (asked + 1)
            weights /= weights.sum(1, keepdims=True)
        fit = Mixture(weights, 0, 0, 0)
        base, blur = fit.base(forecasts)
        each = forecasts.evidence(base, blur, np.r_[_STRENGTHS, _LOOSE])[0]
        evidence = np.array([np.logaddexp(each[:-1] + np.log1p(-p), each[-1] + np.log(p)).sum(1) for p in _EXCEPTIONS])
        row = int(np.argmax(evidence.max(1) >= evidence.max() - _SLACK))
        fit = Mixture(weights, firmest(evidence[row]), _EXCEPTIONS[row], float(evidence.max()))
        # A repeated outcome says less about the prior than a first one, the less so the weaker the prior is.
        mass = base * fit.strengths(forecasts)[groups]
        tables = mass * (digamma(mass + counts) - digamma(mass))
    return fit


def credibility(draws: np.ndarray) -> np.ndarray:
    """From 0 to 1, the part that a forecast takes in a mixture."""
    return draws / (draws + 1)


def _mixed(columns: np.ndarray, weights: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", columns, weights[kinds]) + TINY


def _rising(start: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return gammaln(start + steps) - gammaln(start)
