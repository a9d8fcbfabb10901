"""Model rollouts: to find the states that a policy will meet, and to choose among policies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.tasks.actions import draw
from mftorch.tasks.system import Policy

type Step = Callable[[np.ndarray, np.ndarray], Samples]  # one step from each of the states, with each its action
type Scores = Callable[[np.ndarray], np.ndarray]  # (N, D) states to (N, A) values, minus infinity for illegal actions

_MOST_COMPARED_ACTIONS = 8
_SELECTION_STEPS, _MOST_EPISODES, _LONGEST_EPISODE, _RISK_ROWS = 9600, 100, 400, 2000


def mixture(pools: Sequence[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` states, equally many from each pool that has any."""
    pools = [pool for pool in pools if len(pool)]
    return np.stack([rng.choice(pool, count) for pool in pools], 1).reshape(-1, pools[0].shape[1])[:count]


def walks(
    step: Step, policy: Policy, pools: Sequence[np.ndarray], count: int, length: int, rng: np.random.Generator
) -> Samples:
    """`count` steps of walks that start in the `pools` and last for at most `length` steps."""
    parts: list[Samples] = []
    walkers, states = -(-count // length), pools[0][:0]
    while (left := count - sum(map(len, parts))) > 0:
        states = np.concatenate([states, mixture(pools, walkers - len(states), rng)])[:left]
        parts.append(step(states, draw(policy(states), rng)))
        states = parts[-1].next_states[parts[-1].terminated == 0]
    return Samples.join(parts)


def jittered(states: np.ndarray, spread: np.ndarray, layout: Layout, rng: np.random.Generator) -> np.ndarray:
    return layout.moved(states, rng.normal(0, 1, states.shape) * spread * ~layout.discrete)


def compared_actions(action_count: int) -> int:
    return min(action_count, _MOST_COMPARED_ACTIONS)


def with_each_action(states: np.ndarray, legal: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each state with each of its (N, A) `legal` actions, or with some of them if there are many.

    Actions that are tried in the same states share most of a regression's error, which so leaves their gaps alone.
    """
    order = (rng.random(legal.shape) + ~legal).argsort(1)[:, :_MOST_COMPARED_ACTIONS]
    rows, places = np.nonzero(np.take_along_axis(legal, order, 1))
    return states[rows], order[rows, places]


@dataclass
class PolicySelection:
    """Model-based policy selection: greedy episodes in a model, from the same starts for every policy. `risk` says
    how much less than in the model each step may pay."""

    step: Step
    risk: Callable[[np.ndarray, np.ndarray], np.ndarray]
    pools: Sequence[np.ndarray]
    gamma: float
    horizon: int | None

    def winner(self, policies: Sequence[Scores], rng: np.random.Generator) -> int:
        """A policy must lead those before it by more than chance, and by more than the further risk that it runs."""
        length = min(self.horizon or _LONGEST_EPISODE, _LONGEST_EPISODE, 1 + int(4 / (1.0001 - self.gamma)))
        episodes = min(_SELECTION_STEPS // length, _MOST_EPISODES)
        steps, owners, discounts = self._play(policies, mixture(self.pools, episodes, rng), length)
        returns = np.bincount(owners, discounts * steps.rewards).reshape(len(policies), -1)
        few = rng.permutation(len(steps))[:_RISK_ROWS]
        risked = discounts[few] * self.risk(steps.states[few], steps.actions[few]) * len(steps) / len(few)
        risks, best = np.bincount(owners[few] // episodes, risked, len(policies)) / episodes, 0
        for index in range(1, len(policies)):
            lead = returns[index] - returns[best]
            best = index if lead.mean() > max(lead.std() / len(lead) ** 0.5, risks[index] - risks[best]) else best
        return best

    def _play(
        self, policies: Sequence[Scores], starts: np.ndarray, length: int
    ) -> tuple[Samples, np.ndarray, np.ndarray]:
        """Every step, the number of its episode, and its discount. Each policy's episodes are numbered in turn."""
        states, running = np.tile(starts, (len(policies), 1)), np.arange(len(policies) * len(starts))
        parts, owners, discounts = [], [], []
        for time in range(length):
            if not len(running):
                break
            own = np.split(states, np.searchsorted(running, len(starts) * np.arange(1, len(policies))))
            actions = [policy(part).argmax(1) for policy, part in zip(policies, own, strict=True) if len(part)]
            steps = self.step(states, np.concatenate(actions))
            parts.append(steps)
            owners.append(running)
            discounts.append(np.full(len(steps), self.gamma**time))
            states, running = steps.next_states[steps.terminated == 0], running[steps.terminated == 0]
        return Samples.join(parts), np.concatenate(owners), np.concatenate(discounts)
