"""Successors among discrete states: each pair's real counts, under a prior that the cheap data shapes."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mftorch.data.tally import Tally
from mftorch.estimators import shrinkage
from mftorch.estimators.shrinkage import TINY, Forecasts, Mixture, mixture, voice
from mftorch.models.payments import Payments, Trends, fit_payments

_MOST_ENTRIES = 4000  # that the prior is fitted to
_MOST_SWAPS = 64  # actions times sources
_LEAST_WEIGHT = 0.01
_VAGUE = 1e6  # the draws behind the forecast that knows nothing of the pair


class Endings(NamedTuple):
    rate: float
    strength: float  # of the pull of each pair's chance toward that rate
    by_chance: float  # the log odds that episodes end about as often whatever is done

    @classmethod
    def of(cls, tally: Tally) -> "Endings":
        tried = np.flatnonzero(tally.tries)
        kinds, counts = np.unique(tally.tries[tried] * 2**26 + tally.ends[tried], return_counts=True)
        rate = tally.ends.sum() / max(tally.counts.sum(), 1)
        evidence = shrinkage.ending_evidence(*np.divmod(kinds, 2**26), rate) @ counts
        return cls(rate, shrinkage.firmest(evidence), shrinkage.evidence_of_chance(evidence))


class Witness:
    """A simulator's or a source's tally, and what follows from it alone."""

    def __init__(self, name: str, tally: Tally, trends: Trends):
        self.name, self.tally, self.endings = name, tally, Endings.of(tally)
        self.payments = fit_payments(tally, trends).mean
        tries = tally.tries[tally.pairs]
        alike = tally.counts @ ((tally.counts - 1) / np.maximum(tries - 1, 1))
        # The odds against two draws of a pair agreeing. Where they always do, one draw is as good as many.
        self.variety = (tally.counts[tries > 1].sum() + 1) / (alike + 0.5) - 1
        self.draws = tally.tries * (1 + 0.01 / self.variety)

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
    """A pair's outcomes are forecast by each witness, by the state's other actions, and by all real arrivals.

    With `swap`, a witness also offers what its other actions do in that state, which makes up for controls that
    slip or are wired otherwise. The real outcomes decide the forecasts' weights, and how firm their mean is.
    """

    def __init__(self, real: Tally, witnesses: Sequence[Witness], swap: bool):
        self.real, self.witnesses = real, witnesses
        states, actions = real.shape
        turns = actions if swap and actions * len(witnesses) <= _MOST_SWAPS else 1
        if turns > 1 and any(0.01 < witness.variety < 1.5 for witness in witnesses):
            turns *= 2
        by_state = csr_array((real.counts, (real.pairs // actions, real.outcomes)), (states, 2 * states))
        self.sibling_counts = by_state[np.arange(len(real.tries)) // actions] - scaled(real.chances, real.tries)
        self.sibling_tries = real.tries.reshape(real.shape).sum(1).repeat(actions) - real.tries
        weights, strength, _ = self._fit(self._forecasts(turns), turns)
        weights[:, 1:] *= weights[:, 1:] >= _LEAST_WEIGHT * weights.max(1, keepdims=True)
        self.turns = weights[:, 2:].reshape(actions, len(witnesses), turns).transpose(1, 2, 0)  # (K, turns, A)

        unknown, siblings = np.tile(weights[:, 0], states), np.tile(weights[:, 1], states) * voice(self.sibling_tries)
        blur = unknown**2 / _VAGUE + siblings**2 / np.maximum(self.sibling_tries, 1)
        self.blends: list[list[tuple[int, np.ndarray]]] = []
        shares = np.zeros((len(witnesses), len(unknown)))
        for share, witness, by_turn in zip(shares, witnesses, self.turns, strict=True):
            parts = []
            for turn in np.flatnonzero(by_turn.any(1)):
                draws = self.turned(witness.view(turn)[1], turn)
                parts.append((turn, np.tile(by_turn[turn], states) * voice(draws)))
                share += parts[-1][1]
                blur += parts[-1][1] ** 2 / np.maximum(draws, 1)
            self.blends.append([(turn, part / (share + TINY)) for turn, part in parts] or [(0, witness.draws > 0)])
        self.covered = np.array([self.corrected(k, w.draws) > 0 for k, w in enumerate(witnesses)]).reshape(shares.shape)
        total = unknown + siblings + shares.sum(0)
        self.unknown, self.siblings, self.shares = unknown / total, siblings / total, shares / total
        self.strength = 1 / (1 / strength + blur / total**2)

    def turned(self, values: np.ndarray, turn: int) -> np.ndarray:
        """(S * A,) for each pair, the entry of the action that comes `turn` places after its own."""
        return np.roll(values.reshape(self.real.shape), -turn, 1).ravel() if turn else values

    def corrected(self, index: int, values: np.ndarray) -> np.ndarray:
        """A witness's (S * A,) `values`, with its actions mixed as the real ones are."""
        return sum(part * self.turned(values, turn) for turn, part in self.blends[index])

    @cached_property
    def chances(self) -> list[csr_array]:
        """Each witness's corrected chances."""
        pairs, result = np.arange(len(self.unknown)), []
        for witness, blend in zip(self.witnesses, self.blends, strict=True):
            views = [(*witness.view(index), part) for index, part in blend]
            terms = [scaled(own[self.turned(pairs, turn)] if turn else own, part) for own, _, turn, part in views]
            result.append(sum(terms[1:], terms[0]))
        return result

    def hints(self) -> tuple[list[Payments], np.ndarray, np.ndarray]:
        """Each witness's payments and what mixing its actions changes in them; their owners; their likely slopes."""
        found = [(index, witness.payments) for index, witness in enumerate(self.witnesses)]
        for index, (pair, arrival) in list(found):
            if self.turns[index, 1:].any():
                covered = self.corrected(index, np.ones(len(pair)))
                change = self.corrected(index, pair) - covered * pair
                if np.ptp(change) > 1e-6 * (np.ptp(pair) + np.ptp(arrival)):
                    found.append((index, Payments(change, 0 * arrival)))
        owners, says = np.array([index for index, _ in found], int), self.says
        return [hint for _, hint in found], owners, says[owners] / (says.sum() if says.sum() > 0.5 else 1)

    @property
    def says(self) -> np.ndarray:
        """(K,) each witness's weight."""
        return self.turns.sum(1).mean(1)

    def _forecasts(self, turns: int) -> Forecasts:
        """Of the real outcomes, each made without the samples of its own pair."""
        (states, actions), real = self.real.shape, self.real
        arrivals = np.bincount(real.outcomes, real.counts, 2 * states)
        if len(real) > _MOST_ENTRIES:
            real = real[np.random.default_rng(0).random(len(real.tries))[real.pairs] < _MOST_ENTRIES / len(real)]
        pairs, groups = np.unique(real.pairs, return_inverse=True)
        novelty, elsewhere = 1 + (arrivals == 1).sum(), arrivals.sum() - self.real.tries[real.pairs]
        vague = (arrivals[real.outcomes] - real.counts + novelty / (states + 1)) / (elsewhere + novelty)
        nearby = entries(self.sibling_counts, real.pairs, real.outcomes) / np.maximum(self.sibling_tries[real.pairs], 1)
        chances, draws = [vague, nearby], [np.full(len(pairs), _VAGUE), self.sibling_tries[pairs]]
        for witness in self.witnesses:
            for own, behind, turn in map(witness.view, range(turns)):
                rows = pairs - pairs % actions + (pairs + turn) % actions
                missed = (witness.variety / (witness.variety + behind[rows]))[groups]
                shown = entries(own, rows[groups], real.outcomes)
                chances.append((1 - missed) * shown + missed * vague)
                draws.append(behind[rows])
        return Forecasts(np.stack(chances, 1).clip(min=0), real.counts, groups, np.stack(draws, 1), pairs % actions)

    def _fit(self, forecasts: Forecasts, turns: int) -> Mixture:
        """The best of ever freer mixtures, each charged for the weights that it uses."""
        count, actions = len(self.witnesses), self.real.shape[1]
        same = np.r_[0, 0, np.tile(np.arange(turns) == 0, count)]
        own = np.r_[1, 1, np.zeros(count * turns)]
        prior = 2 * same / max(count, 1) + own * (1e-3 if count else 0.5)

        def fitted(allowed: np.ndarray, pseudo: np.ndarray = prior, tied: bool = True) -> Mixture:
            fit = mixture(forecasts, np.tile(allowed / allowed.sum(), (actions, 1)), pseudo * allowed, tied)
            used = fit.weights[:1] if tied else fit.weights
            return fit._replace(evidence=fit.evidence - 1.5 * ((used[:, 2:] > 0.02).sum() - tied))

        fits = [fitted(own + same)]
        if count and len(forecasts.counts):
            fits.append(fitted(own, own / 2))
            # Witnesses are doubted only once there has been a fair chance to bear them out.
            fits[-1] = fits[-1]._replace(evidence=fits[-1].evidence + min(len(forecasts.counts) / 25 - 6, 2))
            for steady in range(turns // actions if actions > 1 else 0):
                allowed = np.r_[1, 1, np.tile(np.arange(turns) // actions == steady, count)].astype(float)
                pseudo = np.r_[1e-3, 1e-3, np.zeros(count * turns)]
                fits += [fitted(allowed, pseudo, tied) for tied in (True, False)]
        return max(fits, key=lambda fit: fit.evidence)


def scaled(matrix: csr_array, factors: np.ndarray) -> csr_array:
    """`matrix` with each row multiplied by its factor."""
    return csr_array(
        (matrix.data * factors.repeat(np.diff(matrix.indptr)), matrix.indices, matrix.indptr), matrix.shape
    )


def entries(matrix: csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return matrix[rows, columns] if len(rows) else np.zeros(0)
