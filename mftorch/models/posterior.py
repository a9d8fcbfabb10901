"""What is believed of a task with discrete states, and the values that follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from mftorch.data.tally import Tally
from mftorch.estimators import shrinkage
from mftorch.estimators.control_variates import correlation
from mftorch.estimators.planning import Plan
from mftorch.estimators.shrinkage import TINY
from mftorch.models.moves import Endings, Prior, Witness, scaled
from mftorch.models.payments import Trends, fit_payments

_CAUTION = 0.5  # standard errors taken off the reward of a step whose successor is unknown
_HOPE = 2.0  # standard errors added to a value for exploring
_MOST_WORK = 1e9  # entries visited in one solution


@dataclass(frozen=True)
class Rules:
    gamma: float
    trends: Trends
    legal: Callable[[np.ndarray], np.ndarray]  # (S, A) from the states for which it must be right
    sweeps: int | None = None
    correct: bool = True  # mix the witnesses' actions and regress on their rewards
    own: bool = True  # let a pair's own real rewards override the regression


class Posterior:
    """The real tally and the witnesses, weighed against each other."""

    def __init__(self, real: Tally, witnesses: Sequence[Witness], rules: Rules):
        self.real, self.witnesses, self.rules = real, witnesses, rules
        self.prior = Prior(real, witnesses, rules.correct)
        hints, self.owners, beliefs = self.prior.hints()
        self.paid = fit_payments(real, rules.trends, hints, beliefs, rules.correct, rules.own)

    @classmethod
    def sifted(cls, real: Tally, witnesses: Sequence[Witness], rules: Rules) -> "Posterior":
        """Without the witnesses that tell nothing of either the successors or the rewards."""
        whole = cls(real, witnesses, rules)
        telling = np.abs(whole.paid.slopes) > np.maximum(
            2.5 * whole.paid.errors, 0.01 * np.abs(whole.paid.slopes).max(initial=0) + 1e-6
        )
        useful = (whole.prior.says > 0.1 / max(len(witnesses), 1)) | (np.bincount(whole.owners, telling) > 0)
        return (
            whole if useful.all() else cls(real, [w for w, kept in zip(witnesses, useful, strict=True) if kept], rules)
        )

    @cached_property
    def shares(self) -> np.ndarray:
        """(K, S * A) each witness's share of each pair's posterior chances."""
        return self.prior.shares * self.prior.strength / (self.prior.strength + self.real.tries)

    def ending(self, shares: np.ndarray) -> np.ndarray | None:
        """(S * A,) the chances of ending, if episodes end by luck.

        One such ending moves a value by far more than the actions differ, so they are pooled on their own, and far
        more firmly than successors are.
        """
        real, prior, own = self.real, self.prior, Endings.of(self.real)
        told = [witness.endings for witness in self.witnesses]
        if own.by_chance + prior.says @ np.clip([endings.by_chance for endings in told], -4, 4) < 2:
            return None
        usual = (real.ends.sum() + 10 * prior.says @ [e.rate for e in told]) / (
            real.counts.sum() + 10 * prior.says.sum()
        )
        hint = sum((shares[k] * prior.corrected(k, w.ending) for k, w in enumerate(self.witnesses)), 0 * real.tries)
        tried, slopes = np.flatnonzero(real.tries), (1, 0.5, 0) if told else (0,)
        evidence = [
            shrinkage.ending_evidence(real.tries[tried], real.ends[tried], usual + slope * hint[tried]).sum(1)
            for slope in slopes
        ]
        best = int(np.argmax([row.max() for row in evidence]))
        strength = shrinkage.firmest(evidence[best])
        return (real.ends + strength * (usual + slopes[best] * hint).clip(0, 1)) / (real.tries + strength)


class Solution:
    """The optimal values of a posterior in which the witnesses have these (K, S * A) `shares`.

    `pay` may change the (S * A,) mean rewards.
    """

    def __init__(self, posterior: Posterior, shares: np.ndarray, pay: Callable[[np.ndarray], np.ndarray] | None = None):
        self.posterior, self.shares = posterior, shares
        real, prior, rules, paid = posterior.real, posterior.prior, posterior.rules, posterior.paid
        (states, _), shape = real.shape, real.shape
        each = (1 - shares.sum(0)).clip(min=0) / (real.tries + prior.strength * (prior.unknown + prior.siblings))
        self.unknown = each * prior.strength * prior.unknown
        nearby = each * prior.strength * prior.siblings / np.maximum(prior.sibling_tries, 1)
        self.chances: csr_array = scaled(real.chances, each * real.tries) + scaled(prior.sibling_counts, nearby)
        for share, chances in zip(shares, prior.chances, strict=True):
            self.chances += scaled(chances, share)

        # The steps that show what an unknown successor is like.
        seen = [tally[:: 1 + len(tally) // 10_000] for tally in (real, *(w.tally for w in posterior.witnesses))]
        seen = Tally.join(seen[:1] if len(real) >= 30 else seen)
        self.seen, origins, goes_on = seen, seen.pairs // shape[1], seen.outcomes < states
        arrivals = np.bincount(seen.outcomes, seen.counts, 2 * states) / max(seen.counts.sum(), 1)
        lasting = arrivals[:states].sum()
        reached = np.flatnonzero((np.bincount(self.chances.indices, minlength=2 * states) + arrivals)[:states])
        self.barred = np.where(rules.legal(reached), 0, -np.inf)
        onward, leak, ending = self.chances, self.unknown * lasting, posterior.ending(prior.shares * (shares > 0))
        self.lucky = ending is not None
        if ending is not None:
            known = self.chances @ (np.arange(2 * states) < states)
            scale = (1 - ending) / (known + leak + TINY)
            onward, leak = scaled(onward, scale * (known > 0)), np.where(known > 0, leak * scale, 1 - ending)

        def rewarded(blind: np.ndarray | float) -> np.ndarray:
            means = paid.mean.pair + self.chances @ paid.mean.arrival + self.unknown * blind
            return (means if pay is None else pay(means)).reshape(shape)

        self.rewards, leak = rewarded(arrivals @ paid.mean.arrival), leak.reshape(shape)
        self.unit = (
            float(np.ptp(self.rewards))
            if np.ptp(self.rewards) > 1e-6 * np.abs(self.rewards).max()
            else float(np.abs(self.rewards).max()) or 1.0
        )
        pool = arrivals[:states] / (lasting + TINY)
        self.plan = Plan(self.rewards + self.barred, onward, 0 * leak, leak, pool, reached, rules.gamma)
        self.worth = self._solved(np.zeros(states))
        before, after = self.worth[origins[goes_on]], self.worth[seen.outcomes[goes_on]]
        self.local = len(before) < 3 or np.ptp(after) < 1e-6 * self.unit or correlation(before, after) > 0.4
        if self.local and len(seen):
            # Steps lead to states like their own. An unknown one counts as standing still, never as a short cut.
            here = paid.mean.arrival[:states].repeat(shape[1])
            if rules.trends.features.shape[1] > 1 and self.unknown.mean() > 0.01:
                gains = paid.mean.arrival[seen.outcomes] - here[seen.pairs]
                here += rules.trends.by_pair(seen.pairs, gains, np.ones(len(seen)))
            self.rewards = rewarded(here - _CAUTION * np.sqrt(paid.variance.pair))
            stay = leak if self.lucky else np.where(self.worth[:, None] > 0, leak, self.unknown.reshape(shape))
            self.plan = self.plan._replace(rewards=self.rewards + self.barred, stay=stay, far=0 * leak)
            self.worth = self._solved(self.worth)
        self.values = self.rewards + rules.gamma * self.plan.continuation(self.worth)

    def hopes(self) -> tuple[np.ndarray, np.ndarray]:
        """Two (S, A) arrays, by whose sum to explore: the values of heading for the pair that might be best, and
        the bonus for each pair's own uncertainty. A plan collects one bonus only, so it never pays to linger."""
        posterior, plan, shape = self.posterior, self.plan, self.values.shape
        variance, samples = posterior.paid.variance, (posterior.real.tries + posterior.prior.strength).reshape(shape)
        worth = self.worth - plan.pool @ self.worth
        mass, first, second = (plan.continuation(worth**power) for power in range(3))
        if self.lucky:
            spread = second - first**2 / (mass + TINY)
        else:
            spread = plan.continuation(self.worth**2) - plan.continuation(self.worth) ** 2
        surprise = plan.pool @ worth**2 + self.unit**2 if self.local else 0.0
        doubt = (spread.clip(min=0) + self.unknown.reshape(shape) * surprise) / (samples + 1)
        doubt += (variance.pair + self.chances @ variance.arrival).reshape(shape)
        bonus = _HOPE * np.sqrt(doubt)
        hoped = self._solved(self.worth, (self.values + bonus + self.barred).max(1))
        return self.rewards + plan.gamma * plan.continuation(hoped), bonus

    def _solved(self, start: np.ndarray, least: np.ndarray | None = None) -> np.ndarray:
        plan = self.plan
        work = plan.onward.nnz + len(plan.reached) * plan.rewards.shape[1] + 1
        sweeps = self.posterior.rules.sweeps or int(np.clip(_MOST_WORK / work, 100, 20_000))
        return plan.solve(start, self.unit * max(1e-9, 1e-10 * work), sweeps, least)
