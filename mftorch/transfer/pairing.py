"""Having a simulator repeat the real steps, and telling whether it differs from them at all."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from mftorch.data.samples import Samples
from mftorch.estimators.exchangeability import departures, unheard_of
from mftorch.solvers.solver import Owner, Solver
from mftorch.tasks.adapters import shown_in_full
from mftorch.tasks.experience import episode_stream
from mftorch.tasks.probe import replay
from mftorch.tasks.system import reset_seed
from mftorch.transfer.low_fidelity import LowFidelity

INCREDIBLE = "policy/incredible"  # marks a round whose policy lived off the mistakes of the simulator's model
SURPRISE = "policy/surprise"  # by how much the real episodes beat their promise, beyond luck
_MOST_REPLAYED, _CLOSE_SHARE = 20_000, 0.8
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
    same_states, identical = _compared(low, target, replayed) if reached.all() else (False, False)
    if low.probe.settable:
        if len(new := target[len(low.paired) // draws :]):
            asked = 1 if low.probe.deterministic else draws
            repeats = low.sample(new.states.repeat(asked, 0), new.actions.repeat(asked, 0), rng)
            low.paired = Samples.join([low.paired, repeats[np.arange(len(repeats)).repeat(draws // asked)]])
        by, drawn, valid, share = By.STATE, low.paired, shown_in_full(low.simulator.env, target.states), _ROUNDING
    elif same_states:
        return Pairing(By.REPLAY, replayed, every, identical)
    else:
        low.follow(solver, rng)
        if any(INCREDIBLE in row for row in low.learner.history) or not low.is_faithful(solver.policy):
            return Pairing(By.SEED, replayed, reached, False)
        drawn = low.emulated(target.states.repeat(draws, 0), target.actions.repeat(draws, 0), rng)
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


def _compared(low: LowFidelity, target: Samples, replayed: Samples) -> tuple[bool, bool]:
    """Whether the replay went through the real states, and whether it also paid the real rewards."""
    if low.simulator.draws is not None and not low.probe.settable:
        # Fitted parameters are right to a few digits at best, and an impact magnifies the rest.
        real, theirs = (np.c_[part.rewards, low.space.scaling(part.next_states)] for part in (target, replayed))
        close = (np.abs(real - theirs) <= _MODEL_ERROR * real.std(0) + 1e-9).mean(0) >= _CLOSE_SHARE
        return bool(close[1:].all()), bool(close.all())
    same = low.simulator.same(replayed.next_states, target.next_states)
    same = same and bool((replayed.terminated == target.terminated).all())
    return same, same and np.allclose(replayed.rewards, target.rewards, 1e-6, 1e-6 * target.rewards.std())


def seeds_of_episodes(learner: Owner, target: Samples) -> dict[int, int]:
    """The seed of each episode that was played, the latest first. They come last, after any logs."""
    numbers = zip(range(target.last.sum())[::-1], range(learner.ledger.high_episodes)[::-1], strict=False)
    return {episode: reset_seed(episode_stream(learner.seed, number)) for episode, number in numbers}


def _replayed(low: LowFidelity, target: Samples) -> tuple[Samples, np.ndarray]:
    """The simulator's step for each real one under the same seed and actions, and (N,) where there is one."""
    learner, simulator = low.learner, low.simulator
    replayed, reached = target[np.arange(len(target))], np.zeros(len(target), bool)
    bounds = np.r_[0, np.flatnonzero(target.last) + 1]
    for episode, seed in seeds_of_episodes(learner, target).items():
        start, end = bounds[episode : episode + 2]
        if not low.probe.repeatable or reached.sum() > _MOST_REPLAYED:
            break
        steps = low.domain.task.paid(replay(simulator, seed, target.actions[start:end]))
        low.spend(len(steps))
        rows = slice(start, start + len(steps))
        for name in ("states", "rewards", "next_states", "terminated"):
            getattr(replayed, name)[rows] = getattr(steps, name)
        reached[rows] = True
        if low.probe.settable and not simulator.same(steps.next_states, target.next_states[rows]):
            break
    return replayed, reached
