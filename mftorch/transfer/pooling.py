"""Source samples on their way into the target's: moved toward it, weighed, and pooled."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import NumericalError
from mftorch.estimators.weights import Belief, count_weights, sure_shift
from mftorch.models.gps.outcomes import Forecast, TargetModel, ordinary_steps
from mftorch.models.gps.source_models import Source
from mftorch.models.termination import Termination
from mftorch.settings import IWFQISettings
from mftorch.tasks.domain import Domain
from mftorch.transfer.source_report import Transferred

type Weigh = Callable[[Samples, np.ndarray, Belief, Belief], tuple[np.ndarray, np.ndarray]]

_NEGLIGIBLE = 1e-3


class Moved(NamedTuple):
    """Samples of one source, with what the target's model and their own say of their outcomes."""

    samples: Samples
    forecast: Forecast
    target: Belief
    source: Belief


class Pool(NamedTuple):
    samples: Samples
    weights: np.ndarray
    forecast: Forecast


@dataclass
class Pooling:
    """`model` is the Gaussian process of the `target`'s samples."""

    target: Samples
    model: TargetModel
    termination: Termination
    domain: Domain
    settings: IWFQISettings

    def corrected(self, source: Source) -> Moved:
        """Each outcome moves by as much of the difference between the two models as is sure."""
        space, samples = self.model.space, source.samples
        forecast = self.model.forecast(samples, source.opinions)
        target, own = source.beliefs(self.model, forecast)
        if self.settings.correct:
            difference = target.mean - own.mean
            shift = sure_shift(difference, target.variance)
            shift = shift if source.regular is None else shift[source.regular]
            # A policy would seek out whichever source kept the most hopeful rewards, so those move all the way.
            # Offline they rise only as far as is sure.
            offline = self.domain.task.high is None
            shift[:, 0] = np.minimum(difference[:, 0], shift[:, 0]) if offline else difference[:, 0]
            samples = space.moved(samples, shift, self.termination, ordinary=target.mean[:, 0])
            own = own._replace(mean=own.mean + space.outcomes(samples) - space.outcomes(source.samples))
        return Moved(samples, forecast, target, own)

    def weighed(self, source: Source, moved: Iterable[Moved], weigh: Weigh, passed: np.ndarray) -> Transferred:
        """`passed` (2,) says whether the source's rewards, and its transitions, passed the screening."""
        # Each piece's beliefs are dropped before the next is made, since they take much memory.
        pieces = ((piece.samples, self._continuous_weights(piece, weigh), piece.forecast) for piece in moved)
        rows, weighed, forecasts = zip(*pieces, strict=True)
        samples, weights, stand_in = Samples.join(rows), np.concatenate(weighed), np.zeros(len(self.target))
        if self.settings.weigh:
            if not (weights >= 0).all():
                raise NumericalError("Some importance weights are negative or not a number.")
            if self.domain.layout.discrete.any():
                counted, stand_in = self._discrete_weights(samples)
                weights[:, 1] *= counted
            if samples.rare is not None:
                weights[samples.rare] *= source.rare_weight
        weights = weights.clip(max=self.settings.max_weight) * passed
        return Transferred(source, samples, weights, stand_in * passed[1], Forecast.join(forecasts))

    def pooled(self, parts: list[Transferred]) -> Pool:
        """The target's samples, and then the sources'."""
        samples = Samples.join([self.target, *map(self._with_modelled_rewards, parts)])
        own = 1 + np.sum([part.stand_in for part in parts], 0)
        weights = np.concatenate([own, *(part.weights[:, 1] for part in parts)])
        forecast = Forecast.join([self.model.forecast(self.target), *(part.forecast for part in parts)])
        return Pool(samples, weights * (weights >= _NEGLIGIBLE), forecast)

    def _continuous_weights(self, piece: Moved, weigh: Weigh) -> np.ndarray:
        if not self.settings.weigh:
            return np.ones((len(piece.samples), 2))
        return np.stack(weigh(piece.samples, self.model.space.outcomes(piece.samples), piece.target, piece.source), 1)

    def _discrete_weights(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        both, split, labels = Samples.join([self.target, samples]), len(self.target), self.domain.layout.discrete
        # Continuous actions count as low, middling or high.
        actions = self.domain.actions.coordinates(both.actions).round() if both.actions.ndim > 1 else both.actions
        cells = np.unique(np.c_[both.states[:, labels], actions], axis=0, return_inverse=True)[1]
        ends = np.unique(both.next_states[:, labels], axis=0, return_inverse=True)[1]
        return count_weights(cells[:split], ends[:split], cells[split:], ends[split:])

    def _with_modelled_rewards(self, part: Transferred) -> Samples:
        """A sample keeps its own reward as far as its reward weight goes. The target's model gives the rest,
        within what the target has paid."""
        samples, kept = part.samples, part.weights[:, 0].clip(max=1)
        if self.domain.task.reward is not None:
            return samples
        modelled = self.termination.believable(part.forecast.mean[:, 0], samples.terminated)
        # The model knows nothing of what rare events bring.
        kept = np.where(ordinary_steps(samples) | (kept.max() == 0), kept, 1)
        return replace(samples, rewards=kept * samples.rewards + (1 - kept) * modelled)
