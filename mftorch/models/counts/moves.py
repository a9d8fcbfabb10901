"""Successors among discrete states: each pair's real counts, under a prior that the cheap data shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mftorch.data.tally import Tally
from mftorch.estimators import shrinkage
from mftorch.estimators.shrinkage import TINY, Forecasts, Mixture, credibility, mixture
from mftorch.models.counts.rewards import RewardModel, Trends, fit_rewards

_MOST_ENTRIES = 2500  # that the prior is fitted to
_MOST_SWAPS = 64  # actions times sources
_LEAST_WEIGHT = 0.01
_CHARGE = 1.5  # the evidence that a weight must earn, in logs
_STEADY, _ERRATIC = 0.01, 1.5  # varieties: below the one there is none, and above the other no usual outcome
_VAGUE = 1e6  # the draws behind the forecast that knows nothing of the pair


class Endings(NamedTuple):
    rate: float
    strength: float  # of the pull of each pair's chance toward that rate
    by_chance: float  # the log odds that episodes end about as often whatever is done

    @classmethod
    def of(cls, tally: Tally) -> Endings:
        tried = np.flatnonzero(tally.tries)
        kinds, counts = np.unique(tally.tries[tried] * 2**26 + tally.ends[tried], return_counts=True)
        rate = tally.ends.sum() / max(tally.counts.sum(), 1)
        evidence = shrinkage.ending_evidence(*np.divmod(kinds, 2**26), rate) @ counts
        return cls(rate, shrinkage.firmest(evidence), shrinkage.evidence_of_chance(evidence))


@dataclass(frozen=True, eq=False)
class SourceCounts:
    """A simulator's or a source's tally, and what follows from it alone."""

    name: str
    tally: Tally
    reward_model: RewardModel
    endings: Endings

    @classmethod
    def of(cls, name: str, tally: Tally, trends: Trends) -> SourceCounts:
        return cls(name, tally, fit_rewards(tally, trends).mean, Endings.of(tally))

    @cached_property
    def draws(self) -> np.ndarray:
        """(S * A,) what each pair's samples are worth. Where draws always agree, one is as good as many."""
        return self.tally.tries * (1 + _STEADY / self.tally.variety)

    def ending_as(self, real: Tally) -> SourceCounts:
        """With episodes ending in the states where the real ones do, if the state alone decides that."""
        ours, theirs = self.tally.arrivals > 0, real.arrivals > 0
        wrong = np.tile((ours != theirs).all(0) & (ours[0] != ours[1]), 2)
        if theirs.all(0).any() or not wrong.any():
            return self
        outcomes = self.tally.outcomes
        flipped = replace(self.tally, outcomes=(outcomes + wrong[outcomes] * real.shape[0]) % len(wrong))
        return replace(self, tally=Tally.join([flipped]))

    @cached_property
    def usual(self) -> csr_array:
        """The chances if each pair always had its most common outcome."""
        tally = self.tally
        order = np.lexsort((-tally.counts, tally.pairs))
        return tally[order[np.diff(tally.pairs[order], prepend=-1) > 0]].chances

    def view(self, index: int) -> tuple[csr_array, np.ndarray, int]:
        """The chances, the draws behind them and the turn of the actions, for one of 2 A forecasts."""
        steady, turn = divmod(index, self.tally.shape[1])
        return (self.usual, self.draws**2, turn) if steady else (self.tally.chances, self.draws, turn)

    @cached_property
    def ending(self) -> np.ndarray:
        """(S * A,) how far each pair's chance of ending the episode lies above the usual one."""
        rate, strength, _ = self.endings
        return (self.tally.ends - rate * self.tally.tries) / (self.tally.tries + strength)


class Prior:
    """A pair's outcomes are forecast by each source, by the state's other actions, and by all real arrivals.

    With `swap`, a source also offers what its other actions do in that state, which makes up for controls that
    slip or are wired otherwise, and what each usually does, so that the slips can be learned afresh. The real
    outcomes decide the forecasts' weights, and how firm their mean is.
    """

    def __init__(self, real: Tally, sources: Sequence[SourceCounts], swap: bool):
        self.real, self.sources = real, sources
        states, actions = real.shape
        views = actions if swap and actions * len(sources) <= _MOST_SWAPS else 1
        if views > 1 and any(_STEADY < source.tally.variety < _ERRATIC for source in sources):
            views *= 2
        by_state = csr_array((real.counts, (real.pairs // actions, real.outcomes)), (states, 2 * states))
        self.sibling_counts = by_state[np.arange(len(real.tries)) // actions] - scaled(real.chances, real.tries)
        self.sibling_tries = real.tries.reshape(real.shape).sum(1).repeat(actions) - real.tries
        forecasts = self._forecasts(views)
        fit = self._fit(forecasts.thinned(_MOST_ENTRIES), views)
        weights = fit.weights
        weights[:, 1:] *= weights[:, 1:] >= _LEAST_WEIGHT * weights.max(1, keepdims=True)
        self.views = weights[:, 2:].reshape(actions, len(sources), views).transpose(1, 2, 0)  # (K, views, A)

        unknown, siblings = (
            np.tile(weights[:, 0], states),
            np.tile(weights[:, 1], states) * credibility(self.sibling_tries),
        )
        blur = unknown**2 / _VAGUE + siblings**2 / np.maximum(self.sibling_tries, 1)
        self.blends: list[list[tuple[int, np.ndarray]]] = []  # each source's views, and their parts in each pair
        shares = np.zeros((len(sources), len(unknown)))
        for share, source, by_view in zip(shares, sources, self.views, strict=True):
            parts = []
            for index in np.flatnonzero(by_view.any(1)).tolist():
                draws = self.turned(source.view(index)[1], index)
                part = np.tile(by_view[index], states) * credibility(draws)
                blur += part**2 / np.maximum(draws, 1)
                # One or two draws of a pair that varies much say little. The rest of their part is unknown.
                doubtful = part * (source.tally.variety / (source.tally.variety + draws)) ** draws
                parts.append((index, part - doubtful))
                share += part - doubtful
                unknown += doubtful
            self.blends.append([(index, part / (share + TINY)) for index, part in parts] or [(0, source.draws > 0)])
        self.covered = np.array([self.corrected(k, w.draws) > 0 for k, w in enumerate(sources)]).reshape(shares.shape)
        total = unknown + siblings + shares.sum(0)
        self.unknown, self.siblings, self.shares = unknown / total, siblings / total, shares / total
        self.strength = 1 / (1 / fit.strength + blur / total**2)
        repeats, firmest = real.counts.sum() - len(real), np.inf
        if repeats and len(real) == len(forecasts.kinds) and self.variety < _STEADY:
            firmest = (5 / repeats) ** 2  # nothing has ever varied, so a pair's one outcome is all but certain
        self.strength[real.tries > 0] = fit.strengths(forecasts).clip(max=firmest)

    def turned(self, values: np.ndarray, turn: int) -> np.ndarray:
        """(S * A,) for each pair, the entry of the action that comes `turn` places after its own."""
        return np.roll(values.reshape(self.real.shape), -turn, 1).ravel() if turn else values

    def corrected(self, index: int, values: np.ndarray) -> np.ndarray:
        """A source's (S * A,) `values`, with its actions mixed as the real ones are."""
        return np.sum([part * self.turned(values, turn) for turn, part in self.blends[index]], 0)

    @cached_property
    def chances(self) -> list[csr_array]:
        """Each source's corrected chances."""
        pairs, result = np.arange(len(self.unknown)), []
        for source, blend in zip(self.sources, self.blends, strict=True):
            views = [(*source.view(index), part) for index, part in blend]
            terms = [scaled(own[self.turned(pairs, turn)] if turn else own, part) for own, _, turn, part in views]
            result.append(sum(terms[1:], terms[0]))
        return result

    def hints(self) -> tuple[list[RewardModel], np.ndarray, np.ndarray]:
        """Each source's rewards and what mixing its actions changes in them; their owners; their likely slopes."""
        found = [(index, source.reward_model) for index, source in enumerate(self.sources)]
        for index, (pair, arrival) in list(found):
            if self.views[index, 1:].any():
                covered = self.corrected(index, np.ones(len(pair)))
                change = self.corrected(index, pair) - covered * pair
                if np.ptp(change) > 1e-6 * (np.ptp(pair) + np.ptp(arrival)):
                    found.append((index, RewardModel(change, 0 * arrival)))
        owners, mixture_weights = np.array([index for index, _ in found], int), self.mixture_weights
        return (
            [hint for _, hint in found],
            owners,
            mixture_weights[owners] / (mixture_weights.sum() if mixture_weights.sum() > 0.5 else 1),
        )

    @property
    def mixture_weights(self) -> np.ndarray:
        """(K,) each source's weight."""
        return self.views.sum(1).mean(1)

    @property
    def variety(self) -> float:
        """That of the sources, by their weights."""
        return float(self.mixture_weights @ [source.tally.variety for source in self.sources])

    def _forecasts(self, views: int) -> Forecasts:
        """Of the real outcomes, each made without the samples of its own pair."""
        (states, actions), real = self.real.shape, self.real
        arrivals = np.bincount(real.outcomes, real.counts, 2 * states)
        pairs, groups = np.unique(real.pairs, return_inverse=True)
        novelty, elsewhere = 1 + (arrivals == 1).sum(), arrivals.sum() - real.tries[real.pairs]
        vague = (arrivals[real.outcomes] - real.counts + novelty / (states + 1)) / (elsewhere + novelty)
        nearby = entries(self.sibling_counts, real.pairs, real.outcomes) / np.maximum(self.sibling_tries[real.pairs], 1)
        chances, draws = [vague, nearby], [np.full(len(pairs), _VAGUE), self.sibling_tries[pairs]]
        for source in self.sources:
            for own, behind, turn in map(source.view, range(views)):
                rows = pairs - pairs % actions + (pairs + turn) % actions
                missed = (source.tally.variety / (source.tally.variety + behind[rows]))[groups]
                shown = entries(own, rows[groups], real.outcomes)
                chances.append((1 - missed) * shown + missed * vague)
                draws.append(behind[rows])
        return Forecasts(np.stack(chances, 1).clip(min=0), real.counts, groups, np.stack(draws, 1), pairs % actions)

    def _fit(self, forecasts: Forecasts, views: int) -> Mixture:
        """The best of a few mixtures, each charged for the weights that it uses."""
        count, actions, outcomes = len(self.sources), self.real.shape[1], len(forecasts.counts)
        owner, view = np.divmod(np.arange(count * views), views)

        def fitted(chosen: np.ndarray, favour: float = 0, tied: bool = True) -> Mixture:
            plain = chosen.any() and not view[chosen].any()
            allowed, prior = (
                np.r_[1, 1, chosen],
                np.r_[[1e-3 if chosen.any() else 0.5] * 2, chosen * plain * 2 / (count or 1)],
            )
            fit = mixture(forecasts, np.tile(allowed / allowed.sum(), (actions, 1)), prior, tied)
            used = (fit.weights[: 1 if tied else None, 2:] > 2 * _LEAST_WEIGHT).sum()
            return fit._replace(evidence=fit.evidence - _CHARGE * used + favour)

        fits = [fitted(view == 0, favour=1)]
        if count and outcomes:
            # Sources are dismissed only once there has been a fair chance to bear them out.
            fits.append(fitted(view < 0, favour=min(outcomes / 25 - 5, 3)))
            if count > 1:
                fits.append(fitted((view == 0) & (owner == fits[0].weights[0, 2::views].argmax()), favour=1))
            for steady in range(views // actions if views > 1 else 0):
                fits += [fitted(view // actions == steady, tied=tied) for tied in (True, False)]
        return max(fits, key=lambda fit: fit.evidence)


def scaled(matrix: csr_array, factors: np.ndarray) -> csr_array:
    """`matrix` with each row multiplied by its factor."""
    return csr_array(
        (matrix.data * factors.repeat(np.diff(matrix.indptr)), matrix.indices, matrix.indptr), matrix.shape
    )


def entries(matrix: csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return matrix[rows, columns] if len(rows) else np.zeros(0)
