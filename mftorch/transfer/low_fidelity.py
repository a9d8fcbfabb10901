"""What a learner keeps of one simulator: what it can do, samples that cover it, and a model of those."""

import warnings
from collections.abc import Callable
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import MftorchWarning
from mftorch.models.emulator import Emulator, can_emulate
from mftorch.models.gps.outcomes import StepSpace, TargetModel
from mftorch.models.rare_events import marking_rare_events
from mftorch.models.termination import Termination
from mftorch.solvers.choice import Cost
from mftorch.solvers.fitted import FittedQ
from mftorch.solvers.model_rollouts import PolicySelection, compared_actions, walks, with_each_action
from mftorch.solvers.policies import loosely
from mftorch.solvers.refit import action_values, step_values
from mftorch.solvers.solver import Batch, Guide, Owner, Problem, Solver, Trained
from mftorch.tasks import probe as probing
from mftorch.tasks.domain import Domain
from mftorch.tasks.exploration import explore
from mftorch.tasks.parallel import ParallelSimulator
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.system import Policy
from mftorch.tasks.vector import FirstCopy
from mftorch.worlds.rollouts import Lanes, scores
from mftorch.worlds.simulated import COPIES, simulated_world, takes_turns
from mftorch.worlds.world import MarkovWorld, Repaid, World

type Move = Callable[[Samples], Samples]  # toward what the real system would have done

_COVER_STEPS, _MOST_NUMBERS = 10_000, 2_000_000  # beside a solver that plays
_STAGES = 4  # in which a simulator that cannot be set to a state is covered
_WALK, _EMULATED_ROWS = 20, 5000
_SAVED = "cover", "followed", "paired"
_TAPED_ROWS = 64
_SLOW = 1e-3  # seconds a step, from which a kill must not lose what was sampled
_CHECKED_EPISODES, _LONGEST_CHECKED = 12, 1000
_FAITHFUL = 0.2  # of a policy's lead over acting at random, by which the model may misjudge its return


class LowFidelity:
    def __init__(self, learner: Owner, domain: Domain, simulator: Simulator, name: str):
        self.learner, self.domain, self.simulator, self.name = learner, domain, simulator, name
        self.cover = self.followed = self.paired = Samples.empty(len(domain.layout))
        self.faithful: bool | None = None  # whether the model can stand in for the simulator
        self.probed = False  # so that a resumed run does not count those steps again
        self._variant: Simulator | None = None

    def variant(self, draws: np.ndarray) -> LowFidelity:
        """The simulator with (K, P) other values of its parameters, yet to be covered. It replaces the last such."""
        if self._variant is not None:
            self._variant.close()
        self._variant = self.simulator.variant(draws)
        other = LowFidelity(self.learner, self.domain, self._variant, self.name)
        other.probe = self.probe
        return other

    @property
    def identity(self) -> str:
        draws = self.simulator.draws
        return self.name if draws is None else f"{self.name} {draws[0].tolist()}"

    @cached_property
    def probe(self) -> probing.Probe:
        asked = getattr(self.learner.settings, "low_steps", None)
        found = probing.probe(self.simulator, self.domain.uniform, min(probing.STEPS, max(20, (asked or 10**9) // 20)))
        if found.hidden_state and not self.probed:
            message = (
                f"{self.simulator.role} has state that its reset does not set, so it is played from its own starts."
            )
            warnings.warn(message, MftorchWarning, 2)
        self.spend(found.steps * (not self.probed))
        self.probed = True
        return found

    @property
    def cost(self) -> Cost:
        simulator, probe = self.simulator, self.probe
        if simulator.batch is not None or takes_turns(simulator, probe):
            return Cost(probe.step_seconds * (1 if simulator.batch else 2), MarkovWorld.width)
        if isinstance(simulator.env, FirstCopy):
            return Cost(probe.step_seconds / simulator.env.vector.num_envs, simulator.env.vector.num_envs)
        workers = simulator.workers.count if isinstance(simulator, ParallelSimulator) else 1
        return Cost(probe.step_seconds / workers, COPIES if probe.independent else workers)

    def spend(self, steps: int) -> None:
        self.learner.ledger.low_steps += steps
        self.learner.progress.stepped(steps)

    def start(self, solver: Solver, rng: np.random.Generator) -> None:
        """Cover the simulator, unless that has been done."""
        if not len(self.cover):
            with self.learner.progress.sampling(0, solver.steps):
                self.cover = self._covering(self.cover_steps(solver), solver.plays, rng)

    def _covering(self, steps: int, blind: bool, rng: np.random.Generator) -> Samples:
        if self.probe.settable:
            return explore(self.simulator.starts, self.sample, self.domain, steps, rng)
        if blind:
            return self.play(self.domain.uniform, steps, rng)
        # Random steps seldom reach what matters, so each share follows what those before it taught.
        fitted, cover = FittedQ(self.learner, self.domain, 0), self.play(self.domain.uniform, steps // _STAGES, rng)
        for _ in range(_STAGES - 1):
            policy = loosely(self.domain, fitted.rough(cover, np.ones(len(cover)), rng))
            cover = Samples.join([cover, self.play(policy, steps // _STAGES, rng)])
        return cover

    def cover_steps(self, solver: Solver) -> int:
        return min(solver.cover_steps, _MOST_NUMBERS // len(self.domain.layout)) if solver.plays else solver.steps // 2

    def follow(self, solver: Solver, rng: np.random.Generator) -> None:
        """Add samples of where the solver's policy goes, once."""
        if solver.policy is not None and not len(self.followed):
            steps = min(_COVER_STEPS, max(solver.steps // 4, 100), _MOST_NUMBERS // len(self.domain.layout))
            self.followed = self.play(loosely(self.domain, solver.policy), steps, rng)
            for name in ("space", "termination", "emulator"):
                vars(self).pop(name, None)

    @property
    def samples(self) -> Samples:
        return Samples.join([self.cover, self.followed])

    def sample(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Samples:
        """One step from each state."""
        return self.domain.task.paid(self._sample(states, actions, rng))

    def _sample(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Samples:
        if not self.slow:
            self.spend(len(states))
            return self.simulator.sample(states, actions, rng)

        def compute(rows: slice, seed: int) -> dict[str, np.ndarray]:
            return self.simulator.sample(states[rows], actions[rows], np.random.default_rng(seed)).arrays()

        parts, tape = [], self.learner.progress.tape
        for number, seed in enumerate(rng.integers(2**62, size=-(-len(states) // _TAPED_ROWS)).tolist()):
            rows = slice(number * _TAPED_ROWS, (number + 1) * _TAPED_ROWS)
            self.spend(len(states[rows]))
            key = self.identity, seed, states[rows], actions[rows]
            parts.append(Samples(**tape.get(partial(compute, rows, seed), *key)))
        return Samples.join(parts)

    def play(self, policy: Policy, steps: int, rng: np.random.Generator) -> Samples:
        """About `steps` steps of episodes."""
        world, codec, stream = self.world, self.domain.actions, np.random.default_rng(seed := int(rng.integers(2**62)))

        def compute() -> dict[str, np.ndarray]:
            # Each lane must have the time to get somewhere.
            lanes = Lanes(world, self.domain, max(1, steps // 2 // (world.horizon or 250)), 0.0, stream)
            played = lanes.run(lambda states: (codec.draw(policy(states), stream), states[:, :0]), steps)
            return {name: values for name, values in played.arrays().items() if name != "behaviour"}

        return self.taped(compute, seed, steps)

    @property
    def slow(self) -> bool:
        return self.probe.step_seconds >= _SLOW

    def taped(self, compute: Callable[[], dict[str, np.ndarray]], *key: Any) -> Samples:
        """A slow simulator's samples outlast a kill."""
        return Samples(**(self.learner.progress.tape.get(compute, self.identity, *key) if self.slow else compute()))

    @cached_property
    def world(self) -> World:
        pool = self.cover.states if self.probe.settable and len(self.cover) else None
        world, reward = simulated_world(self.simulator, self.probe, pool, self.spend), self.domain.task.reward
        return world if reward is None else Repaid(world, lambda steps: reward(steps).rewards)

    def problem(self, solver: Solver, target: Samples) -> SimulatorProblem:
        """The simulator as it is."""
        return SimulatorProblem(self, solver, target, copy, self.world, f"{self.identity} {self.domain.deadline}")

    @cached_property
    def space(self) -> StepSpace:
        learner = self.learner
        return StepSpace.of(self.domain.layout, self.samples.states, self.domain.task, learner.device, learner.prior)

    @cached_property
    def termination(self) -> Termination:
        return Termination(self.samples, self.space.scaling, np.random.default_rng(0), self.learner.device)

    @cached_property
    def emulator(self) -> Emulator | None:
        samples, rng = self.samples, np.random.default_rng(0)
        if not can_emulate(samples, self.domain.layout):
            return None
        model = TargetModel(self.space, samples[rng.permutation(len(samples))[:_EMULATED_ROWS]], rng)
        return Emulator(samples, np.ones(len(samples)), model.forecast(samples), model, self.termination, rng)

    def is_faithful(self, policy: Trained | None) -> bool:
        """Whether the model gives a policy the return that the simulator does. A smooth model misses contacts and
        hidden state, and a solver would learn its mistakes. This is decided once."""
        if self.faithful is None and policy is not None:
            self.faithful = self.emulator is not None and self._compare_returns(policy)
        return self.emulator is not None if self.faithful is None else self.faithful

    def emulated(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Samples:
        assert self.emulator is not None
        return self.emulator.play(states, actions, rng, doubt=0.0)

    def _compare_returns(self, policy: Trained) -> bool:
        domain, rng = self.domain, np.random.default_rng(0)
        starts = self.simulator.starts(_CHECKED_EPISODES, rng)
        longest = min(self.probe.length or max(int(np.bincount(self.samples.episode).max()), 20), _LONGEST_CHECKED)
        model = MarkovWorld(self.emulated, lambda count, _: starts[:count], longest)

        def blind(states: np.ndarray) -> np.ndarray:
            return domain.actions.draw(domain.uniform(states), rng)

        greedy = partial(domain.greedy, policy=policy)
        real, modelled, random = (
            scores(world, domain, act, _CHECKED_EPISODES, longest, 0)[0]
            for world, act in ((self.world, greedy), (model, greedy), (self.world, blind))
        )
        error = ((real.var() + min(modelled.var(), 4 * real.var())) / _CHECKED_EPISODES) ** 0.5
        allowed = _FAITHFUL * abs(real.mean() - random.mean()) + 2 * error
        return bool(abs(modelled.mean() - real.mean()) <= allowed)

    def state_dict(self) -> dict[str, Any]:
        kept = {name: getattr(self, name).arrays() for name in _SAVED}
        return kept | {"faithful": self.faithful, "probed": self.probed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & _SAVED:
            setattr(self, name, Samples.from_tensors(state[name]))
        self.faithful, self.probed = state.get("faithful"), state.get("probed", True)


class SimulatorProblem(Problem):
    """A simulator whose steps are moved toward the real ones. `target` holds those, in its states."""

    def __init__(self, low: LowFidelity, solver: Solver, target: Samples, move: Move, world: World, name: str | None):
        super().__init__(target[:0], np.zeros(0), world, name, low.cover_steps(solver), not low.probe.settable)
        self.low, self.target, self.move, self.steps = low, target, move, solver.steps

    def batch(self, guide: Guide, rng: np.random.Generator) -> Batch:
        """The covering samples, and fresh ones where the policy and the real episodes go."""
        low, domain, simulator = self.low, self.low.domain, self.low.simulator
        cover, left = self.move(low.cover), self.steps - len(low.cover)
        policy = loosely(domain, guide(cover, np.ones(len(cover))))
        with low.learner.progress.sampling(len(low.cover), self.steps):
            fresh = self._walked(policy, left, rng) if low.probe.settable else low.play(policy, max(1, left), rng)
        samples, trial = Samples.join([cover, self.move(fresh)]), None
        # Trials run in the model, where they cost no simulator step.
        if (emulator := low.emulator) is not None:
            starts = [simulator.starts(12, rng), self.target.first_states]
            step = lambda states, actions: domain.ended(self.move(emulator.step(states, actions)))  # noqa: E731
            trial = PolicySelection(step, emulator.risk, starts, domain.gamma, low.probe.length)
        return Batch(samples, np.ones(len(samples)), trial)

    def _walked(self, policy: Policy, steps: int, rng: np.random.Generator) -> Samples:
        """Several actions in each state that walks of the policy meet."""
        low, domain = self.low, self.low.domain
        count = max(1, steps // (1 + compared_actions(len(domain.actions))))
        pools = [low.simulator.starts(50, rng), self.target.states, low.cover.states]
        walked = walks(lambda at, taken: domain.ended(low.sample(at, taken, rng)), policy, pools, count, _WALK, rng)
        return low.sample(*with_each_action(walked.states, domain.allowed(walked.states), rng), rng)

    def noise(self, policy: Trained) -> float:
        """That of its rare events. The rest of a step's residual may be the solution's own error."""
        samples, domain = marking_rare_events(self.low.samples, self.low.space), self.low.domain
        if samples.rare is None:
            return 0.0
        rare = samples[samples.rare]
        return float(
            np.square(step_values(policy, rare, domain) - action_values(policy, rare, domain)).sum() / len(samples)
        )
