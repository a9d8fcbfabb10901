"""Having a simulator repeat the real steps, and telling whether it differs from them at all."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from mftorch.data.samples import Samples
from mftorch.estimators.exchangeability import departures, unheard_of
from mftorch.solvers.solver import Solver
from mftorch.tasks.adapters import shown_in_full
from mftorch.tasks.experience import episode_stream
from mftorch.tasks.probe import replay
from mftorch.tasks.system import reset_seed
from mftorch.transfer.low_fidelity import LowFidelity

_MOST_REPLAYED = 20_000
_ROUNDING, _MODEL_ERROR = 1e-3, 0.03  # of an outcome's spread: gaps that say nothing


class By(Enum):
    """How the steps were repeated."""

    STATE = auto()  # the simulator started from each real state
    REPLAY = auto()  # the real episodes' seeds and actions led it through the same states
    MODEL = auto()  # a model of the simulator started from each real state
    SEED = auto()  # the real seeds and actions led it through other states, which share only their luck


class Pairing(NamedTuple):
    by: By
    draws: Samples  # equally many for each real step in turn
    valid: np.ndarray  # (N,) false for a real step that could not be repeated
    agrees: bool  # the real steps might all have been the simulator's


def pair(low: LowFidelity, solver: Solver, target: Samples, draws: int, rng: np.random.Generator) -> Pairing:
    """`target` holds the real steps, in the simulator's states."""
    layout, every = low.domain.layout, np.ones(len(target), bool)
    replayed, reached = _replayed(low, target)
    same_states = reached.all() and low.simulator.same(replayed.next_states, target.next_states)
    same_states = bool(same_states and (replayed.terminated == target.terminated).all())
    identical = same_states and np.allclose(replayed.rewards, target.rewards, 1e-6, 1e-6 * target.rewards.std())
    if low.probe.settable:
        if len(new := target[len(low.paired) // draws :]):
            repeats = low.sample(new.states.repeat(draws, 0), new.actions.repeat(draws, 0), rng)
            low.paired = Samples.join([low.paired, repeats])
        by, drawn, valid, share = By.STATE, low.paired, shown_in_full(low.simulator.env, target.states), _ROUNDING
    elif same_states:
        return Pairing(By.REPLAY, replayed, every, identical)
    else:
        low.follow(solver, rng)
        if not low.is_faithful(solver.policy) or low.emulator is None:
            return Pairing(By.SEED, replayed, reached, False)
        drawn = low.emulator.play(target.states.repeat(draws, 0), target.actions.repeat(draws, 0), rng, 0.0)
        by, valid, share = By.MODEL, every, _MODEL_ERROR
    if identical or not valid.any():
        return Pairing(by, drawn, valid, True)
    real, known = target.outcomes(layout)[valid], low.samples.outcomes(layout)
    theirs = drawn.outcomes(layout).reshape(len(target), draws, -1)[valid]
    exact = np.r_[False, True, layout.discrete]
    tolerance = (share * known.std(0) + 1e-6 * np.abs(np.c_[real[:, :2], target.next_states[valid]])) * ~exact
    points = np.c_[target.states, low.domain.actions.coordinates(target.actions)][valid]
    differs = unheard_of(real[:, 0], np.r_[known[:, 0], theirs[..., 0].ravel()])
    return Pairing(by, drawn, valid, not (differs or departures(real, theirs, points, tolerance).any()))


def _replayed(low: LowFidelity, target: Samples) -> tuple[Samples, np.ndarray]:
    """The simulator's step for each real one under the same seed and actions, and (N,) where there is one."""
    learner, simulator = low.learner, low.simulator
    replayed, reached = target[np.arange(len(target))], np.zeros(len(target), bool)
    ends, played = np.flatnonzero(target.last) + 1, learner.ledger.high_episodes
    # The episodes that were played come last, after any logs.
    for number, start, end in zip(range(played - 1, -1, -1), np.r_[0, ends[:-1]][::-1], ends[::-1], strict=False):
        if not low.probe.repeatable or reached.sum() > _MOST_REPLAYED:
            break
        steps = replay(simulator, reset_seed(episode_stream(learner.seed, number)), target.actions[start:end])
        low.spend(len(steps))
        rows = slice(start, start + len(steps))
        for name in ("states", "rewards", "next_states", "terminated"):
            getattr(replayed, name)[rows] = getattr(steps, name)
        reached[rows] = True
        if low.probe.settable and not simulator.same(steps.next_states, target.next_states[rows]):
            break
    return replayed, reached
