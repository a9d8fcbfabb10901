"""Importance-weighted fitted Q-iteration (Tirinzoni et al., 2018), with samples corrected before they are weighed."""

import warnings
from dataclasses import replace

import numpy as np
import torch

from mftorch.data.samples import Samples
from mftorch.errors import InputError, MftorchWarning, NumericalError
from mftorch.estimators.weights import Belief, count_weights, log_weight, sure_shift
from mftorch.learners.fqi import FQI
from mftorch.learners.rollouts import source_samples, sources_of
from mftorch.learners.source_report import Transferred, source_report
from mftorch.models.copies import moved_copies
from mftorch.models.outcomes import MAX_MODELLED_COLUMNS, TargetModel, can_model
from mftorch.models.q_function import ActionValues
from mftorch.models.transfer import Source, SourceModels
from mftorch.settings import IWFQISettings

_NEGLIGIBLE = 1e-6


class IWFQI(FQI):
    """Trains on the target's samples and on every source's. With no sources, it rolls out the task's simulators."""

    name = "iwfqi"
    Settings = IWFQISettings
    source_models: SourceModels | None = None

    def update(self, rng: np.random.Generator) -> ActionValues:
        models, target = self.source_models, self.target
        if models is None:
            return super().update(rng)
        pooled = Samples.join([target, *(source.samples for source in models.sources)])
        self.mark_usable(pooled.actions)
        if not len(target):
            return self.fitted_q_iteration(pooled, np.ones(len(pooled)), rng)

        model = models.target_model(target, rng)
        parts = [self.transfer(source, model) for source in models.sources]
        own = np.c_[np.ones(len(target)), 1 + sum(part.stand_in for part in parts)]
        samples = Samples.join([target, *(part.samples for part in parts)])
        weight = np.concatenate([own, *(part.weights for part in parts)])
        if not (weight >= 0).all():
            raise NumericalError("Some importance weights are negative or not a number.")
        metrics, self.details = source_report(model, own[:, 1], parts)
        self.metrics |= metrics

        if count := self.copies_wanted(samples):
            ends = models.termination
            copies, origin, confidence = moved_copies(samples, weight[:, 1], count, model, ends, rng)
            samples, weight = (Samples.join([samples, copies]), np.r_[weight, weight[origin] * confidence[:, None]])
        weight[weight < _NEGLIGIBLE] = 0
        samples = replace(samples, rewards=self.reward_model(samples, weight[:, 0], rng))
        return self.fitted_q_iteration(samples, weight[:, 1], rng)

    def transfer(self, source: Source, model: TargetModel) -> Transferred:
        """Correct one source's samples, then weigh them for the mismatch that remains."""
        assert self.source_models is not None
        space, samples, settings = model.space, source.samples, self.settings
        target, own = source.beliefs(model)
        if settings.correct:
            shift = sure_shift(target.mean - own.mean, target.variance)
            samples = space.moved(samples, shift, self.source_models.termination)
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
        return Transferred(source, samples, weights.clip(max=settings.max_weight), stand_in)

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
        samples, steps = source_samples(self.task, self.cache)
        self.source_models = SourceModels(self.step_space(Samples.join(list(samples.values()))), samples, self.cache)
        self.ledger.low_steps = max(self.ledger.low_steps, steps)  # a resumed run has counted them before

    @property
    def has_cheap_data(self) -> bool:
        return bool(sources_of(self.task))
