"""What MFMC keeps of one simulator: samples that cover it, and its repeats of every high-fidelity step."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.estimators.screening import contradictions
from mftorch.learners.base import Learner
from mftorch.learners.policies import loosely_greedy
from mftorch.learners.rehearsal import Trial, compared_actions, walks, with_each_action
from mftorch.models.calibration import Calibration
from mftorch.models.emulator import Emulator, can_emulate
from mftorch.models.outcomes import StepSpace, TargetModel, can_model, screened_steps
from mftorch.models.q_function import ActionValues
from mftorch.models.scaling import Scaling
from mftorch.models.termination import Termination
from mftorch.settings import MFMCSettings
from mftorch.tasks.budget import Ledger
from mftorch.tasks.exploration import explore
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.system import Policy

_COVER_SHARE = 0.5  # of the training samples; the rest follow the current policy
_WALK, _EMULATED_ROWS = 20, 5000


@dataclass
class Calibrated:
    """A simulator as it stands in this round. All states are its own."""

    owner: "LowFidelity"
    move: Callable[[Samples], Samples]
    paired: Samples  # the calibrated draws for each high-fidelity step in turn
    mismatch: float  # how badly its uncalibrated draws predict those steps

    def trial(self, target: Samples, gamma: float, rng: np.random.Generator) -> Trial | None:
        """Trials run in an emulator, because a calibrated step may lead to a state that the simulator does not have."""
        simulator, emulator = self.owner.simulator, self.owner.emulator
        if emulator is None:
            return None
        starts = [simulator.starts(12, rng), target.first_states]
        return Trial(lambda *step: self.move(emulator.step(*step)), emulator.risk, starts, gamma, simulator.horizon)


class LowFidelity:
    def __init__(self, learner: Learner, simulator: Simulator, settings: MFMCSettings):
        self.task, self.simulator, self.settings, self.device = learner.task, simulator, settings, learner.device
        self.legal_values = learner.legal_values
        self.layout = simulator.observations.layout
        self.cover = self.paired = Samples.empty(len(self.layout))

    def allowed(self, states: np.ndarray) -> np.ndarray:
        """An action mask does not apply to states of the simulator's own."""
        mapped = self.task.state_map is not None
        return np.ones((len(states), len(self.task.actions)), bool) if mapped else self.task.allowed(states)

    def policy(self, values: ActionValues | None) -> Policy:
        """A loose policy on the simulator's states; with no values, a uniform one."""
        if self.task.state_map is None:
            return loosely_greedy(partial(self.legal_values, values=values))
        return loosely_greedy(values or (lambda states: 0.0 * self.allowed(states)))

    def start(self, ledger: Ledger, rng: np.random.Generator) -> None:
        """Check the simulator and cover it, unless that has been done."""
        if not len(self.cover):
            checked, uniform = self.simulator.check(self.policy(None)), self.policy(None)
            self.cover = explore(self.simulator, uniform, int(_COVER_SHARE * self.settings.low_steps), rng)
            ledger.low_steps += checked + len(self.cover)

    def repeat(self, target: Samples, ledger: Ledger, rng: np.random.Generator) -> np.ndarray:
        """Repeat the new steps of `target`, which is in the simulator's states. The result (2,) says whether the
        simulator's rewards, and its transitions, are fit to use."""
        simulator, draws, before = self.simulator, self.settings.draws, len(self.paired)
        if len(new := target[before // draws :]):
            repeats = simulator.sample(new.states.repeat(draws, 0), new.actions.repeat(draws), rng)
            self.paired = Samples.join([self.paired, repeats])
            ledger.low_steps += len(repeats)
        if not (len(target) and can_model(self.layout)):
            return np.ones(2, bool)
        space, (real, states, actions) = self.space, screened_steps(target, len(simulator.actions))
        legal = self.allowed(states)[range(len(states)), actions]
        actions = np.where(legal, actions, real.actions.repeat(len(simulator.actions)))
        outcomes = space.outcomes(real)
        others = space.outcomes(simulator.sample(states, actions, rng)).reshape(len(real), -1, outcomes.shape[1])
        ledger.low_steps += len(states)
        noise = np.median(space.outcomes(self.paired).reshape(len(target), draws, -1).var(1), 0)
        variance = space.outcomes(self.cover).var(0)
        return ~contradictions(outcomes, space.scaling(real.states), real.actions, others, noise, variance)

    def calibrated(self, target: Samples, rewards: bool, rng: np.random.Generator) -> Calibrated:
        """Learn the discrepancy from the steps repeated. Without `rewards`, the simulator's own are ignored."""
        move: Callable[[Samples], Samples] = copy
        if not len(target):
            return Calibrated(self, move, self.paired, 0.0)
        if self.settings.calibrate and can_model(self.layout):
            reference = Samples.join([self.cover, self.paired])
            move = Calibration(self.space, target, self.paired, reference, copy(self.termination), rewards, rng)
        return Calibrated(self, move, move(self.paired), _mismatch(target, self.paired, self.space.scaling))

    def training(self, values: ActionValues, visited: np.ndarray, ledger: Ledger, rng: np.random.Generator) -> Samples:
        """The covering samples, and fresh ones of each action where the policy and the real episodes go."""
        simulator, policy = self.simulator, self.policy(values)
        count = max(1, (self.settings.low_steps - len(self.cover)) // (1 + compared_actions(len(simulator.actions))))
        pools = [simulator.starts(50, rng), visited, self.cover.states]
        walked = walks(lambda states, actions: simulator.sample(states, actions, rng), policy, pools, count, _WALK, rng)
        fresh = simulator.sample(*with_each_action(walked.states, self.allowed(walked.states), rng), rng)
        ledger.low_steps += len(walked) + len(fresh)
        return Samples.join([self.cover, fresh])

    @cached_property
    def space(self) -> StepSpace:
        return StepSpace(Scaling.of(self.layout, self.cover.states), self.simulator.actions.coordinates, self.device)

    @cached_property
    def termination(self) -> Termination:
        return Termination(self.cover, self.space.scaling, np.random.default_rng(0), self.device)

    @cached_property
    def emulator(self) -> Emulator | None:
        cover, rng = self.cover, np.random.default_rng(0)
        if not can_emulate(cover, self.layout):
            return None
        model = TargetModel(self.space, cover[rng.permutation(len(cover))[:_EMULATED_ROWS]], rng)
        return Emulator(cover, np.ones(len(cover)), model.forecast(cover), model, self.termination, rng)

    def state_dict(self) -> dict[str, Any]:
        return {"cover": self.cover.arrays(), "paired": self.paired.arrays(), "draws": self.settings.draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["draws"] != self.settings.draws:
            raise InputError(f"It was saved with draws={state['draws']}, which cannot change within a run.")
        self.cover, self.paired = Samples.from_tensors(state["cover"]), Samples.from_tensors(state["paired"])


def _mismatch(target: Samples, paired: Samples, scaling: Scaling) -> float:
    """The squared error of the draws' mean reward and next state, each relative to how much it varies."""

    def outcomes(samples: Samples) -> list[np.ndarray]:
        change = scaling(samples.next_states) - scaling(samples.states)
        return [samples.rewards[:, None], samples.terminated[:, None], change]

    rows = min(len(target), 2000)
    draws = len(paired) // len(target)
    total = 0.0
    for real, simulated in zip(outcomes(target[-rows:]), outcomes(paired[-rows * draws :]), strict=True):
        error = ((real - simulated.reshape(rows, draws, -1).mean(1)) ** 2).mean()
        total += error / (error + real.var(0).mean() + 1e-100)
    return total
