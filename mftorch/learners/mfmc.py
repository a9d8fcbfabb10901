"""Multi-fidelity Monte Carlo control (after Khairy and Balaprakash, 2023), in a form that is consistent.

The control is split into action terms, whose mean is zero whatever the simulator, and transition terms, whose
mean is zero only where it is right. Evidence of the latter's bias takes away their coefficient and the
simulator's weight, so more high-fidelity data leads to the high-fidelity values.
"""

import warnings
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mftorch.data.samples import Samples
from mftorch.errors import InputError, MftorchWarning
from mftorch.estimators import control_variates as cv
from mftorch.estimators.returns import accumulate, advantages, value_bounds
from mftorch.learners.anchors import Anchors, imitating, states_around
from mftorch.learners.bellman import slipping
from mftorch.learners.counted_mfmc import ControlledCounter
from mftorch.learners.fitting import REFINING_ITERATIONS
from mftorch.learners.fqi import FQI
from mftorch.learners.iteration import Iteration
from mftorch.learners.low_fidelity import Calibrated, LowFidelity
from mftorch.learners.mc import MC, Episodes, Returns
from mftorch.models.q_function import ActionValues
from mftorch.models.scaling import Scaling
from mftorch.settings import MFMCSettings
from mftorch.tasks.system import ENDLESS

_LEAST_TRUST, _FEW_STEPS = 1e-3, 200
_ALPHA_FITS = 3  # the coefficients are fitted on the host, so not in every iteration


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
        heard = np.array([low.repeat(mapped, ledger, rng) for low in self.lows])
        self.put_aside([f"simulator_{number + 1}" for number in range(len(heard))], heard)
        simulators = [low.calibrated(mapped, h[0], rng) for low, h in zip(self.lows, heard, strict=True) if h[1]]
        if not simulators:
            return self.fit_alone(rng)
        simulators.sort(key=lambda simulator: simulator.mismatch)
        best, layout, cover = simulators[0], self.lows[0].layout, simulators[0].owner.cover
        guide = self.low_values or self.rough_fit(best.move(cover), np.ones(len(cover)), rng, layout)
        samples = best.move(best.owner.training(guide, mapped.states, ledger, rng))
        low = self.fitted_q_iteration(samples, np.ones(len(samples)), rng, layout, best.trial(mapped, task.gamma, rng))
        self.metrics["train/simulator_loss"] = self.metrics["train/loss"]
        values = low
        if len(target) and (self.settings.returns or task.state_map is not None):
            values = self.fit_returns(low, mapped, simulators, self.anchors(low, samples, rng), rng)
        self.low_values = low
        return values

    def fit_alone(self, rng: np.random.Generator) -> ActionValues:
        """With every simulator set aside, a model of the real steps takes their place, as in FQI."""
        alone: Any = FQI(
            self.task.without_cheap_data(), self.q, device=str(self.device), iterations=self.settings.iterations
        )
        alone.experience, alone.metrics, alone.targets = self.experience, self.metrics, self.targets
        alone.values = self.values if self._fitted("target_samples") else None  # not the simulator's own policy
        self.metrics["control_variate/trust"] = 0.0
        return alone.fit_as_real(self.target, rng)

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

        def terms(values: Tensor) -> tuple[Tensor, Tensor]:
            returns = self.returns(episodes, values[:size])
            return returns.values, self.controls(episodes, returns, next_low, surprises)

        def coefficients(values: Tensor) -> Tensor:
            returns, controls = (part.cpu().numpy() for part in terms(values))
            alpha = self.alpha(returns - baseline, controls, episode, np.r_[1, trust]) * self.settings.control_variate
            self.log_control(returns - baseline, controls, np.broadcast_to(alpha, controls.shape))
            return torch.as_tensor(alpha, device=self.device)

        def backup(alpha: Tensor, values: Tensor) -> Tensor:
            returns, controls = terms(values)
            return torch.cat([returns - (alpha * controls).sum(1), anchors.backup(values[size:])]).clamp(*bounds)

        self.metrics["control_variate/trust"] = trust[0]
        design = replace(
            self.design(target, np.ones(size), rng), iterations=self.settings.iterations or REFINING_ITERATIONS
        )
        # The anchors hold the share `trust` of all the weight, or more while the real steps are too few to fit.
        odds = (1 / max(trust[0], _LEAST_TRUST) - 1) * (size / (size + _FEW_STEPS)) ** 2
        design = anchors.added_to(design, odds * len(anchors.actions) / size)
        start = low(task.low_states(design.queries))
        bounds = value_bounds(episodes.rewards, episodes.discounts, task.gamma, ENDLESS)
        bounds = min(bounds[0], start.min(), baseline.min()), max(bounds[1], start.max(), baseline.max())
        like = low if task.state_map is None else None
        iteration = Iteration(self.q, design, start, self.allowed(design.queries), like)
        cautious, most = self.style.cautious or like is None, -(-design.iterations // _ALPHA_FITS)
        for _ in range(_ALPHA_FITS):
            corrected = partial(backup, coefficients(iteration.legal_values()))
            values, self.metrics["train/loss"] = iteration.run(corrected, 0.0, cautious, most)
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

            def backup(values: Tensor) -> Tensor:
                return self.targets(rewards, discounts, slipping(values, self.style.slip))

            return Anchors(samples.states, samples.actions, samples.next_states, backup)
        visited = np.concatenate([self.target.states, self.target.next_states[self.target.terminated == 0]])
        states = states_around(visited, task.layout, max(3, len(samples) // len(task.actions)), rng)
        return imitating(states, low(task.low_states(states)), self.device)

    def log_control(self, plain: np.ndarray, controls: np.ndarray, alpha: np.ndarray) -> None:
        corrected, alpha = plain - (alpha * controls).sum(1), alpha.mean(0)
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
            low.start(self.ledger, np.random.default_rng(self.seed))

    @property
    def has_cheap_data(self) -> bool:
        """A state map goes one way only, so with one the simulator alone cannot give a high-fidelity policy."""
        return bool(self.task.simulators) and self.task.state_map is None

    @cached_property
    def lows(self) -> list[LowFidelity]:
        return [LowFidelity(self, simulator, self.settings) for simulator in self.task.simulators]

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
