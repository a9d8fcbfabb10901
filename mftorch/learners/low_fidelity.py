"""What MFMC keeps of one simulator: samples that cover it, and its repeats of every high-fidelity step."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.learners.base import Learner
from mftorch.learners.policies import epsilon_greedy
from mftorch.models.calibration import Calibration
from mftorch.models.outcomes import StepSpace, can_model
from mftorch.models.q_function import ActionValues
from mftorch.models.scaling import Scaling
from mftorch.settings import MFMCSettings
from mftorch.tasks.budget import Ledger
from mftorch.tasks.exploration import explore
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.system import Policy

_EPSILON = 0.4
_COVER_SHARE = 0.7  # of the training samples; the rest follow the current policy


@dataclass
class Calibrated:
    """A simulator as it stands in this round. All states are its own."""

    owner: "LowFidelity"
    move: Callable[[Samples], Samples]
    paired: Samples  # the calibrated draws for each high-fidelity step in turn
    mismatch: float  # how badly its uncalibrated draws predict those steps


class LowFidelity:
    def __init__(self, simulator: Simulator, settings: MFMCSettings, device: torch.device):
        self.simulator, self.settings, self.device = simulator, settings, device
        self.layout = simulator.observations.layout
        self.cover = self.paired = Samples.empty(len(self.layout))

    def start(self, uniform: Policy, ledger: Ledger, rng: np.random.Generator) -> None:
        """Check the simulator and cover it, unless that has been done."""
        if not len(self.cover):
            checked = self.simulator.check(uniform)
            self.cover = explore(self.simulator, uniform, int(_COVER_SHARE * self.settings.low_steps), rng)
            ledger.low_steps += checked + len(self.cover)

    def calibrated(self, target: Samples, ledger: Ledger, rng: np.random.Generator) -> Calibrated:
        """Repeat the new steps of `target`, which is in the simulator's states, and learn the discrepancy."""
        simulator, draws = self.simulator, self.settings.draws
        if len(new := target[len(self.paired) // draws :]):
            repeats = simulator.sample(new.states.repeat(draws, 0), new.actions.repeat(draws), rng)
            self.paired = Samples.join([self.paired, repeats])
            ledger.low_steps += len(repeats)
        move: Callable[[Samples], Samples] = copy
        if not len(target):
            return Calibrated(self, move, self.paired, 0.0)
        scaling = Scaling.of(self.layout, np.concatenate([self.cover.states, target.states]))
        if self.settings.calibrate and can_model(self.layout):
            space = StepSpace(scaling, simulator.actions.coordinates, self.device)
            move = Calibration(space, target, self.paired, Samples.join([self.cover, self.paired]), rng)
        return Calibrated(self, move, move(self.paired), _mismatch(target, self.paired, scaling))

    def training(self, policy: Policy | None, visited: np.ndarray, ledger: Ledger, rng: np.random.Generator) -> Samples:
        """The covering samples, and fresh ones where `policy` and the high-fidelity episodes go."""
        if policy is None:
            return self.cover
        steps = self.settings.low_steps - len(self.cover)
        fresh = explore(self.simulator, policy, steps, rng, visited if len(visited) else None, repeat=0)
        ledger.low_steps += len(fresh)
        return Samples.join([self.cover, fresh])

    def state_dict(self) -> dict[str, Any]:
        return {"cover": self.cover.arrays(), "paired": self.paired.arrays(), "draws": self.settings.draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["draws"] != self.settings.draws:
            raise InputError(f"It was saved with draws={state['draws']}, which cannot change within a run.")
        self.cover, self.paired = Samples.from_tensors(state["cover"]), Samples.from_tensors(state["paired"])


def simulator_policy(learner: Learner, values: ActionValues | None) -> Policy:
    """A loose policy on the simulator's states; with no values, a uniform one."""

    def policy(states: np.ndarray) -> np.ndarray:
        if learner.task.state_map is None:
            scores = learner.legal_values(states, values)
        else:
            scores = np.zeros((len(states), len(learner.task.actions))) if values is None else values(states)
        return epsilon_greedy(torch.from_numpy(scores), _EPSILON).numpy()

    return policy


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
