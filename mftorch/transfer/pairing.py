"""Having a simulator repeat the real steps, and telling whether it differs from them at all."""

from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from mftorch.data.samples import Samples
from mftorch.estimators.exchangeability import departures, unheard_of
from mftorch.models.calibration import can_calibrate
from mftorch.models.outcomes import Endings, StepSpace
from mftorch.solvers.solver import Owner, Solver
from mftorch.tasks.adapters import shown_in_full
from mftorch.tasks.experience import episode_stream
from mftorch.tasks.probe import replay
from mftorch.tasks.system import reset_seed
from mftorch.transfer.low_fidelity import LowFidelity
from mftorch.worlds.world import StepFunction

SURPRISE = "policy/surprise"  # by how much the real returns have differed from the promise, beyond luck
_MOST_REPLAYED, _CLOSE_SHARE = 20_000, 0.8
_ROUNDING, _MODEL_ERROR = 1e-3, 0.03  # of an outcome's spread: gaps that say nothing


class By(Enum):
    """How the steps were repeated."""

    STATE = auto()  # the simulator started from each real state
    REPLAY = auto()  # the real episodes' seeds and actions led it through the same states
    MODEL = auto()  # a model of the simulator started from each real state
    SEED = auto()  # the real seeds and actions led it through other states, which share only their luck


class Stepping(NamedTuple):
    """What repeated the real steps from their own states, and so can be corrected: a simulator, or a model of it."""

    steps: list[StepFunction]  # one for each draw of its parameters
    space: StepSpace
    endings: Endings
    samples: Samples  # any of its steps

    @classmethod
    def of(cls, low: LowFidelity, steps: list[StepFunction]) -> "Stepping":
        return cls(steps, low.space, low.termination, low.samples)


class Pairing(NamedTuple):
    by: By
    draws: Samples  # equally many for each real step in turn
    valid: np.ndarray  # (N,) false for a real step that could not be repeated
    agrees: bool  # the real steps might all have been the simulator's
    model: Stepping | None = None  # where one stood in for the simulator


def pair(low: LowFidelity, solver: Solver, target: Samples, draws: int, rng: np.random.Generator) -> Pairing:
    """`target` holds the real steps, in the simulator's states."""
    layout, every, model = low.domain.layout, np.ones(len(target), bool), None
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
    elif (model := _stand_in(low, solver, rng)) is None:
        return Pairing(By.SEED, replayed, reached, False)
    else:
        drawn = model.steps[0](target.states.repeat(draws, 0), target.actions.repeat(draws, 0), rng)
        drawn = replace(drawn, terminated=(drawn.terminated > rng.random(len(drawn))).astype(float))
        by, valid, share = By.MODEL, every, _MODEL_ERROR
    if identical or not valid.any():
        return Pairing(by, drawn, valid, True, model)
    real, known = target.outcomes(layout)[valid], low.samples.outcomes(layout)
    theirs = drawn.outcomes(layout).reshape(len(target), draws, -1)[valid]
    exact = np.r_[False, True, layout.discrete]
    tolerance = (share * known.std(0) + 1e-6 * np.abs(np.c_[real[:, :2], target.next_states[valid]])) * ~exact
    points = np.c_[target.states, low.domain.actions.coordinates(target.actions)][valid]
    differs = unheard_of(real[:, 0], np.r_[known[:, 0], theirs[..., 0].ravel()])
    return Pairing(by, drawn, valid, not (differs or departures(real, theirs, points, tolerance).any()), model)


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


def _stand_in(low: LowFidelity, solver: Solver, rng: np.random.Generator) -> Stepping | None:
    """A neural model where the simulator is quick enough to teach one. Else a smooth one, if that is true to it."""
    layout = low.domain.layout
    if solver.needs_world and solver.policy is not None and can_calibrate(layout) and not layout.discrete.any():
        low.stray(solver, rng.spawn(1)[0])
        return Stepping([low.surrogate.step], low.surrogate.space, low.surrogate.endings, low.strayed)
    low.follow(solver, rng)
    return Stepping.of(low, [low.emulated]) if low.is_faithful(solver.policy) else None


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
