"""Importance-weighted fitted Q-iteration (Tirinzoni et al., 2018), with samples corrected before they are weighed."""

import warnings
from dataclasses import replace

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError, MftorchWarning, NumericalError
from mftorch.estimators.weights import Belief, count_weights, log_weight, sure_shift
from mftorch.learners.counted_iwfqi import WeighingCounter
from mftorch.learners.fqi import FQI
from mftorch.learners.rollouts import source_samples, sources_of
from mftorch.learners.source_report import Transferred, source_report
from mftorch.models.emulator import Emulator
from mftorch.models.outcomes import MAX_MODELLED_COLUMNS, Forecast, TargetModel, can_model, ordinary_steps
from mftorch.models.q_function import ActionValues
from mftorch.models.transfer import Source, SourceModels
from mftorch.settings import IWFQISettings

_NEGLIGIBLE = 1e-3


class IWFQI(FQI):
    """Trains on the target's samples and on every source's. With no sources, it rolls out the task's simulators."""

    name = "iwfqi"
    Settings = IWFQISettings
    counter_class = WeighingCounter
    source_models: SourceModels | None = None

    def update(self, rng: np.random.Generator) -> ActionValues:
        models, target, self.hopes = self.source_models, self.target, None
        if models is None:
            return super().update(rng)
        given = [target, *(source.samples for source in models.sources)]
        self.mark_usable(np.concatenate([part.actions for part in given]))
        if not len(target):
            return self.fit_as_real(Samples.join(given), rng)
        heard = models.screen(target) if self.settings.weigh else np.ones((len(models.sources), 2), bool)
        self.put_aside([source.name for source in models.sources], heard)
        if not heard[:, 1].any():
            self.metrics |= {f"weights/share/{source.name}": 0.0 for source in models.sources}
            self.metrics["weights/share/target"], self.details = 1.0, {}
            return super().update(rng)

        model = models.target_model(target, heard, rng, self.offline)
        samples, weights, forecast = self.pool(model, heard)
        if not self.wants_copies(samples):
            return self.fitted_q_iteration(samples, weights, rng)
        return self.fit_with_copies(Emulator(samples, weights, forecast, model, models.termination, rng), rng)

    def pool(self, model: TargetModel, heard: np.ndarray) -> tuple[Samples, np.ndarray, Forecast]:
        """The target's samples and the sources' transferred ones, their weights, and what the model says of them."""
        assert self.source_models is not None
        sources = zip(self.source_models.sources, heard, strict=True)
        parts = [self.transfer(source, model, kinds) for source, kinds in sources]
        own = 1 + np.sum([part.stand_in for part in parts], 0)
        metrics, self.details = source_report(model, own, parts)
        self.metrics |= metrics
        samples = Samples.join([self.target, *map(self.with_modelled_rewards, parts)])
        weights = np.concatenate([own, *(part.weights[:, 1] for part in parts)])
        forecast = Forecast.join([model.forecast(self.target), *(part.forecast for part in parts)])
        return samples, weights * (weights >= _NEGLIGIBLE), forecast

    def transfer(self, source: Source, model: TargetModel, heard: np.ndarray) -> Transferred:
        """`heard` (2,) says whether the source's rewards, and its transitions, passed the screening."""
        pieces, weighed, forecasts = zip(*(self.correct_and_weigh(part, model) for part in source.parts()), strict=True)
        samples, weights, stand_in = Samples.join(pieces), np.concatenate(weighed), np.zeros(len(self.target))
        if not (weights >= 0).all():
            raise NumericalError("Some importance weights are negative or not a number.")
        if self.settings.weigh and (labels := self.task.layout.discrete).any():
            both, split = Samples.join([self.target, samples]), len(self.target)
            cells = np.unique(np.c_[both.states[:, labels], both.actions], axis=0, return_inverse=True)[1]
            ends = np.unique(both.next_states[:, labels], axis=0, return_inverse=True)[1]
            counted, stand_in = count_weights(cells[:split], ends[:split], cells[split:], ends[split:])
            weights[:, 1] *= counted
        weights = weights.clip(max=self.settings.max_weight) * heard
        return Transferred(source, samples, weights, stand_in * heard[1], Forecast.join(forecasts))

    def correct_and_weigh(self, source: Source, model: TargetModel) -> tuple[Samples, np.ndarray, Forecast]:
        """Move the samples toward the target, then give each (2,) weights for the mismatch that remains."""
        assert self.source_models is not None
        space, samples = model.space, source.samples
        forecast = model.forecast(samples, source.opinions)
        target, own = source.beliefs(model, forecast)
        if self.settings.correct:
            difference = target.mean - own.mean
            shift = sure_shift(difference, target.variance)
            shift = shift if source.regular is None else shift[source.regular]
            # A policy would seek out whichever source kept the most hopeful rewards, so those move all the way.
            # Offline they rise only as far as is sure.
            shift[:, 0] = np.minimum(difference[:, 0], shift[:, 0]) if self.offline else difference[:, 0]
            samples = space.moved(samples, shift, self.source_models.termination, ordinary=target.mean[:, 0])
            own = own._replace(mean=own.mean + space.outcomes(samples) - space.outcomes(source.samples))
        if not self.settings.weigh:
            return samples, np.ones((len(samples), 2)), forecast
        return samples, np.stack(self.weights(samples, space.outcomes(samples), target, own), 1), forecast

    def weights(
        self, samples: Samples, outcomes: np.ndarray, target: Belief, source: Belief
    ) -> tuple[np.ndarray, np.ndarray]:
        """The (N,) reward and transition weights of one source's samples. Column 0 of `outcomes` is the reward."""
        logs = log_weight(outcomes, target, source)
        return np.exp(logs[:, 0].clip(max=50)), np.exp(logs[:, 1:].sum(1).clip(max=50))

    def with_modelled_rewards(self, part: Transferred) -> Samples:
        """A sample keeps its own reward as far as its reward weight goes. The target's model gives the rest,
        within what the target has paid."""
        assert self.source_models is not None
        samples, kept = part.samples, part.weights[:, 0].clip(max=1)
        modelled = self.source_models.termination.believable(part.forecast.mean[:, 0], samples.terminated)
        # The model knows nothing of the prizes that rare endings bring.
        kept = np.where(ordinary_steps(samples) | (kept.max() == 0), kept, 1)
        return replace(samples, rewards=kept * samples.rewards + (1 - kept) * modelled)

    def prepare(self) -> None:
        if self.source_models is not None:
            return
        if not self.has_cheap_data:
            return warnings.warn("The task has no sources, so IW-FQI runs as plain FQI.", MftorchWarning, 3)
        if self.counter:
            return self.counter.prepare()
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
