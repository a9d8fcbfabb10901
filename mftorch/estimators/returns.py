"""Returns of episodes that are stored one after another."""

import math

from torch import Tensor


def accumulate(terms: Tensor, carry: Tensor) -> Tensor:
    """The solution of `x[t] = terms[t] + carry[t] * x[t + 1]`, in log N passes. A zero carry ends a sum."""
    total, carry, span = terms.clone(), carry.clone(), 1
    while span < len(total):
        total[:-span] += carry[:-span] * total[span:]
        carry[:-span] = carry[:-span] * carry[span:]
        span *= 2
    return total


def following(values: Tensor) -> Tensor:
    """Each row's successor. The last row has none, and its entry must be given no weight."""
    return values.roll(-1, 0)


def traces(policy: Tensor, behaviour: Tensor, trace: float) -> Tensor:
    """(N, A) Retrace's `trace * min(1, policy / behaviour)`: how far a return is followed past each action."""
    return trace * (policy / behaviour.clamp(min=1e-12)).clamp(max=1)


def advantages(values: Tensor, policy: Tensor) -> tuple[Tensor, Tensor]:
    """The policy's average (N,) of the action values (N, A), and each action's lead (N, A) over it."""
    average = (policy * values).sum(1)
    return average, values - average[:, None]


def lambda_returns(rewards: Tensor, discounts: Tensor, next_values: Tensor, follow: Tensor, drift: Tensor) -> Tensor:
    """Off-policy lambda-returns, all arguments (N,):

        G[t] = r[t] + discount[t] * (V' + follow[t] * (G[t + 1] - V') - drift[t])

    `discounts` is 0 at a terminal step and gamma elsewhere, at a time limit too. `follow` is the trace of the
    next action, 0 at the end of an episode. `drift` is the behaviour's mean of trace times advantage in the
    next state, which is 0 on-policy. The expectation is that of Retrace (Munos et al., 2016).
    """
    return accumulate(rewards + discounts * ((1 - follow) * next_values - drift), discounts * follow)


def value_bounds(rewards: Tensor, discounts: Tensor, gamma: float, steps: int) -> tuple[float, float]:
    """The range that any value lies in. With gamma 1, that of a sum of `steps` rewards."""
    low, high = float(rewards.min()), float(rewards.max())
    length = 1 / (1 - gamma) if gamma < 1 else steps
    if bool((discounts < gamma * 0.999).any()):
        return min(low, low * length), max(high, high * length)
    return low * length, high * length


def iterations_for(gamma: float, rows: int) -> int:
    """Enough Bellman iterations to leave a thousandth of the value out, if that is affordable at this size."""
    needed = math.log(1e-3) / math.log(gamma) if 0 < gamma < 1 else 1 if gamma == 0 else math.inf
    return math.ceil(min(max(needed, 12), max(180, min(1000, 1e6 / rows))))
