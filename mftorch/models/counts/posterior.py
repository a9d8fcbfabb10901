"""What is believed of a task with discrete states, given its real samples and the cheap ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from mftorch.data.tally import Tally
from mftorch.estimators import shrinkage
from mftorch.estimators.counted_agreement import moves_agree, rewards_agree
from mftorch.models.counts.moves import Endings, Prior, SourceCounts
from mftorch.models.counts.rewards import Trends, fit_rewards

_LEAST_WEIGHT = 0.1  # of an equal share
_PRIOR_STEPS = 10  # the sources' rate of ending counts as this many real steps


@dataclass(frozen=True)
class Rules:
    gamma: float
    trends: Trends
    legal: Callable[[np.ndarray], np.ndarray]  # (S, A) from the states for which it must be right
    sweeps: int | None = None
    correct: bool = True  # mix the sources' actions and regress on their rewards
    own: bool = True  # let a pair's own real rewards override the regression
    due: np.ndarray | None = None  # (S,) where any step meets the deadline


class Posterior:
    """The real tally and the sources, weighed against each other."""

    def __init__(
        self, real: Tally, sources: Sequence[SourceCounts], rules: Rules, moves: bool = False, pays: bool = False
    ):
        """With `moves` the sources are taken to be right about the outcomes, and with `pays` about the rewards."""
        sources = [source.ending_as(real) for source in sources] if rules.correct and not moves else sources
        self.real, self.sources, self.rules, self.passed = real, sources, rules, {one.name for one in sources}
        self.prior = Prior(real[:0] if moves else real, sources, rules.correct and not moves)
        hints, self.owners, beliefs = self.prior.hints()
        self.paid = fit_rewards(real[:0] if pays else real, rules.trends, hints, beliefs, rules.correct, rules.own)

    @classmethod
    def sifted(cls, real: Tally, sources: Sequence[SourceCounts], rules: Rules) -> Posterior:
        """With only the sources that the real counts bear out, if there are such. A few counts could only add noise
        to those, and would make a rare event that they happen not to show look impossible."""
        moving = [source for source in sources if len(real) and moves_agree(real, source.tally)]
        exact = [source for source in moving if rewards_agree(real, source.tally)]
        if len(moving) == len(sources) > 0 and not exact:
            return cls(real, sources, rules, moves=True)
        if not exact:
            return cls._telling(real, sources, rules)
        posterior = cls(real, exact, rules, moves=True, pays=True)
        if len(exact) < len(sources):
            posterior.passed |= cls._telling(real, sources, rules).passed
        return posterior

    @classmethod
    def _telling(cls, real: Tally, sources: Sequence[SourceCounts], rules: Rules) -> Posterior:
        """Without the sources that predict neither the successors nor the rewards."""
        whole = cls(real, sources, rules)
        slopes = np.abs(whole.paid.slopes)
        telling = slopes > np.maximum(2.5 * whole.paid.errors, 0.01 * slopes.max(initial=1e-4))
        useful = (whole.prior.mixture_weights * len(sources) > _LEAST_WEIGHT) | (np.bincount(whole.owners, telling) > 0)
        return whole if useful.all() else cls(real, list(compress(sources, useful)), rules)

    @cached_property
    def shares(self) -> np.ndarray:
        """(K, S * A) each source's share of each pair's posterior chances."""
        return self.prior.shares * self.prior.strength / (self.prior.strength + self.real.tries)

    def ending(self, shares: np.ndarray) -> np.ndarray | None:
        """(S * A,) the chances of ending, if episodes end by luck.

        One such ending moves a value by far more than the actions differ, so they are pooled on their own, and far
        more firmly than successors are.
        """
        real, prior, own = self.prior.real, self.prior, Endings.of(self.prior.real)
        told = [source.endings for source in self.sources]
        if own.by_chance + prior.mixture_weights @ np.clip([endings.by_chance for endings in told], -4, 4) < 2:
            return None
        prior_steps = _PRIOR_STEPS * prior.mixture_weights
        usual = (real.ends.sum() + prior_steps @ [endings.rate for endings in told]) / (
            real.tries.sum() + prior_steps.sum()
        )
        hint = sum((shares[k] * prior.corrected(k, w.ending) for k, w in enumerate(self.sources)), 0 * real.tries)
        tried, slopes = np.flatnonzero(real.tries), (1, 0.5, 0) if told else (0,)
        evidence = [
            shrinkage.ending_evidence(real.tries[tried], real.ends[tried], usual + slope * hint[tried]).sum(1)
            for slope in slopes
        ]
        best = int(np.argmax([row.max() for row in evidence]))
        strength = shrinkage.firmest(evidence[best])
        return (real.ends + strength * (usual + slopes[best] * hint).clip(0, 1)) / (real.tries + strength)
