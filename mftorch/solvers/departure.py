"""How far to depart from the controller, and how much to explore, as far as the model's doubts allow.

Each candidate plays the same draws of the model and the same disturbances as the controller. It is put to use only if
its lead holds up across the draws, as in high-confidence policy improvement (Thomas et al., 2015).
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mftorch.data.samples import Samples
from mftorch.estimators.intervals import Interval
from mftorch.solvers.loop_policy import Dithered, LoopPolicy
from mftorch.worlds.closed_loop import Act, ClosedLoop
from mftorch.worlds.replayed import ReplayedWorld
from mftorch.worlds.world import World

MEMBERS = 16  # draws of the model
_EPISODES, _STEPS = 128, 16_000
_SHARES, _DOSES = (0.25, 0.5, 0.75, 1.0), (1 / 8, 1 / 16, 1 / 32, 1 / 64)
_SURE = 1.645  # standard deviations, for a 90% interval
# A bad episode is one of the worst fiftieth. Its loss is a share of the baseline's `gap`.
_BAD, _TOLERATED = 0.02, 0.035
_TOLERATED_IN_USE = 0.15  # a policy that is better on average may well lose where the controller is lucky
_NOISE_LOSS = 0.025  # on average. The lead must not be spent on noise, since the model may overrate it.
_FENCE = 1.5  # times the range of most episodes' scores
_HALVINGS = 6


class Outcome(NamedTuple):
    """Of each episode of a trial."""

    scores: np.ndarray
    crossed: np.ndarray  # it left the limits
    near: np.ndarray  # it came within the margin of them
    steps: Samples


class Shares(NamedTuple):
    """The most of its corrections that a policy may make."""

    at_all: float
    in_use: float


class Departure(NamedTuple):
    policy: LoopPolicy
    lead: Interval
    collecting: LoopPolicy  # the one to learn by, whose bad episodes are milder


class Trials:
    """Of policies against the `baseline`."""

    def __init__(self, world: World, baseline: LoopPolicy, longest: int, margin: np.ndarray, rng: np.random.Generator):
        self.world, self.baseline, self.loop, self.longest = world, baseline, baseline.loop, longest
        self.margin, self.outcomes = margin, list[tuple[LoopPolicy, float, Outcome]]()
        self.count, self.seed = int(np.clip(_STEPS // longest, MEMBERS, _EPISODES)), int(rng.integers(2**62))
        self.usual = self(baseline)
        # Each trial's reset makes the same draws.
        count, (low, high) = len(self.usual.scores), np.quantile(self.usual.scores, [0.1, 0.9])
        # A draw under which even the baseline runs away is none of the plant, and chance would decide its episodes.
        self.sane = self.usual.scores >= low - _FENCE * (high - low + 0.1 * abs(low))
        self.members = world.members[:count].copy() if isinstance(world, ReplayedWorld) else np.zeros(count, int)

    def __call__(self, policy: LoopPolicy, dither: float = 0.0) -> Outcome:
        policy = policy if policy.share else self.baseline
        for tried, noise, outcome in self.outcomes:
            if tried is policy and noise == dither:
                return outcome
        act = Dithered(policy, dither, self.world.lanes(_EPISODES), np.random.default_rng(self.seed + 1))
        self.outcomes.append((policy, dither, outcome := self._played(act)))
        return outcome

    def _played(self, act: Act) -> Outcome:
        loop, rng = self.loop, np.random.default_rng(self.seed)
        closed, rounds = ClosedLoop(self.world, loop), -(-self.count // self.world.lanes(self.count))
        steps = Samples.join([closed.episodes(act, self.count, self.longest, rng) for _ in range(rounds)])
        reached = steps.next_states[:, : loop.columns]
        near = loop.near(reached, self.margin)
        crossed = np.isin(np.arange(steps.last.sum()), steps.episode[near][loop.crossed(reached[near])])
        return Outcome(loop.task.scores(steps), crossed, np.bincount(steps.episode, near) > 0, steps)

    @cached_property
    def gap(self) -> float:
        """The scale of a loss: what the baseline gains over holding its usual action. For a poor one that is nothing,
        so it is at least what the baseline falls short of being paid its best reward at every step."""
        usual = np.median(self.loop.values(self.usual.steps.actions), 0)
        still = self._played(lambda lanes, views: self.loop.sent(views, np.tile(usual, (len(lanes), 1))))
        steps, scores = self.usual.steps, self.usual.scores
        ideal = self.loop.task.scores(replace(steps, rewards=np.full(len(steps), np.quantile(steps.rewards, 0.95))))
        return float(max(np.median(scores - still.scores), np.median(ideal - scores), scores[self.sane].std()))

    def lead(self, outcome: Outcome) -> Interval:
        """Over the baseline. The interval covers the spread among the model's draws and the luck of the episodes."""
        leads = (outcome.scores - self.usual.scores)[self.sane]
        members = np.unique(self.members[self.sane], return_inverse=True)[1]
        means = (np.bincount(members, leads) / np.bincount(members))[members]
        within = np.square(leads - means).sum() / max(len(leads) - members.max() - 1, 1)
        doubt = _SURE * (max(leads.var() - within, 0) + leads.var() / len(leads)) ** 0.5
        return Interval(leads.mean(), leads.mean() - doubt, leads.mean() + doubt)

    def tolerable(self, outcome: Outcome, loss: float = _TOLERATED) -> bool:
        bad = np.quantile((self.usual.scores - outcome.scores)[self.sane], 1 - _BAD)
        (near, crossed), (was_near, had_crossed) = (
            (one.near[self.sane].sum(), one.crossed[self.sane].sum()) for one in (outcome, self.usual)
        )
        safe = crossed <= had_crossed + had_crossed**0.5 and near <= was_near + 1 + was_near**0.5
        return bool(safe and bad <= loss * self.gap)

    def departed(self, policy: LoopPolicy, earlier: LoopPolicy | None, most: Shares, crossing: bool) -> Departure:
        """The candidates are the `earlier` policy, and the new one with shares of its departures up to `most`.

        If the real system keeps `crossing` its limits, one that keeps them far more often need not lead.
        """
        views = Samples.join([self.usual.steps, self(policy).steps]).states
        policy = replace(policy, box=np.stack([views.min(0), views.max(0)]))
        candidates = [earlier] if earlier is not None and earlier.base is not None and earlier.share else []
        shares = {min(share, most.at_all, limit) for share in _SHARES for limit in most} - {0.0}
        candidates += [self._partly(policy, share, views) for share in sorted(shares)]
        tried = [(replace(policy, share=0.0), self.usual), *((one, self(one)) for one in candidates)]
        if self.loop.table is not None and most.at_all < 1 and all(self.lead(outcome).low <= 0 for _, outcome in tried):
            tried.append((policy, self(policy)))  # another route may need every one of its turns
        risk = self.usual.crossed.mean()
        safer = [one for one in tried if crossing and risk - one[1].crossed.mean() > max(2 * _BAD, risk / 2)]

        def surest(loss: float, share: float = 1.0) -> tuple[LoopPolicy, Outcome]:
            bearable = [one for one in tried if one[0].share <= share and self.tolerable(one[1], loss)]
            return max(safer or bearable, key=lambda one: self.lead(one[1]).low)

        collecting = surest(_TOLERATED)[0]
        if not collecting.share:  # a smaller dose of the best departure still puts it to the test
            best = surest(_TOLERATED_IN_USE)[0]
            doses = (self._partly(best, share, views) for share in _DOSES if share < best.share)
            collecting = next((dose for dose in doses if self.tolerable(self(dose))), collecting)
        chosen, outcome = surest(_TOLERATED_IN_USE, most.in_use)
        return Departure(chosen, self.lead(outcome), collecting)

    def dithered(self, policy: LoopPolicy, least: float, most: float) -> tuple[LoopPolicy, Outcome]:
        """The policy with the most noise, from `least` to `most`, that is tolerable, and how it fares so."""
        calm = self(policy).scores
        for dither in most / 2 ** np.arange(_HALVINGS if most else 0):
            if dither <= least:
                break
            outcome = self(policy, dither)
            if self.tolerable(outcome) and (calm - outcome.scores)[self.sane].mean() <= _NOISE_LOSS * self.gap:
                return replace(policy, dither=float(dither)), outcome
        return replace(policy, dither=min(least, most)), self(policy, min(least, most))

    def _partly(self, policy: LoopPolicy, share: float, views: np.ndarray) -> LoopPolicy:
        """Among listed actions, a share is that of the departures with the largest leads."""
        if self.loop.table is None or share == 1:
            return replace(policy, share=share)
        values = policy.ranked(views)
        leads = values.max(1) - values[range(len(views)), self.baseline.act(views)]
        return replace(policy, share=share, margin=float(np.quantile(np.r_[0, leads[leads > 0]], 1 - share)))
