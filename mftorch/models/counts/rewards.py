"""Rewards among discrete states: a part for the pair plus a part for where the step arrives.

Keeping the two apart is what stops a prize at the goal from being smeared over the steps that may lead to it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mftorch.data.labels import Labels
from mftorch.data.tally import Tally
from mftorch.estimators.shrinkage import TINY, effects, ridge

_MOST_FEATURES, _MOST_ROWS = 400, 20_000
_SCALES = np.logspace(-7, 1, 17)


class RewardModel(NamedTuple):
    pair: np.ndarray  # (S * A,)
    arrival: np.ndarray  # (2 S,)

    def of(self, tally: Tally) -> np.ndarray:
        return self.pair[tally.pairs] + self.arrival[tally.outcomes]


class Trends:
    """Regressions on the labels in a state's columns, which carry evidence over to pairs never tried."""

    def __init__(self, labels: Labels, actions: int):
        self.states, self.actions = labels.count, actions
        sizes = np.array(labels.shape)
        # The labels of a lone column are the states themselves, and have nothing in common.
        kept = (np.sort(sizes).cumsum() * actions <= _MOST_FEATURES)[np.argsort(np.argsort(sizes))] & (len(sizes) > 1)
        columns = np.c_[np.zeros(self.states, int), np.indices(labels.shape).reshape(len(sizes), -1)[kept].T]
        widths = np.r_[1, sizes[kept]]
        ones = (columns + widths.cumsum() - widths).ravel()
        offsets = np.arange(self.states + 1) * len(widths)
        self.features = csr_array((np.ones(len(ones)), ones, offsets), (self.states, widths.sum()))

    def by_pair(self, pairs: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """(S * A,) the fit to the `values` of some pairs: first what the actions share, then what each adds."""
        states, actions = np.divmod(pairs, self.actions)
        shared = self.features @ self._fit(states, np.zeros_like(states), 1, values, weights)
        if self.actions <= _MOST_FEATURES:
            shared = shared + self.features @ self._fit(
                states, actions, self.actions, values - shared[states, 0], weights
            )
        return np.broadcast_to(shared, (self.states, self.actions)).ravel()

    def by_arrival(self, outcomes: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        states = outcomes % self.states
        return np.tile(self.features @ self._fit(states, np.zeros_like(states), 1, values, weights)[:, 0], 2)

    def _fit(
        self, states: np.ndarray, kinds: np.ndarray, count: int, values: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """(F, count) coefficients for each kind of row."""
        kept, width = slice(None, None, 1 + len(states) // _MOST_ROWS), self.features.shape[1]
        rows, roots = self.features[states[kept]], np.sqrt(weights[kept] / weights.mean())
        each, values = np.diff(rows.indptr), values[kept] * roots
        design = csr_array(
            (roots.repeat(each), rows.indices + width * kinds[kept].repeat(each), rows.indptr),
            (len(roots), width * count),
        )
        scales = _SCALES * (np.mean(values**2) + TINY)
        fitted = ridge((design.T @ design).toarray(), values @ design, values @ values, len(values), scales)[0]
        return fitted.reshape(count, width).T


class Paid(NamedTuple):
    """What is believed of the rewards."""

    mean: RewardModel
    variance: RewardModel  # of that mean
    own: RewardModel  # from 0 to 1, how far a group's own samples have replaced the prediction
    slopes: np.ndarray  # (J,) on each hint
    errors: np.ndarray  # (J,) their standard errors


def fit_rewards(
    tally: Tally,
    trends: Trends,
    hints: Sequence[RewardModel] = (),
    beliefs: np.ndarray | None = None,
    regress: bool = True,
    own: bool = True,
) -> Paid:
    """Regress the rewards on the `hints`, whose slopes start at `beliefs`, and shrink what is left over.

    Without `regress` the slopes stay as believed. Without `own` no pair or arrival departs from the regressions.
    """
    sizes = len(tally.tries), 2 * tally.shape[0]
    slopes, covariance = np.zeros(0) if beliefs is None else beliefs, np.zeros((len(hints) + 1,) * 2)
    offered, level = np.array([hint.of(tally) for hint in hints]).reshape(len(hints), len(tally)).T, 0.0
    if hints and regress and len(tally):
        slopes, level, covariance = _regression(tally, offered, slopes, hints)
    elif not hints and len(tally):
        level = float(np.median(tally.rewards))
    mean = [
        sum((b * hint[side] for b, hint in zip(slopes, hints, strict=True)), np.zeros(sizes[side])) for side in (0, 1)
    ]
    mean[0] += level
    variance, shares = [np.zeros(size) for size in sizes], [np.zeros(size) for size in sizes]
    if len(tally):
        left, groups = tally.rewards - level - offered @ slopes, (tally.pairs, tally.outcomes)
        floor = 1e-12 * float(np.mean(left**2)) + 1e-20 * float(np.mean(tally.rewards**2)) + TINY
        # Whichever grouping explains the rewards better goes first, and the other takes what it leaves.
        evidence = [effects(*_grouped(tally, groups[side], left)[1:], floor).evidence for side in (0, 1)]
        for side in (0, 1) if evidence[0] > evidence[1] else (1, 0):
            seen, counts, means, scatter = _grouped(tally, groups[side], left)
            first = effects(counts, means, scatter, floor)
            part = np.zeros(sizes[side])
            if regress and first.between > floor:
                part += (trends.by_pair, trends.by_arrival)[side](seen, means, first.kept(counts))
            found = effects(counts, means - part[seen], scatter, floor)
            shares[side][seen] = found.kept(counts) * own
            part[seen] += shares[side][seen] * (means - part[seen])
            mean[side] += part
            variance[side] += found.between * (1 - shares[side])
            left = left - part[groups[side]]
    for side in (0, 1) if hints and regress else ():
        columns = np.stack([*(hint[side] for hint in hints), np.full(sizes[side], 1.0 - side)])
        variance[side] += np.einsum("ij,ij->j", covariance @ columns, columns).clip(min=0) * (1 - shares[side])
    return Paid(
        RewardModel(*mean), RewardModel(*variance), RewardModel(*shares), slopes, np.sqrt(covariance.diagonal()[:-1])
    )


def _regression(
    tally: Tally, offered: np.ndarray, beliefs: np.ndarray, hints: Sequence[RewardModel]
) -> tuple[np.ndarray, float, np.ndarray]:
    """The slopes, the constant and the covariance of both. Each pair counts once, however often it was tried."""
    weights, paid = tally.counts / tally.tries[tally.pairs], float(np.abs(tally.rewards).max())
    reach = np.array([np.ptp(hint.pair) + np.ptp(hint.arrival) for hint in hints])
    # A slope may well be off by 1, or by whatever it takes to change the hint's units into the real ones.
    scales = np.r_[np.maximum(1, np.ptp(tally.rewards) / np.maximum(reach.max(), 1e-9 * paid + TINY)) * (reach > 0), 0]
    scales[-1] = max(paid, reach.max(), np.abs(offered).max())
    design, left = np.c_[offered, np.ones(len(tally))] * scales, tally.rewards - offered @ beliefs
    weighted = design.T * weights
    shift, covariance = ridge(weighted @ design, weighted @ left, weights @ left**2, weights.sum(), np.ones(1))
    shift *= scales
    return beliefs + shift[:-1], float(shift[-1]), covariance * np.outer(scales, scales)


def _grouped(tally: Tally, groups: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """The groups that occur, their counts, their means of the entries' `values`, and the scatter within them."""
    counts = np.bincount(groups, tally.counts)
    means, seen = np.bincount(groups, tally.counts * values) / np.maximum(counts, 1), np.flatnonzero(counts)
    return seen, counts[seen], means[seen], float(tally.scatter.sum() + tally.counts @ (values - means[groups]) ** 2)
