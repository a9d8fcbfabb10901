"""System identification: the values of a simulator's parameters under which it best repeats the real steps."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np
from scipy.stats import qmc

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.estimators.least_squares import Errors, Fit, robust_fit
from mftorch.solvers.solver import Solver
from mftorch.tasks.adapters import shown_in_full
from mftorch.tasks.probe import replay
from mftorch.tasks.simulator import Simulator
from mftorch.transfer import estimates
from mftorch.transfer.low_fidelity import LowFidelity
from mftorch.transfer.pairing import seeds_of_episodes
from mftorch.transfer.stretches import Stretches, cut, thinned

_DRAWS = 8  # of the parameters, across which a solver trains
_REPEATS = 8  # of each step, where the simulator is random
_STRETCH = 10
_REPLAYED = 10, 50, 250  # steps of each episode. Long replays have many local optima, so short ones lead the way.
_RESETS = 32  # among which to look for each real episode's start
_MOST_STEPS, _BATCH_FACTOR, _LEAST_ROWS = 60_000, 20, 30
_EVALUATIONS = 15  # about what a fit takes for each parameter
_FLOOR = 1e-3  # of an outcome's spread: errors below this say nothing
_SENSOR_NOISE = -0.15  # a sensor's error enters two successive steps with opposite signs
_FAILED = 1e3  # the error of a simulator that cannot run, in spreads


def identified(low: LowFidelity, solver: Solver, target: Samples, rng: np.random.Generator) -> LowFidelity:
    """The simulator with the values of its parameters that the real steps leave plausible. They are logged."""
    parameters = low.simulator.parameters
    if parameters is None or not len(target):
        return low
    search = _Search(low, target, solver.steps, rng)
    earlier = estimates.latest(low.learner.history, low)
    fit = search.from_states(earlier) if low.probe.settable else search.by_replay(earlier)
    if fit is None:
        return low
    intervals = fit.intervals()
    estimates.log(low, parameters.values(fit.point), parameters.values(intervals), np.ptp(intervals, axis=0))
    tuned = low.variant(parameters.values(fit.draws(_DRAWS, rng)))
    tuned.start(solver, rng)
    return tuned


def check_ranges(low: LowFidelity) -> None:
    """Step the simulator at each end of each range, so that a wrong range is found before any real step is spent."""
    if (parameters := low.simulator.parameters) is None:
        return
    rng, count = np.random.default_rng(0), len(parameters.names)
    for end in (parameters.low, parameters.high):
        for values in np.where(np.eye(count, dtype=bool), end, parameters.nominal):
            try:
                with closing(low.simulator.variant(values[None])) as simulator:
                    low.spend(len(simulator.episodes(low.domain.uniform, 1, rng, most=1)))
            except Exception as error:
                where = parameters.described(values)
                raise InputError(f"{low.simulator.role} fails with {where}, within its ranges: {error}") from error


class _Search:
    def __init__(self, low: LowFidelity, target: Samples, steps: int, rng: np.random.Generator):
        assert low.simulator.parameters is not None
        self.low, self.target, self.parameters, self.rng = low, target, low.simulator.parameters, rng
        self.seed, self.prior = int(rng.integers(2**62)), self.parameters.point(self.parameters.nominal)
        self.stretches = Stretches(target, cut(target, _STRETCH), low.space.scaling, low.simulator.shown)
        budget = min(steps // 2, _MOST_STEPS) * (_BATCH_FACTOR if low.simulator.batch else 1)
        self.most_rows = budget // (_EVALUATIONS * (1 + len(self.prior)))
        every = Samples.join([target, low.cover])
        self.spread = (self.stretches.results(every) - np.c_[0 * every.rewards, low.space.scaling(every.states)]).std(0)
        self.spread[self.spread == 0] = 1

    def from_states(self, earlier: np.ndarray | None) -> Fit | None:
        """By one-step errors. A noisy sensor would bias those, so then the simulator runs on through each stretch."""
        low, target, rows = self.low, self.target, self.stretches.rows
        repeats, smooth = self._repeats()
        rows = np.where(shown_in_full(low.simulator.env, target.states)[rows], rows, -1)
        if not (rows >= 0).any():
            return None
        stretches = replace(self.stretches, rows=thinned(rows, max(self.most_rows // repeats, _LEAST_ROWS)))

        def errors(open_loop: bool) -> Errors:
            def of(simulator: Simulator, luck: int) -> np.ndarray:
                rng = np.random.default_rng([self.seed, luck])  # the same luck at every point

                def step(states: np.ndarray, rows: np.ndarray) -> Samples:
                    low.spend(len(rows))
                    return simulator.sample(states, target.actions[rows], rng, exact=False)

                return stretches.errors(step, open_loop, repeats)

            held = stretches.rows >= 0
            return self._at(of, np.logical_and.accumulate(held, 1) if open_loop else held)

        fit = self._fit(errors(False), self._start(errors(False), earlier), smooth)
        left = np.nan_to_num(fit.errors[..., 1:]).clip(-3, 3)
        echo = (left[:, 1:] * left[:, :-1]).sum((0, 1)) / ((left**2).sum((0, 1)) + len(left))
        if np.minimum(echo, 0).mean() < _SENSOR_NOISE / 2 and (stretches.rows[:, 0] >= 0).any():
            return self._fit(errors(True), fit.point, smooth)
        return fit

    def by_replay(self, earlier: np.ndarray | None) -> Fit:
        """By replaying each episode's actions from the simulator's start that is most like its own."""
        low, target, results = self.low, self.target, self.stretches.results
        episodes, seeds = cut(target, len(target)), self._nearest_seeds()
        fit = None
        for length in dict.fromkeys(min(length, episodes.shape[1]) for length in _REPLAYED):
            rows = thinned(episodes[:, :length], max(self.most_rows // 2, _LEAST_ROWS))

            def of(simulator: Simulator, _: int, rows: np.ndarray = rows) -> np.ndarray:
                found = np.full((*rows.shape, len(self.spread)), np.nan)
                for errors, own in zip(found, rows, strict=True):
                    real = target[own[own >= 0]]
                    steps = replay(simulator, seeds[target.episode[own[0]]], real.actions)
                    low.spend(len(steps))
                    errors[: len(real)] = results(real) - results(steps)[np.arange(len(real)).clip(max=len(steps) - 1)]
                return found

            errors = self._at(of, rows >= 0)
            fit = self._fit(errors, self._start(errors, earlier) if fit is None else fit.point, low.probe.repeatable)
        assert fit is not None
        return fit

    def _repeats(self) -> tuple[int, bool]:
        """How often to repeat each step, and whether the errors then change smoothly with the parameters."""
        low, some = self.low, self.low.cover[:_LEAST_ROWS]
        first, second = (low.sample(some.states, some.actions, self.rng).next_states for _ in range(2))
        certain = np.array_equal(first, second)
        return 1 if certain else _REPEATS, certain and not low.domain.layout.discrete.all()

    def _nearest_seeds(self) -> list[int]:
        low, scaling = self.low, self.low.space.scaling
        own = list(seeds_of_episodes(low.learner, self.target).values())[:_RESETS]
        seeds = [*own, *self.rng.integers(2**31, size=_RESETS).tolist()]
        starts = scaling(np.array([low.simulator.restart(seed) for seed in seeds]))
        return [seeds[np.square(starts - first).sum(1).argmin()] for first in scaling(self.target.first_states)]

    def _at(self, errors: Callable[[Simulator, int], np.ndarray], held: np.ndarray) -> Errors:
        """The errors as a function of the point. Values at which the simulator breaks down are merely bad ones."""

        def at(point: np.ndarray, luck: int) -> np.ndarray:
            try:
                with closing(self.low.simulator.variant(self.parameters.values(point[None]))) as simulator:
                    found = errors(simulator, luck).clip(-_FAILED * self.spread, _FAILED * self.spread)
            except Exception:
                found = np.where(held[..., None], _FAILED * self.spread, np.nan)
            found[..., 0] *= self.low.domain.task.reward is None
            return found

        return at

    def _start(self, errors: Errors, earlier: np.ndarray | None) -> np.ndarray:
        """The best of the last estimate, the nominal values, and a few points spread over the ranges."""
        spread = qmc.LatinHypercube(len(self.prior), seed=self.rng).random(4 + 2 * len(self.prior))
        points = [self.prior, *spread] if earlier is None else [self.parameters.point(earlier), self.prior, *spread[:3]]
        return min(points, key=lambda point: np.nanmean(np.log1p(np.abs(errors(point, 0)) / self.spread * 10)))

    def _fit(self, errors: Errors, start: np.ndarray, smooth: bool) -> Fit:
        floor, scaling = _FLOOR * self.spread, self.stretches.scaling
        # A label is hit or missed, and a miss is no outlier. The labels' columns come last.
        labels = int((scaling.layout.high - scaling.layout.low + 1)[scaling.layout.discrete].sum())
        floor[len(floor) - labels :] = 0.5
        if scaling.layout.discrete.all():  # and a reward then comes with its label
            floor[0] = max(floor[0], np.ptp(np.r_[self.target.rewards, self.low.cover.rewards]) / 2)
        return robust_fit(errors, start, self.prior, floor, smooth)
