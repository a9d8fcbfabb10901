"""The values that follow from a posterior over a discrete task, and how unsure they are."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from mftorch.data.tally import Tally
from mftorch.estimators.control_variates import correlation
from mftorch.estimators.planning import Plan
from mftorch.estimators.shrinkage import TINY
from mftorch.models.counts.moves import scaled
from mftorch.models.counts.posterior import Posterior

_CAUTION = 0.5  # standard errors taken off the reward of a step whose successor is unknown
_OPTIMISM = 2.0  # standard errors added to a value for exploring
_FEW_SUCCESSORS = 4  # as a variety
_MOST_WORK = 1e9  # entries visited in one solution
_ENOUGH_STEPS, _MOST_STEPS = 30, 10_000  # to tell what a step is like in general


class Solution:
    """The optimal values of a posterior in which the sources have these (K, S * A) `shares`.

    An unknown successor is first taken for a typical one. But if steps are `local`, leading to few states or to
    ones worth about as much as their own, that would make it a short cut, and so it counts as standing still.
    `pay` may change the (S * A,) mean rewards.
    """

    def __init__(self, posterior: Posterior, shares: np.ndarray, pay: Callable[[np.ndarray], np.ndarray] = np.asarray):
        self.posterior, self.shares = posterior, shares
        rules, paid, (states, actions) = posterior.rules, posterior.paid.mean, posterior.real.shape
        self.chances, self.unknown = self._mixed()
        tallies = [posterior.real, *(source.tally for source in posterior.sources)]
        tallies_seen = tallies[:1] if len(posterior.real) >= _ENOUGH_STEPS else tallies
        seen = Tally.join([tally[:: 1 + len(tally) // _MOST_STEPS] for tally in tallies_seen])
        typical = seen.arrivals / max(seen.counts.sum(), 1)
        reached = np.flatnonzero(np.bincount(self.chances.indices, minlength=states)[:states] + typical[0])
        barred = np.where(rules.legal(reached), 0, -np.inf)
        onward, leak = self._onward(self.unknown * typical[0].sum())
        lasts = np.ones((states, 1)) if rules.due is None else 1.0 - rules.due[:, None]
        if rules.due is not None:
            onward, leak = scaled(onward, lasts.repeat(actions)), leak * lasts

        def rewarded(blind: np.ndarray | float) -> np.ndarray:
            return pay(paid.pair + self.chances @ paid.arrival + self.unknown * blind).reshape(barred.shape)

        self.rewards, pool = rewarded(typical.ravel() @ paid.arrival), typical[0] / (typical[0].sum() + TINY)
        shown = next((tally.rewards for tally in tallies if tally.rewards.any()), np.ones(1))
        self.unit = float(max(np.ptp(self.rewards), np.ptp(shown) or np.abs(shown).max()))  # of reward
        self.plan = Plan(self.rewards + barred, onward, 0 * leak, leak, pool, reached, rules.gamma)
        self.state_values = self._solved(np.zeros(states))

        lasting = seen[seen.outcomes < states]
        before, after = self.state_values[lasting.pairs // actions], self.state_values[lasting.outcomes]
        scattered = max(posterior.real.variety, posterior.prior.variety) > _FEW_SUCCESSORS and len(lasting) > 2
        self.local = not scattered or correlation(before, after) > 0.4
        if self.local and len(seen):
            self.rewards = rewarded(self._blind_arrivals(seen))
            # Nor may the chance of its ending the episode make an unknown step attractive.
            stay = np.where(
                self.lucky | (self.state_values[:, None] > 0), leak, self.unknown.reshape(leak.shape) * lasts
            )
            self.plan = self.plan._replace(rewards=self.rewards + barred, stay=stay, far=0 * leak)
            self.state_values = self._solved(self.state_values)
        self.values = self.rewards + rules.gamma * self.plan.continuation(self.state_values)
        self.legal_values = self.values + barred

    @cached_property
    def bonus(self) -> np.ndarray:
        """(S, A) how much better than its value each pair may well be, by the spread of its known outcomes."""
        posterior, plan, variance = self.posterior, self.plan, self.posterior.paid.variance
        state_values = self.state_values - self.lucky * (plan.pool @ self.state_values)
        mass = plan.continuation(np.ones(len(state_values))) + TINY if self.lucky else 1
        spread = (plan.continuation(state_values**2) - plan.continuation(state_values) ** 2 / mass).clip(min=0)
        uncertainty = spread.ravel() / (posterior.real.tries + posterior.prior.strength + 1)
        uncertainty += variance.pair + self.chances @ variance.arrival + self.unknown * variance.arrival.mean()
        return _OPTIMISM * np.sqrt(uncertainty).reshape(spread.shape)

    @cached_property
    def surprise(self) -> np.ndarray:
        """(S, A) a further bonus, because a step may do what nothing foretold: pay a prize or end a costly episode.

        However right the sources have been, that is worth checking once there are about as many samples as pairs.
        """
        tries, pool, state_values = self.posterior.real.tries, self.plan.pool, self.state_values
        stakes = pool @ ((state_values - pool @ state_values) ** 2 + state_values.clip(max=0) ** 2) + self.unit**2
        overdue = min(tries.sum() / (len(self.plan.reached) * self.values.shape[1] + 1), 1) ** 2
        samples = tries + self.posterior.prior.strength + 1
        odds = np.where(tries > 0, self.unknown / samples, 1 / samples + overdue)
        return _OPTIMISM * np.sqrt(stakes * odds).reshape(self.values.shape)

    @property
    def directed(self) -> bool:
        """Whether it takes a plan to reach a state, so that luck will not bring the unexplored ones round."""
        return self.local and not self.lucky

    def seeking(self, bonus: np.ndarray) -> np.ndarray:
        """(S, A) the values of heading for the pair whose `bonus` promises most, and collecting that one alone.

        A sum of bonuses would make it pay to linger.
        """
        optimistic = self._solved(self.state_values, (self.legal_values + bonus).max(1), 1e-4)
        return self.rewards + self.plan.gamma * self.plan.continuation(optimistic)

    def on_trust(self, untried: np.ndarray) -> np.ndarray:
        """(S,) whether the greedy policy goes on from each state to `untried` pairs that it takes on trust."""
        greedy = np.arange(untried.shape[1]) == self.legal_values.argmax(1)[:, None]
        counted = np.where(greedy, untried & (self.shares.sum(0).reshape(greedy.shape) > 0.5), -np.inf)
        return self.plan._replace(rewards=counted).solve(0 * self.state_values, 0.01, 100) > 0.5

    @property
    def work(self) -> int:
        """The entries that one sweep visits."""
        return self.plan.onward.nnz + len(self.plan.reached) * self.plan.rewards.shape[1] + 1

    def _mixed(self) -> tuple[csr_array, np.ndarray]:
        """The (S * A, 2 S) chances of the outcomes, and the (S * A,) chance that is left for unknown ones."""
        real, prior = self.posterior.real, self.posterior.prior
        each = (1 - self.shares.sum(0)).clip(min=0) / (real.tries + prior.strength * (prior.unknown + prior.siblings))
        nearby = each * prior.strength * prior.siblings / np.maximum(prior.sibling_tries, 1)
        own = scaled(real.chances, each * real.tries) + scaled(prior.sibling_counts, nearby)
        return sum(map(scaled, prior.chances, self.shares, strict=True), own), each * prior.strength * prior.unknown

    def _onward(self, leak: np.ndarray) -> tuple[csr_array, np.ndarray]:
        """The chances, and the (S, A) `leak` to unknown states, scaled to endings that are a matter of luck."""
        shape = self.posterior.real.shape
        ending = self.posterior.ending(self.posterior.prior.shares * (self.shares > 0))
        self.lucky = ending is not None
        if ending is None:
            return self.chances, leak.reshape(shape)
        known = self.chances @ (np.arange(2 * shape[0]) < shape[0])
        scale = (1 - ending) / (known + leak + TINY) * (known > 0)
        return scaled(self.chances, scale), (1 - ending - known * scale).clip(min=0).reshape(shape)

    def _blind_arrivals(self, seen: Tally) -> np.ndarray:
        """(S * A,) a cautious guess at what arriving pays, where a local step's successor is unknown."""
        paid, trends = self.posterior.paid, self.posterior.rules.trends
        here = paid.mean.arrival[: trends.states].repeat(trends.actions)
        if trends.features.shape[1] > 1 and self.unknown.mean() > 0.01:
            here += trends.by_pair(seen.pairs, paid.mean.arrival[seen.outcomes] - here[seen.pairs], np.ones(len(seen)))
        return here - _CAUTION * np.sqrt(paid.variance.pair)

    def _solved(self, start: np.ndarray, least: np.ndarray | None = None, tolerance: float = 1e-9) -> np.ndarray:
        sweeps = self.posterior.rules.sweeps or int(np.clip(_MOST_WORK / self.work, 100, 20_000))
        return self.plan.solve(start, self.unit * max(tolerance, 1e-10 * self.work), sweeps, least)
