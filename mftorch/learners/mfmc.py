"""Multi-fidelity Monte Carlo control (after Khairy and Balaprakash, 2023), in a form that is consistent.

The control is split into action terms, whose mean is zero whatever the simulator, and transition terms, whose
mean is zero only where it is right. Evidence of the latter's bias takes away their coefficient and the
simulator's weight, so more high-fidelity data leads to the high-fidelity values.
"""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mftorch.data.samples import Samples
from mftorch.errors import InputError, MftorchWarning
from mftorch.estimators import control_variates as cv
from mftorch.estimators.returns import accumulate, advantages, value_bounds
from mftorch.learners.anchors import Anchors, imitating, states_around
from mftorch.learners.base import REFINING_ITERATIONS
from mftorch.learners.counted_mfmc import ControlledCounter
from mftorch.learners.iteration import iterate
from mftorch.learners.low_fidelity import Calibrated, LowFidelity, simulator_policy
from mftorch.learners.mc import MC, Episodes, Returns
from mftorch.models.q_function import ActionValues
from mftorch.models.scaling import Scaling
from mftorch.settings import MFMCSettings
from mftorch.tasks.system import ENDLESS

_LEAST_TRUST = 1e-3


class MFMC(MC):
    """Trains on high-fidelity returns corrected by control variates from the task's simulators."""

    name = "mfmc"
    Settings = MFMCSettings
    counter_class = ControlledCounter
    starts_from_cheap_data = True
    low_values: ActionValues | None = None  # on the simulator's states

    def update(self, rng: np.random.Generator) -> ActionValues:
        if self.counter or not self.task.simulators:
            return super().update(rng)
        task, target, ledger = self.task, self.target, self.ledger
        mapped = task.low_samples(target)
        simulators = [low.calibrated(mapped, ledger, rng) for low in self.lows]
        simulators.sort(key=lambda simulator: simulator.mismatch)
        best = simulators[0]
        policy = None if self.low_values is None else simulator_policy(self, self.low_values)
        samples = best.move(best.owner.training(policy, mapped.states, ledger, rng))
        low = self.fitted_q_iteration(samples, np.ones(len(samples)), rng, best.owner.layout)
        self.metrics["train/simulator_loss"] = self.metrics["train/loss"]
        values = self.fit_returns(low, mapped, simulators, self.anchors(low, samples, rng), rng) if len(target) else low
        self.low_values = low
        return values

    def fit_returns(
        self,
        low: ActionValues,
        mapped: Samples,
        simulators: list[Calibrated],
        anchors: Anchors,
        rng: np.random.Generator,
    ) -> ActionValues:
        """Fit the corrected returns and the anchors together. `mapped` is the target in the simulator's states."""
        task, target, size = self.task, self.target, len(self.target)
        episodes, episode = self.episodes(target), target.episode
        baseline = low(mapped.states)[range(size), target.actions]
        next_low = torch.tensor(low(mapped.next_states), device=self.device)
        surprises, trust = self.surprises(low, mapped, baseline, simulators)

        def backup(values: Tensor) -> Tensor:
            returns = self.returns(episodes, values[:size])
            controls = self.controls(episodes, returns, next_low, surprises).cpu().numpy()
            plain = returns.values.cpu().numpy() - baseline
            alpha = self.alpha(plain, controls, episode, np.r_[1, trust]) * self.settings.control_variate
            corrected = plain - (alpha * controls).sum(1)
            self.log_control(plain, corrected, controls, alpha)
            targets = torch.tensor(baseline + corrected, device=self.device)
            return torch.cat([targets, anchors.backup(values[size:])]).clamp(*bounds)

        self.metrics["control_variate/trust"] = trust[0]
        design = replace(
            self.design(target, np.ones(size), rng), iterations=self.settings.iterations or REFINING_ITERATIONS
        )
        # The anchors hold the share `trust` of all the weight.
        design = anchors.added_to(design, len(anchors.actions) / size * (1 / max(trust[0], _LEAST_TRUST) - 1))
        start = low(task.low_states(design.queries))
        bounds = value_bounds(episodes.rewards, episodes.discounts, task.gamma, ENDLESS)
        bounds = min(bounds[0], start.min(), baseline.min()), max(bounds[1], start.max(), baseline.max())
        like = low if task.state_map is None else None
        values, self.metrics["train/loss"] = iterate(self.q, design, backup, start, self.allowed(design.queries), like)
        return values

    def surprises(
        self, low: ActionValues, mapped: Samples, baseline: np.ndarray, simulators: list[Calibrated]
    ) -> tuple[Tensor, np.ndarray]:
        """(N, K) how much better each step turned out than each simulator's draws, and (K,) the trust in each."""

        def worth(samples: Samples) -> np.ndarray:
            values = low(samples.next_states)
            legal = self.allowed(samples.next_states) if self.task.state_map is None else True
            best = np.where(legal, values, values.min(1, keepdims=True)).max(1)
            return samples.rewards + self.task.gamma * (1 - samples.terminated) * best

        target, real = self.target, worth(mapped)
        surprises = np.stack([real - worth(s.paired).reshape(len(real), -1).mean(1) for s in simulators], 1)
        points = Scaling.of(self.task.layout, target.states)(target.states)
        masses = [cv.squared_bias_mass(column, points, target.actions) for column in surprises.T]
        trust = [cv.trust(mass, float(np.mean((real - baseline) ** 2))) for mass in masses]
        return torch.tensor(surprises, device=self.device), np.array(trust)

    def controls(self, episodes: Episodes, returns: Returns, next_low: Tensor, surprises: Tensor) -> Tensor:
        """(N, 1 + K) the action terms and each simulator's transition terms, summed as the returns are."""
        luck = returns.traces * advantages(next_low, returns.policy)[1]
        action_terms = luck.gather(1, episodes.next_actions) - (episodes.next_behaviour * luck).sum(1, keepdim=True)
        discounts = episodes.discounts[:, None]
        carry = discounts * returns.traces.gather(1, episodes.next_actions)
        return accumulate(torch.cat([discounts * action_terms, surprises], 1), carry)

    def alpha(self, returns: np.ndarray, controls: np.ndarray, episode: np.ndarray, trust: np.ndarray) -> np.ndarray:
        """The coefficients of the (N, 1 + K) controls, in any shape that broadcasts to theirs.

        `returns` (N,) are measured from the simulator's action values. `trust` is 1 for the action terms.
        """
        return cv.cross_fitted(returns, controls, episode) * trust

    def anchors(self, low: ActionValues, samples: Samples, rng: np.random.Generator) -> Anchors:
        task = self.task
        if task.state_map is None:
            rewards, discounts = self.tensors(samples)
            return Anchors(
                samples.states, samples.actions, samples.next_states, lambda v: self.targets(rewards, discounts, v)
            )
        visited = np.concatenate([self.target.states, self.target.next_states[self.target.terminated == 0]])
        states = states_around(visited, task.layout, max(3, len(samples) // len(task.actions)), rng)
        return imitating(states, low(task.low_states(states)), self.device)

    def log_control(self, plain: np.ndarray, corrected: np.ndarray, controls: np.ndarray, alpha: np.ndarray) -> None:
        alpha = np.broadcast_to(alpha, controls.shape).mean(0)
        measured = {
            "alpha": alpha[1:].sum(),
            "alpha_action": alpha[0],
            "correlation": cv.correlation(plain, controls[:, :2].sum(1)),
            "variance_plain": plain.var(),
            "variance_corrected": corrected.var(),
            "variance_ratio": cv.variance_ratio(corrected, plain),
        }
        self.metrics |= {f"control_variate/{name}": value for name, value in measured.items()}

    def prepare(self) -> None:
        task = self.task
        if not task.simulators:
            return warnings.warn("The task has no simulator, so MFMC runs as plain MC.", MftorchWarning, 3)
        if self.counter:
            return self.counter.prepare()
        if task.state_map is not None and not len(self.lows[0].cover):
            self.q.check(self.lows[0].layout)
            task.check_state_map(self.seed)
        for low in self.lows:
            low.start(simulator_policy(self, None), self.ledger, np.random.default_rng(self.seed))

    @property
    def has_cheap_data(self) -> bool:
        """A state map goes one way only, so with one the simulator alone cannot give a high-fidelity policy."""
        return bool(self.task.simulators) and self.task.state_map is None

    @cached_property
    def lows(self) -> list[LowFidelity]:
        return [LowFidelity(simulator, self.settings, self.device) for simulator in self.task.simulators]

    def state_dict(self) -> dict[str, Any]:
        if self.counter:
            return self.counter.state_dict()
        low_values = None if self.low_values is None else self.low_values.state_dict()
        return {"lows": [low.state_dict() for low in self.lows], "low_values": low_values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.counter:
            return self.counter.load_state_dict(state)
        if not self.lows or "lows" not in state:
            return
        if len(self.lows) != len(state["lows"]):
            raise InputError(f"The task has {len(self.lows)} simulators, but {len(state['lows'])} were saved.")
        for low, saved in zip(self.lows, state["lows"], strict=True):
            low.load_state_dict(saved)
        if state["low_values"] is not None:
            self.low_values = self.q.restore(state["low_values"], self.lows[0].layout, self.device)
