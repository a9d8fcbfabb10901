"""Whether a round's new policy replaces the one in use (champion and challenger).

A solver makes the most of its world's mistakes, so a new policy's promise is worth less than an old one's real returns.
The newest policy always collects, and is thereby tested. It is put to use at once only if its promise, less what
recent promises have fallen short by, matches the best tested policy. All scores here include the noise of collecting.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mftorch.data.samples import Samples
from mftorch.learners.base import Learner
from mftorch.learners.changes import SINCE
from mftorch.solvers.playing import Playing
from mftorch.solvers.solver import Trained
from mftorch.transfer.pairing import INCREDIBLE, SURPRISE
from mftorch.worlds.world import World

PROMISE, PROMISED, PAID, IN_USE = (f"policy/{name}" for name in ("promise", "promised", "paid", "in_use"))
_LONGEST = "policy/promise_steps"
_REMEMBERED = 3  # rounds whose shortfalls count
_SURE = 2.0  # standard errors, within which a difference is taken for luck


class Score(NamedTuple):
    mean: float
    spread: float  # among episodes
    episodes: float

    @classmethod
    def of(cls, scores: np.ndarray) -> Score:
        return cls(float(scores.mean()), float(scores.std(ddof=int(len(scores) > 1))), len(scores))

    @classmethod
    def read(cls, metrics: dict[str, Any], tag: str) -> Score | None:
        return cls(metrics[tag], metrics[f"{tag}_spread"], metrics[f"{tag}_episodes"]) if tag in metrics else None

    def metrics(self, tag: str) -> dict[str, float]:
        return {tag: self.mean, f"{tag}_spread": self.spread, f"{tag}_episodes": self.episodes}


def surprise(paid: Score, expected: Score, errors: float = _SURE) -> float:
    """By how much the real episodes beat what was expected. It is shrunk toward 0, and is 0 within so many `errors`."""
    difference, spread = paid.mean - expected.mean, max(paid.spread, expected.spread)
    luck = errors**2 * (spread**2 / paid.episodes + expected.spread**2 / expected.episodes)
    return difference * (1 - luck / difference**2) if difference**2 > luck else 0.0


class Promotion:
    """Make it as a round begins. It logs what the last promise was paid. A policy is numbered by its round."""

    def __init__(self, learner: Learner):
        self.learner, history = learner, learner.history
        self.earlier: dict[int, Trained] = {}
        # Promises and payments from before a change of the real system say nothing of it.
        self.rounds = [index for index, row in enumerate(history) if row.get(SINCE, 0) == learner.experience.start]
        if len(history) - 1 not in self.rounds or (promise := Score.read(history[-1], PROMISE)) is None:
            return
        used, collecting = learner.values, learner.behaviour_policy or learner.values
        if isinstance(used, Trained) and isinstance(collecting, Trained):  # a loop keeps its own earlier policy
            self.earlier = {int(history[-1][IN_USE]): used, len(history) - 1: collecting}
        if len(episodes := _whole(learner.collected, int(history[-1][_LONGEST]))):
            paid = Score.of(learner.task.scores(episodes))
            learner.metrics |= paid.metrics(PAID) | {PROMISED: promise.mean, SURPRISE: surprise(paid, promise)}
            count = f"{paid.episodes} episode{'s' * (paid.episodes > 1)}"
            learner.progress.say(
                f"The model promised {promise.mean:.5g}, and the real system paid {paid.mean:.5g} over {count}."
            )

    def note(self, promise: Score, in_use: int, longest: int) -> None:
        """Log what the policy that will collect promises, over episodes of at most `longest` steps."""
        self.learner.metrics |= promise.metrics(PROMISE) | {IN_USE: in_use, _LONGEST: longest}

    def chosen(self, new: Trained, solver: Playing, world: World, imitation: bool, rng: np.random.Generator) -> Trained:
        """The policy to use. If that is not the `new` one, the learner still collects by that.

        An `imitation` of a simulator has no physics to bound a promise. One beyond what the simulator promised and the
        real system has paid is therefore taken for a sign of error.
        """
        learner, seed, number = self.learner, int(rng.integers(2**62)), len(self.learner.history)

        def score(policy: Trained) -> Score:
            luck, draw = np.random.default_rng(seed), learner.task.actions.draw
            return Score.of(
                solver.checked(world, lambda at: draw(learner.behaviour(at, policy, learner.domain), luck), seed)
            )

        rounds: list[dict[str, Any]] = [*learner.history, learner.metrics]
        promise, worths = score(new), {}
        # A promise that no real step went into says nothing of those that a corrected model makes.
        recent = [index for index in self.rounds[-_REMEMBERED:] if rounds[index]["budget/target_samples"]]
        shortfall = max([0.0, *(-rounds[index + 1].get(SURPRISE, 0.0) for index in recent)])
        for index, policy in self.earlier.items():
            if policy is not new and (paid := Score.read(rounds[index + 1], PAID)) is not None:
                # Keeping a policy in error only costs a round's delay, so its returns are believed more readily.
                worths[index] = (expected := score(policy)).mean + surprise(paid, expected, 1)
                shortfall = max(shortfall, abs(surprise(paid, expected)) * (index == number - 1))
        if imitation and worths:
            ceiling = max(rounds[0].get(PROMISE, -np.inf), *(row.get(PAID, -np.inf) for row in rounds))
            shortfall = max(shortfall, 2 * (promise.mean - ceiling))
            if promise.mean - ceiling > ceiling - solver.untrained > 0:
                learner.progress.say("The model of the simulator promises the impossible, and is not used again.")
                learner.metrics[INCREDIBLE] = 1.0
                assert isinstance(learner.values, Trained)
                return self.chosen(learner.values, solver, world, False, rng)
        best = max(worths, key=lambda index: (worths[index], index), default=number)
        # A model that has not been caught out gets the benefit of the doubt.
        credit = -shortfall or _SURE * promise.spread * (2 / promise.episodes) ** 0.5
        kept = best < number and worths[best] > promise.mean + credit
        self.note(promise, best if kept else number, solver.longest(world))
        if not kept:
            return new
        learner.behaviour_policy = new
        learner.progress.say(
            f"An earlier policy, worth about {worths[best]:.5g}, stays in use while the new one is tried."
        )
        return self.earlier[best]


def _whole(steps: Samples, longest: int) -> Samples:
    """The episodes as a world scores them, cut after `longest` steps, but for one that the budget has cut short."""
    if not len(steps):
        return steps
    lengths, ages = np.bincount(steps.episode), steps.ages
    short = not steps.terminated[-1] and lengths[-1] < min(longest, lengths[:-1].max(initial=0) or longest)
    steps = replace(steps, last=steps.last | (ages == longest - 1))
    return steps[(ages < longest) & (np.arange(len(steps)) < len(steps) - short * lengths[-1])]
