"""What is believed of a task with discrete states, given its real samples and the cheap ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from mftorch.data.tally import Tally
from mftorch.estimators import shrinkage
from mftorch.estimators.counted_agreement import moves_agree, rewards_agree
from mftorch.models.counts.moves import Endings, Prior, Witness
from mftorch.models.counts.payments import Trends, fit_payments

_LEAST_SAY = 0.1  # of an equal share
_RUMOURED_STEPS = 10  # the witnesses' rate of ending counts as this many real steps


@dataclass(frozen=True)
class Rules:
    gamma: float
    trends: Trends
    legal: Callable[[np.ndarray], np.ndarray]  # (S, A) from the states for which it must be right
    sweeps: int | None = None
    correct: bool = True  # mix the witnesses' actions and regress on their rewards
    own: bool = True  # let a pair's own real rewards override the regression
    due: np.ndarray | None = None  # (S,) where any step meets the deadline


class Posterior:
    """The real tally and the witnesses, weighed against each other."""

    def __init__(
        self, real: Tally, witnesses: Sequence[Witness], rules: Rules, moves: bool = False, pays: bool = False
    ):
        """With `moves` the witnesses are taken to be right about the outcomes, and with `pays` about the rewards."""
        witnesses = [witness.ending_as(real) for witness in witnesses] if rules.correct and not moves else witnesses
        self.real, self.witnesses, self.rules, self.heard = real, witnesses, rules, {one.name for one in witnesses}
        self.prior = Prior(real[:0] if moves else real, witnesses, rules.correct and not moves)
        hints, self.owners, beliefs = self.prior.hints()
        self.paid = fit_payments(real[:0] if pays else real, rules.trends, hints, beliefs, rules.correct, rules.own)

    @classmethod
    def sifted(cls, real: Tally, witnesses: Sequence[Witness], rules: Rules) -> "Posterior":
        """With only the witnesses that the real counts bear out, if there are such. A few counts could only add noise
        to those, and would make a rare event that they happen not to show look impossible."""
        moving = [witness for witness in witnesses if len(real) and moves_agree(real, witness.tally)]
        exact = [witness for witness in moving if rewards_agree(real, witness.tally)]
        if len(moving) == len(witnesses) > 0 and not exact:
            return cls(real, witnesses, rules, moves=True)
        if not exact:
            return cls._telling(real, witnesses, rules)
        posterior = cls(real, exact, rules, moves=True, pays=True)
        if len(exact) < len(witnesses):
            posterior.heard |= cls._telling(real, witnesses, rules).heard
        return posterior

    @classmethod
    def _telling(cls, real: Tally, witnesses: Sequence[Witness], rules: Rules) -> "Posterior":
        """Without the witnesses that tell nothing of either the successors or the rewards."""
        whole = cls(real, witnesses, rules)
        slopes = np.abs(whole.paid.slopes)
        telling = slopes > np.maximum(2.5 * whole.paid.errors, 0.01 * slopes.max(initial=1e-4))
        useful = (whole.prior.says * len(witnesses) > _LEAST_SAY) | (np.bincount(whole.owners, telling) > 0)
        return whole if useful.all() else cls(real, list(compress(witnesses, useful)), rules)

    @cached_property
    def shares(self) -> np.ndarray:
        """(K, S * A) each witness's share of each pair's posterior chances."""
        return self.prior.shares * self.prior.strength / (self.prior.strength + self.real.tries)

    def ending(self, shares: np.ndarray) -> np.ndarray | None:
        """(S * A,) the chances of ending, if episodes end by luck.

        One such ending moves a value by far more than the actions differ, so they are pooled on their own, and far
        more firmly than successors are.
        """
        real, prior, own = self.prior.real, self.prior, Endings.of(self.prior.real)
        told = [witness.endings for witness in self.witnesses]
        if own.by_chance + prior.says @ np.clip([endings.by_chance for endings in told], -4, 4) < 2:
            return None
        rumoured = _RUMOURED_STEPS * prior.says
        usual = (real.ends.sum() + rumoured @ [endings.rate for endings in told]) / (real.tries.sum() + rumoured.sum())
        hint = sum((shares[k] * prior.corrected(k, w.ending) for k, w in enumerate(self.witnesses)), 0 * real.tries)
        tried, slopes = np.flatnonzero(real.tries), (1, 0.5, 0) if told else (0,)
        evidence = [
            shrinkage.ending_evidence(real.tries[tried], real.ends[tried], usual + slope * hint[tried]).sum(1)
            for slope in slopes
        ]
        best = int(np.argmax([row.max() for row in evidence]))
        strength = shrinkage.firmest(evidence[best])
        return (real.ends + strength * (usual + slopes[best] * hint).clip(0, 1)) / (real.tries + strength)
