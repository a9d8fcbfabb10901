"""Whether real counts could have come from the system that a cheap tally describes, rare events included."""

from dataclasses import replace

import numpy as np
from scipy import stats
from scipy.sparse import csr_array

from mftorch.data.tally import Tally
from mftorch.estimators.exchangeability import LEVEL, rate_ratio

_RESAMPLES, _MOST_STEPS = 400, 2000
_RARE_SKEW, _LEAST_DRAWS = 2.2, 20  # beyond an exponential distribution's skew, a reward has rare events


def moves_agree(real: Tally, cheap: Tally) -> bool:
    """By how likely the real outcomes are, and how often they repeat, beside outcomes drawn from the cheap tally."""
    if not cheap.tries[real.pairs].all():
        return False
    steps = np.arange(len(real)).repeat(real.counts.astype(int))
    steps = steps[:: 1 + len(steps) // _MOST_STEPS]
    pairs, rng = real.pairs[steps], np.random.default_rng(0)
    tries, firsts = cheap.tries[pairs], np.cumsum(cheap.tries) - cheap.tries
    drawn = np.searchsorted(
        cheap.counts.cumsum(), firsts[pairs] + rng.random((_RESAMPLES, len(pairs))) * tries, "right"
    )
    counts = csr_array((cheap.counts, (cheap.pairs, cheap.outcomes)), cheap.chances.shape)[pairs, real.outcomes[steps]]
    # A drawn outcome is judged without the sample that it was drawn from, as a real one is.
    chances = np.r_[[(counts + 0.1) / (tries + 0.1)], (cheap.counts[drawn] - 0.9) / (tries - 0.9)]
    outcomes = np.r_[[real.outcomes[steps]], cheap.outcomes[drawn]]
    ordered = np.sort(pairs * 2 * cheap.shape[0] + outcomes, 1)
    repeats = (np.diff(ordered, axis=1) == 0).sum(1)
    for statistic in (np.log(chances).sum(1), repeats):
        if abs(statistic[0] - statistic[1:].mean()) > stats.norm.isf(LEVEL / 4) * statistic[1:].std() + 1e-9:
            # Where few outcomes are in doubt the statistic is far from normal, so the draws must also rule it out.
            beyond = min((statistic[1:] <= statistic[0]).mean(), (statistic[1:] >= statistic[0]).mean())
            if beyond <= LEVEL:
                return False
    return True


def rewards_agree(real: Tally, cheap: Tally) -> bool:
    """By each pair's mean error, in units of the noise that the cheap tally shows there."""
    if not cheap.tries[real.pairs].all():
        return False
    expected, seen = _entry_means(real, cheap)
    pairs = np.unique(real.pairs)
    within = np.bincount(cheap.pairs, cheap.scatter, len(cheap.tries))[pairs] / cheap.tries[pairs]
    whole = (cheap.by_pair(cheap.rewards**2) / np.maximum(cheap.tries, 1) - _pair_means(cheap) ** 2)[pairs].clip(min=0)
    variance = (within + whole * (real.by_pair(~seen)[pairs] > 0)) * (1 / real.tries[pairs] + 1 / cheap.tries[pairs])
    errors = real.by_pair(real.rewards - expected)[pairs] / real.tries[pairs]
    errors *= np.abs(errors) > 1e-6 * np.abs(real.rewards).max()
    if (errors[variance == 0] != 0).any():
        return False
    scores = errors[variance > 0] / np.sqrt(variance[variance > 0])
    if not len(scores):
        return True
    chances = stats.chi2.sf(scores @ scores, len(scores)), 2 * stats.norm.sf(abs(scores.sum()) / len(scores) ** 0.5)
    return bool(min(chances) > LEVEL / 2)


def with_cheap_tails(steps: Tally, cheap: Tally) -> Tally:
    """Real `steps`, one entry each, whose rewards hold the cheap tally's share of rare events and not their own luck.

    A strongly skewed reward is taken for a usual value and a rare jump. If the real steps show such jumps too seldom or
    too often, they stay as they are.
    """
    tries, size = np.maximum(cheap.tries, 1), len(cheap.tries)
    variance, third = (np.bincount(cheap.pairs, moment, size) / tries for moment in (cheap.scatter, cheap.skew))
    skew = third / np.maximum(variance, 1e-100) ** 1.5
    rare = ((np.abs(skew) > _RARE_SKEW) & (tries >= _LEAST_DRAWS) & (variance > 0))[steps.pairs]
    if not rare.any():
        return steps
    skew, variance, means = skew[steps.pairs], variance[steps.pairs], _entry_means(steps, cheap)[0]
    chance = (1 - np.abs(skew) / np.sqrt(skew**2 + 4)) / 2 * rare
    jump = np.sign(skew) * np.sqrt(variance / np.maximum(chance * (1 - chance), 1e-12))
    seen = rare & ((steps.rewards - means) * np.sign(skew) > np.abs(jump) / 2)
    if rate_ratio(seen.sum(), chance.sum()) != 1:
        return steps
    return replace(steps, rewards=np.where(seen, means, steps.rewards + chance * jump))


def _pair_means(tally: Tally) -> np.ndarray:
    return tally.by_pair(tally.rewards) / np.maximum(tally.tries, 1)


def _entry_means(real: Tally, cheap: Tally) -> tuple[np.ndarray, np.ndarray]:
    """The cheap tally's mean reward for each real entry, and whether it has that very outcome and not just the pair."""
    ours, theirs = (tally.pairs * 2 * cheap.shape[0] + tally.outcomes for tally in (real, cheap))
    places = np.searchsorted(theirs, ours).clip(max=len(theirs) - 1)
    seen = theirs[places] == ours
    return np.where(seen, cheap.rewards[places], _pair_means(cheap)[real.pairs]), seen
