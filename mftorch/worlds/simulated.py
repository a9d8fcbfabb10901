"""A simulator as a world: copies of its environment, a vector environment, or its batched equations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.tasks.parallel import ParallelSimulator
from mftorch.tasks.probe import Probe
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.system import Result, reset_seed
from mftorch.tasks.vector import FirstCopy
from mftorch.worlds.world import MarkovWorld, Moves, StepFunction, World

type Spend = Callable[[int], None]  # is told of each simulator step

COPIES = 32  # more would not make the policy's share of a step any smaller
_QUICK = 1e-3  # seconds a step; beside a slower one, acting for a single lane costs nothing
_WHEN = "a step of the solver"


def takes_turns(simulator: Simulator, probe: Probe) -> bool:
    """Whether one environment had best play all lanes, by being set to each one's state in turn."""
    alone = not (probe.independent or isinstance(simulator, ParallelSimulator) or isinstance(simulator.env, FirstCopy))
    return alone and probe.cheap_setting and probe.length is not None and probe.step_seconds < _QUICK


def simulated_world(simulator: Simulator, probe: Probe, pool: np.ndarray | None, spend: Spend) -> World:
    if simulator.batch is not None or takes_turns(simulator, probe):
        step, *rivals = steps_from_states(simulator, spend)
        return MarkovWorld(step, simulator.starts, probe.length, pool, simulator.batch is not None, rivals=rivals)
    if isinstance(simulator.env, FirstCopy):
        return VectorWorld(simulator, simulator.env, spend)
    return CopiesWorld(simulator, probe, pool, spend)


def steps_from_states(simulator: Simulator, spend: Spend) -> list[StepFunction]:
    """The simulator's step from chosen states: one for each draw of its parameters, where copies can hold those."""

    def step(copy: Simulator, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Samples:
        spend(len(states))
        return copy.sample(states, actions, rng, exact=False)

    one = simulator.draws is None or isinstance(simulator, ParallelSimulator)
    count = 1 if one else simulator.make_copies(len(simulator.draws))  # type: ignore[arg-type]
    return [partial(step, copy) for copy in simulator.copies[:count]]


def _moves(results: list[Result], void: np.ndarray | None = None) -> Moves:
    next_states, rewards, terminated, truncated = map(np.array, zip(*results, strict=True))
    return Moves(next_states, rewards, terminated, truncated, np.zeros(len(results), bool) if void is None else void)


class CopiesWorld(World):
    """One environment a lane. Unless copies are proved independent, each process holds one."""

    seeded_lanes = True

    def __init__(self, simulator: Simulator, probe: Probe, pool: np.ndarray | None, spend: Spend):
        self.simulator, self.independent, self.spend = simulator, probe.independent, spend
        self.horizon, self.pool = probe.length, pool

    def lanes(self, most: int) -> int:
        simulator, most = self.simulator, min(most, COPIES)
        if not isinstance(simulator, ParallelSimulator):
            return simulator.make_copies(most if self.independent else 1)
        workers = simulator.workers.count
        return simulator.make_worker_copies(max(COPIES, workers) if self.independent else workers)

    def reset(self, lanes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.array(self.simulator.on_copies("restart", [(lane, (reset_seed(rng),)) for lane in lanes.tolist()]))

    def reset_to(self, lanes: np.ndarray, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        jobs = [(lane, (state, reset_seed(rng))) for lane, state in zip(lanes.tolist(), states, strict=True)]
        return np.array(self.simulator.on_copies("restart_from", jobs))

    def step(self, lanes: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Moves:
        self.spend(len(lanes))
        sent = self.simulator.actions.decode_each(actions)
        jobs = [(lane, (action, _WHEN)) for lane, action in zip(lanes.tolist(), sent, strict=True)]
        return _moves(self.simulator.on_copies("send", jobs))


class VectorWorld(World):
    """All copies take every step. Where one cannot be reset alone, its lane is void until it has reset itself."""

    def __init__(self, simulator: Simulator, env: FirstCopy, spend: Spend):
        self.simulator, self.env, self.spend, self.horizon = simulator, env, spend, simulator.horizon
        self.count = count = env.vector.num_envs
        self.states = np.zeros((count, len(simulator.observations.layout)))  # what each copy shows
        self.fresh, self.ended, self.waiting = np.zeros((3, count), bool)  # at a start; past an end; void

    def lanes(self, most: int) -> int:
        return self.count

    def reset(self, lanes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if (whole := len(lanes) == self.count) or self.env.resets_singly:
            options: Any = None if whole else {"reset_mask": np.isin(np.arange(self.count), lanes)}
            observations, info = self.env.vector.reset(seed=reset_seed(rng), options=options)
            shown, infos = self.env.each(observations), self.env.infos(info)
            self.states[lanes] = [self.simulator.state(shown[lane], "its reset", infos[lane]) for lane in lanes]
            self.fresh[lanes], self.ended[lanes] = True, False
        self.waiting[lanes] = ~self.fresh[lanes]
        return self.states[lanes]

    def step(self, lanes: np.ndarray, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Moves:
        self.spend(self.count)
        every = np.repeat(actions[:1], self.count, 0)
        every[lanes] = actions
        returned = self.env.step_all(self.simulator.actions.decode_all(every))
        results = [self.simulator.result(one[1:], _WHEN) for one in returned]
        moves = _moves(results, self.waiting.copy())
        over, self.states = moves.terminated | moves.truncated, moves.next_states.copy()
        self.fresh, self.ended = (over, self.ended) if self.env.resets_at_once else (self.ended, over)
        for lane in np.flatnonzero(over & self.env.resets_at_once):
            self.states[lane] = self.simulator.state(returned[lane][0], "its reset")
        # A void lane asks for its reset again. Once most wait for an end that may never come, all start afresh.
        stuck = (self.waiting & ~self.fresh).mean() > 0.5
        moves = moves._replace(
            terminated=moves.terminated & ~moves.void, truncated=moves.truncated | moves.void | stuck
        )
        return Moves(*(part[lanes] for part in moves))
