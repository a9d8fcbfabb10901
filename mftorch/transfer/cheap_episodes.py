"""Whole episodes of the cheap data in the task's loop, and the model of the plant that is learned from them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.estimators.memory import memory_length
from mftorch.models.plant import Plant, PlantModel
from mftorch.solvers.departure import Trials
from mftorch.solvers.loop_policy import Dithered, LoopPolicy
from mftorch.solvers.solver import Owner, Problem, Solver
from mftorch.tasks.domain import Domain
from mftorch.transfer.calibrating import Simulating
from mftorch.transfer.identification import check_ranges, identified
from mftorch.transfer.low_fidelity import LowFidelity
from mftorch.transfer.source_samples import source_samples
from mftorch.worlds.closed_loop import ClosedLoop
from mftorch.worlds.replayed import ReplayedWorld
from mftorch.worlds.world import World

MOST_STEPS = 48_000  # of all simulators together
DIRECT_STEPS = 200_000  # with such a budget, a simulator can be solved itself
_LEAST_LAGS, _LEAST_HORIZON, _MOST_HORIZON, _LEAST_EPISODES = 2, 20, 1000, 20
_SPREADS = 3.0  # of the controller's actions make a unit
_WIDEST = 0.6  # the most noise of a cheap episode, in units
_FAITHFUL = 0.2  # of what a policy gains over standing still, by which the model may misjudge its score
_ASTRAY, _LEAST_KEPT = 1.0, 0.3  # of the range of the controller's own episodes; of the steps
_MODEL_STREAM = 7


class Unsolved(Solver):
    """Stands in for the solver where a transfer works on plain states, which the loop's policy does not take."""

    name, title, plays, cover_steps = "none", "nothing", True, 200

    def solve(self, problem: Problem, rng: np.random.Generator) -> Any:
        return None


class CheapEpisodes:
    """`lows` may be played in, for `budget` steps. With `logs`, the task's other sources count too."""

    def __init__(self, learner: Owner, domain: Domain, lows: list[LowFidelity], logs: bool, budget: int):
        assert domain.task.loop is not None
        self.learner, self.domain, self.lows, self.budget, self.loop = learner, domain, lows, budget, domain.task.loop
        self.unsolved, self.direct = Unsolved(learner, domain, budget), bool(lows) and budget >= DIRECT_STEPS
        self.simulating = Simulating(learner, self.unsolved, lows)
        self.given: dict[str, Samples] | None = None if logs else {}
        self.tuned: dict[str, Samples] = {}  # of each simulator with its parameters as last fitted
        self.counted = False  # a resumed run has counted the sources' steps before
        self._model: PlantModel | None = None
        self.faithful: bool | None = None

    def prepare(self) -> None:
        learner = self.learner
        if self.given is None:
            self.given, steps = source_samples(learner, self.domain, [low.name for low in self.lows])
            learner.ledger.low_steps += steps * (not self.counted)
            self.counted = True
        for number, low in enumerate(self.lows):
            if not len(low.cover):
                check_ranges(low)
                low.cover = self._covering(low, 1.0, np.random.default_rng([learner.seed, _MODEL_STREAM, number]))
        for held in filter(len, (learner.experience.since(0), *self.sources.values())):
            self.loop.crossed(held.states[:1])
            if self.loop.task.controller is not None:
                self.loop.task.controller.examine(held.states)

    @property
    def sources(self) -> dict[str, Samples]:
        return (self.given or {}) | {low.name: low.samples for low in self.lows}

    def identify(self, target: Samples, rng: np.random.Generator) -> None:
        """A simulator with its parameters fitted joins the sources."""
        for low in self.lows:
            if (tuned := identified(low, self.unsolved, target, rng.spawn(1)[0])) is not low:
                self.tuned[low.name], self._model = self._covering(tuned, 0.5, rng.spawn(1)[0]), None

    def follow(self, policy: LoopPolicy, rng: np.random.Generator) -> bool:
        """Without a controller the first episodes were blind. Add some of where the policy goes, once."""
        lows = [low for low in self.lows if not (self.loop.controlled or len(low.followed))]
        for low in lows:
            low.followed = self._sampled(low, policy, _WIDEST, self._steps, rng.spawn(1)[0])
            self._model = None
        return bool(lows)

    def model(self, real: Samples) -> PlantModel | None:
        if self._model is None and self.sources:
            sources = [self.in_episodes(part) for part in (*self.sources.values(), *self.tuned.values())]
            self._model = self.trained(sources, real)
        return self._model

    def trained(self, sources: Sequence[Samples], real: Samples, like: PlantModel | None = None) -> PlantModel:
        """It looks back as far as the policy does, or as the episodes show to be useful."""
        task, learner = self.domain.task, self.learner
        lags = max(
            self.loop.history, _LEAST_LAGS, *(memory_length(part, task.layout, task.actions) for part in sources)
        )
        rng = np.random.default_rng([learner.seed, _MODEL_STREAM])
        return PlantModel(sources, real, task.layout, task.actions, lags, task.reward, rng, learner.device, like)

    def modelled(self, low: LowFidelity) -> Plant:
        """The model of one simulator."""
        model = self.model(low.cover[:0])
        assert model is not None
        return model.of_source(list(self.sources).index(low.name))

    def is_faithful(self, policy: LoopPolicy) -> bool:
        """Whether the model of the first simulator gives a policy the scores that the simulator does. A smooth model
        misses contacts, and a solver would learn its mistakes. This is decided once."""
        low, rng = self.lows[0], np.random.default_rng([self.learner.seed, _MODEL_STREAM])
        if self.faithful is None:
            horizon = self.horizon(low.cover)
            trials = Trials(
                ReplayedWorld(self.modelled(low), horizon, 0, rng), policy, horizon, np.zeros(self.loop.columns), rng
            )
            own = self.domain.task.scores(
                self._sampled(low, policy, 0.0, max(self._steps // 20, 4 * trials.longest), rng)
            )
            allowed = _FAITHFUL * trials.gap + 2 * own.std() / len(own) ** 0.5
            self.faithful = bool(abs(np.median(own) - np.median(trials.usual.scores)) <= allowed)
        return self.faithful

    def horizon(self, real: Samples) -> int:
        """The length of a modelled episode."""
        task = self.domain.task
        known = task.horizon if task.high is None else task.high.horizon
        seen = max((np.bincount(part.episode).max() for part in (real, *self.sources.values()) if len(part)), default=0)
        return int(min(known or max(seen, _LEAST_HORIZON), _MOST_HORIZON))

    def in_episodes(self, steps: Samples) -> Samples:
        """Long logs in pieces. Some environments report their time limit as an ending, which it is not."""
        if not len(steps):
            return steps
        ages, ends = steps.ages, steps.terminated > 0
        timed = ends & (ages == ages.max())
        lasting = timed.sum() == (ages == ages.max()).sum() >= steps.last.sum() / 2 and len(steps) > _LEAST_HORIZON
        longest = self.horizon(steps)
        last = steps.last | (ages % longest == longest - 1)
        return replace(steps, terminated=steps.terminated * ~(timed & lasting), last=last, behaviour=None)

    def unit(self, real: Samples) -> np.ndarray:
        """(K,) the size of a departure from the controller."""
        usual = Samples.join([real, *(part[: _first_episodes(part)] for part in self.sources.values())])
        return self._unit(self.loop.values(usual.actions) if len(usual) else self.loop.low[None])

    def _unit(self, values: np.ndarray) -> np.ndarray:
        loop = self.loop
        if loop.table is not None:
            return loop.spacing
        if not loop.controlled:
            return (loop.high - loop.low) / 2
        # A controller that hardly moves is measured by its distance from the nearer bound.
        room = np.minimum(values.mean(0) - loop.low, loop.high - values.mean(0))
        unit = np.maximum(_SPREADS * values.std(0), room / 2)
        return np.where(unit > 0, np.minimum(unit, loop.high - loop.low), (loop.high - loop.low) / 10 + 1e-300)

    @property
    def _steps(self) -> int:
        return min(self.budget, MOST_STEPS) // len(self.lows) // (1 if self.loop.controlled else 2)

    def _covering(self, low: LowFidelity, share: float, rng: np.random.Generator) -> Samples:
        """A few episodes of the controller alone show the size of its actions. The others stray from it."""
        loop, steps = self.loop, int(share * self._steps)
        plain = self._sampled(low, LoopPolicy(loop, np.zeros(loop.size)), 0.0, steps // 20, rng)
        unit = loop.high - loop.low if loop.table is None else 2 * (loop.high - loop.low)
        if loop.controlled and loop.table is None:
            unit = self._unit(loop.values(plain.actions))
        noisy = self._sampled(low, LoopPolicy(loop, unit), _WIDEST, steps - len(plain), rng)
        return Samples.join([plain, _until_astray(noisy, plain, loop.task.layout) if loop.controlled else noisy])

    def _sampled(
        self, low: LowFidelity, policy: LoopPolicy, noise: float, steps: int, rng: np.random.Generator
    ) -> Samples:
        length = low.probe.length or max(self._steps // _LEAST_EPISODES, _LEAST_HORIZON)
        longest = min(length, _MOST_HORIZON, max(steps, _LEAST_HORIZON))
        parts, progress = list[Samples](), self.learner.progress

        def compute(count: int, seed: int) -> dict[str, np.ndarray]:
            return _episodes(low.world, policy, noise, count, longest, np.random.default_rng(seed)).arrays()

        with progress.sampling(0, steps):
            while (left := steps - sum(map(len, parts))) > 0 or not parts:
                count, seed = max(1, left // longest), int(rng.integers(2**62))
                parts.append(low.taped(partial(compute, min(count, 4) if low.slow else count, seed), seed, count))
        return Samples.join(parts)

    def state_dict(self) -> dict[str, Any]:
        tuned = {name: steps.arrays() for name, steps in self.tuned.items()}
        return self.simulating.state_dict() | {"tuned": tuned, "counted": self.counted, "faithful": self.faithful}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.simulating.load_state_dict(state)
        self.tuned = {name: Samples.from_tensors(saved) for name, saved in state["tuned"].items()}
        self.counted, self.faithful = state["counted"], state["faithful"]


def _episodes(
    world: World, policy: LoopPolicy, noise: float, count: int, longest: int, rng: np.random.Generator
) -> Samples:
    """Each has noise of its own size and persistence. They are returned in plain states."""
    count, columns = world.lanes(count), policy.loop.columns
    act = Dithered(policy, noise * rng.random((count, 1)), count, rng, 1 - 0.03 ** rng.random((count, 1)))
    steps = ClosedLoop(world, policy.loop).episodes(act, count, longest, rng)
    return replace(steps, states=steps.states[:, :columns].copy(), next_states=steps.next_states[:, :columns].copy())


def _first_episodes(steps: Samples) -> int:
    """The rows that hold a simulator's episodes without noise."""
    return max(len(steps) // 20, _LEAST_HORIZON)


def _until_astray(steps: Samples, usual: Samples, layout: Layout) -> Samples:
    """Each episode, until it strays far from the `usual` ones. A runaway would use up the model to no purpose."""
    low, high = usual.next_states.min(0), usual.next_states.max(0)
    beyond = np.maximum(low - steps.next_states, steps.next_states - high) > _ASTRAY * (high - low)
    astray = beyond[:, (high - low > 0) & (layout.periods == 0) & ~layout.discrete].any(1)
    before = np.cumsum(astray)
    kept = before == (before - astray)[np.arange(len(steps)) - steps.ages]
    return replace(steps, last=steps.last | ~np.roll(kept, -1))[kept] if kept.mean() > _LEAST_KEPT else steps
