"""Importance-weighted fitted Q-iteration (Tirinzoni et al., 2018), with samples corrected before they are weighed."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mftorch.data.cache import Arrays
from mftorch.data.samples import Samples
from mftorch.errors import InputError, MftorchWarning
from mftorch.estimators.weights import Belief, count_weights, effective_sample_size, log_weight, sure_shift
from mftorch.learners.fqi import FQI
from mftorch.learners.rollouts import roll_out
from mftorch.models.copies import moved_copies
from mftorch.models.outcomes import MAX_MODELLED_COLUMNS, TargetModel, can_model
from mftorch.models.q_function import ActionValues
from mftorch.models.transfer import Source, SourceModels
from mftorch.settings import IWFQISettings
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.sources import Rollout

_NEGLIGIBLE = 1e-6


class IWFQI(FQI):
    """Trains on the target's samples and on every source's. With no sources, it rolls out the task's simulators."""

    name = "iwfqi"
    Settings = IWFQISettings
    source_models: SourceModels | None = None
    _sources_paid = False

    def update(self, rng: np.random.Generator) -> ActionValues:
        models, target = self.source_models, self.target
        if models is None:
            return super().update(rng)
        pooled = Samples.join([target, *(source.samples for source in models.sources)])
        self.mark_usable(pooled.actions)
        if not len(target):
            return self.fitted_q_iteration(pooled, np.ones(len(pooled)), rng)

        model = models.target_model(target, rng)
        parts, weights = [target], [np.ones((len(target), 2))]
        for source in models.sources:
            samples, source_weights, stand_in = self.transfer(source, model, pooled.rewards.min())
            parts.append(samples)
            weights.append(source_weights)
            weights[0][:, 1] += stand_in
        self.log_weights(dict(zip(["target", *(source.name for source in models.sources)], weights, strict=True)))

        samples, weight = Samples.join(parts), np.concatenate(weights)
        if count := self.copies_wanted(samples):
            ends = models.termination
            copies, origin, confidence = moved_copies(samples, weight[:, 1], count, model, ends, target.rewards, rng)
            samples, weight = (
                Samples.join([samples, copies]),
                np.r_[weight, weight[origin] * confidence[:, None]],
            )
        weight[weight < _NEGLIGIBLE] = 0
        samples = replace(samples, rewards=self.reward_model(samples, weight[:, 0], rng))
        return self.fitted_q_iteration(samples, weight[:, 1], rng)

    def transfer(self, source: Source, model: TargetModel, lowest: float) -> tuple[Samples, np.ndarray, np.ndarray]:
        """The corrected samples, their (N, 2) reward and transition weights, and further weights for the target's."""
        assert self.source_models is not None
        space, samples, settings = model.space, source.samples, self.settings
        target, own = source.beliefs(model)
        if settings.correct:
            shift = sure_shift(target.mean - own.mean, target.variance)
            samples = space.moved(samples, shift, self.source_models.termination, self.target.rewards, lowest)
            own = own._replace(mean=own.mean + space.outcomes(samples) - space.outcomes(source.samples))
        weights, stand_in = np.ones((len(samples), 2)), np.zeros(len(self.target))
        if settings.weigh:
            weights = np.stack(self.weights(samples, space.outcomes(samples), target, own), 1)
            if (labels := self.task.layout.discrete).any():
                both = Samples.join([self.target, samples])
                cells = np.unique(np.c_[both.states[:, labels], both.actions], axis=0, return_inverse=True)[1]
                ends = np.unique(both.next_states[:, labels], axis=0, return_inverse=True)[1]
                split = len(self.target)
                counted, stand_in = count_weights(cells[:split], ends[:split], cells[split:], ends[split:])
                weights[:, 1] *= counted
        return samples, weights.clip(0, settings.max_weight), stand_in

    def weights(
        self, samples: Samples, outcomes: np.ndarray, target: Belief, source: Belief
    ) -> tuple[np.ndarray, np.ndarray]:
        """The (N,) reward and transition weights of one source's samples. Column 0 of `outcomes` is the reward."""
        logs = log_weight(outcomes, target, source)
        return np.exp(logs[:, 0].clip(max=50)), np.exp(logs[:, 1:].sum(1).clip(max=50))

    def reward_model(self, samples: Samples, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(N,) each sample's reward, by a regression on the rewards under their own weights."""
        used = samples[weights > 0]
        design = replace(self.design(used, weights[weights > 0], rng), queries=samples.states, iterations=1)
        rewards = self.q.mean_regression(design).fit(torch.tensor(used.rewards, device=self.device))
        return rewards.cpu().numpy()[range(len(samples)), samples.actions].clip(used.rewards.min(), used.rewards.max())

    def log_weights(self, weights: dict[str, np.ndarray]) -> None:
        total = sum(part[:, 1].sum() for part in weights.values())
        for name, part in weights.items():
            self.metrics[f"weights/share/{name}"] = part[:, 1].sum() / total
            for kind, column in zip(("reward", "transition"), part.T, strict=True):
                if name != "target":
                    self.metrics[f"weights/{kind}/{name}"] = column
                    self.metrics[f"weights/{kind}_ess/{name}"] = effective_sample_size(column)
        self.metrics["budget/source_samples"] = sum(map(len, weights.values())) - len(self.target)

    def prepare(self) -> None:
        if self.source_models is not None:
            return
        if not self.has_cheap_data:
            return warnings.warn("The task has no sources, so IW-FQI runs as plain FQI.", MftorchWarning, 3)
        if not can_model(self.task.layout):
            raise InputError(
                f"IW-FQI models at most {MAX_MODELLED_COLUMNS} continuous state columns, and the task has "
                f"{(~self.task.layout.discrete).sum():,}. MFMC and FQI have no such limit."
            )
        samples, spent = {}, 0
        for name, source in self._sources().items():
            samples[name], steps = (source, 0) if isinstance(source, Samples) else self._roll_out(name, *source)
            spent += steps
        # An order of our own makes the result independent of the order in which the sources were listed.
        samples = dict(sorted(samples.items(), key=lambda item: (item[1].rewards.sum(), item[1].next_states.sum())))
        self.source_models = SourceModels(self.step_space(Samples.join(list(samples.values()))), samples, self.cache)
        self.ledger.low_steps += 0 if self._sources_paid else spent
        self._sources_paid = True

    @property
    def has_cheap_data(self) -> bool:
        return bool(self._sources())

    def _roll_out(self, name: str, rollout: Rollout, source: Simulator) -> tuple[Samples, int]:
        def compute() -> Arrays:
            samples, steps = roll_out(rollout, source, self.task)
            return samples.arrays() | {"steps": np.array(steps)}

        arrays = self.cache.get(compute, "rollout", name)
        steps = int(arrays.pop("steps"))
        return Samples(**arrays), steps

    def _sources(self) -> dict[str, Any]:
        simulators = enumerate(self.task.simulators if self.task.state_map is None else [], 1)
        return self.task.sources or {f"simulator_{n}": (Rollout(low.env, seed=n), low) for n, low in simulators}

    def state_dict(self) -> dict[str, Any]:
        return {"sources_paid": self._sources_paid}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sources_paid = state["sources_paid"]
