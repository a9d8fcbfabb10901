"""A simulator corrected by a model of its discrepancy, as far as real steps left out bear that model out."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mftorch.data.samples import Samples
from mftorch.models.gps.calibration import Calibration
from mftorch.models.gps.outcomes import can_compare
from mftorch.models.scaling import Scaling
from mftorch.models.uncertain import Luck
from mftorch.solvers.model_rollouts import mixture
from mftorch.transfer.low_fidelity import LowFidelity
from mftorch.transfer.pairing import By, Pairing
from mftorch.transfer.stretches import Stretches, cut, thinned
from mftorch.worlds.simulated import steps_from_states
from mftorch.worlds.world import MarkovWorld, Repaid, StepFunction, World

_STARTS, _FEW_LEVELS = 200, 0.05
_CHECKED_LENGTH, _CHECKED_ROWS = 5, 1000
_MOST_ROWS = 30_000  # the latest real steps


class Corrected(NamedTuple):
    """A simulator as it stands in this round. All states are its own."""

    low: LowFidelity
    pairing: Pairing  # with its draws moved
    move: Calibration | None  # None where it is used as it is

    def world(self, target: Samples, rng: np.random.Generator) -> World:
        """For a solver that plays."""
        low, move = self.low, self.move
        if move is None:
            return low.world
        if self.pairing.by is By.REPLAY:
            return Repaid(low.world, lambda steps: move(steps).rewards)
        known = np.concatenate([low.samples.states, target.states])
        grids = _levels(known)
        firsts = [low.simulator.starts(_STARTS, rng)] * 3 + [target.first_states]

        def starts(count: int, rng: np.random.Generator) -> np.ndarray:
            return rng.permutation(mixture(firsts, 4 * count, rng))[:count]

        pool = np.concatenate([known, np.resize(target.states, (len(known) // 2, known.shape[1]))])
        (step, *rivals), horizon = _steps(low, self.pairing.by), low.probe.length or _longest(low, target)
        return CorrectedWorld(
            step, starts, horizon, pool, rivals=rivals, move=move, shown=low.simulator.shown, grids=grids
        )


def corrected(
    low: LowFidelity, pairing: Pairing, target: Samples, rewards: bool, rng: np.random.Generator
) -> Corrected:
    """Learn the discrepancy from the steps repeated. Without `rewards`, the simulator's own are ignored."""
    if pairing.by is By.SEED or pairing.agrees or not can_compare(low.domain.layout):
        return Corrected(low, pairing, None)
    rows = pairing.valid & (np.arange(len(target)) >= len(target) - _MOST_ROWS)
    real = replace(target, last=target.last | ~np.roll(rows, -1))[rows]
    draws = pairing.draws[rows.repeat(len(pairing.draws) // len(target))]
    hidden = low.simulator.clipped(draws.next_states).reshape(len(real), -1, len(low.domain.layout)).any(1)
    hidden |= low.simulator.clipped(real.next_states)
    reference = Samples.join([low.samples, draws])
    move = Calibration(low.space, real, draws, reference, copy(low.termination), rewards, hidden, rng)
    move.keep(pairing.by is not By.REPLAY and _earns_its_place(low, pairing.by, move, real, rng), rng)
    return Corrected(low, pairing._replace(draws=move(pairing.draws)), move)


def mismatch(target: Samples, pairing: Pairing, scaling: Scaling) -> float:
    """The squared error of the draws' mean reward and next state, each relative to how much it varies."""
    if pairing.by is By.SEED:
        return np.inf

    def outcomes(samples: Samples) -> list[np.ndarray]:
        change = scaling(samples.next_states) - scaling(samples.states)
        return [samples.rewards[:, None], samples.terminated[:, None], change]

    rows, draws, total = min(len(target), 2000), len(pairing.draws) // len(target), 0.0
    for real, simulated in zip(outcomes(target[-rows:]), outcomes(pairing.draws[-rows * draws :]), strict=True):
        error = ((real - simulated.reshape(rows, draws, -1).mean(1)) ** 2).mean()
        total += error / (error + real.var(0).mean() + 1e-100)
    return total


@dataclass(kw_only=True)
class CorrectedWorld(MarkovWorld):
    """An episode keeps one member of the ensemble. It also meets the model's errors on a run of real steps, in their
    order, so that they last as long as real ones do. A policy thus gains less from what the model only guesses."""

    width: int = 64
    move: Calibration
    shown: Callable[[np.ndarray], np.ndarray]
    grids: dict[int, np.ndarray]  # a column that only takes a few values is kept to them

    def __post_init__(self) -> None:
        self.luck = Luck(*np.zeros((2, self.width), int))
        assert self.pool is not None
        self.unshown = np.zeros((self.width, self.pool.shape[1]))  # what each lane's observation has clipped away

    def reset(self, lanes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.reset_to(lanes, super().reset(lanes, rng), rng)

    def reset_to(self, lanes: np.ndarray, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self.luck.members[lanes], self.luck.rows[lanes] = self.move.gap.luck(len(lanes), rng)
        self.unshown[lanes] = 0
        return states

    def advance(self, lanes: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Samples:
        self.luck.rows[lanes] += 1
        steps = super().advance(lanes, states + self.unshown[lanes], actions, rng)
        moved = self.move(steps, Luck(*(part[lanes] for part in self.luck)))
        moved, whole = replace(moved, states=states, next_states=self.shown(moved.next_states)), moved.next_states
        self.unshown[lanes] = whole - moved.next_states
        for column, values in self.grids.items():
            place = np.interp(moved.next_states[:, column], values, np.arange(len(values))) + rng.random(len(lanes))
            moved.next_states[:, column] = values[place.astype(int).clip(max=len(values) - 1)]
        return moved


def _steps(low: LowFidelity, by: By) -> list[StepFunction]:
    """What repeated the real steps: the simulator, under each draw of its parameters, or its model."""
    return [low.emulated] if by is By.MODEL else steps_from_states(low.simulator, low.spend)


def _levels(states: np.ndarray) -> dict[int, np.ndarray]:
    """The values of each column that takes only a few."""
    found = {column: np.unique(values) for column, values in enumerate(states.T)}
    return {column: values for column, values in found.items() if len(values) < _FEW_LEVELS * len(states)}


def _earns_its_place(low: LowFidelity, by: By, move: Calibration, target: Samples, rng: np.random.Generator) -> bool:
    """Whether the simulator follows real stretches more closely when each step is moved by a model that never saw
    it. A model can be right about single steps and still lead the simulator astray over several."""
    rows = thinned(cut(target, _CHECKED_LENGTH), min(_CHECKED_ROWS, max(len(low.cover) // 10, 50)))
    stretches = Stretches(target, rows, low.space.scaling, low.simulator.shown)
    step, seed = _steps(low, by)[0], rng.integers(2**62)

    def error(moving: bool) -> float:
        luck = np.random.default_rng(seed)

        def repeated(states: np.ndarray, rows: np.ndarray) -> Samples:
            steps = step(states, target.actions[rows], luck)
            return move.left_out(steps, rows) if moving else steps

        return float(np.nanmean(np.log1p(np.abs(stretches.errors(repeated, open_loop=True)[..., 1:]))))

    plain, moved = error(False), error(True)
    low.learner.metrics |= {f"correction/{low.name}/error_before": plain, f"correction/{low.name}/error_after": moved}
    return moved < plain


def _longest(low: LowFidelity, target: Samples) -> int:
    """The length of episodes that the environment cuts by itself, which a step from a chosen state does not show."""
    return int(max(np.bincount(part.episode).max() for part in (target, low.probe.episodes)))
