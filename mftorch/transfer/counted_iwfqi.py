"""IW-FQI among discrete states.

A source sample weighs the posterior chance of its outcome over its chance in the source, and real samples stand in
for the outcomes that no source shows. Iterating on the weighted samples is then solving the posterior's model.
"""

from typing import Any, Protocol

import numpy as np

from mftorch.data.samples import Samples
from mftorch.estimators.shrinkage import TINY
from mftorch.estimators.weights import effective_sample_size
from mftorch.models.counts.moves import SourceCounts, entries
from mftorch.models.counts.posterior import Posterior
from mftorch.models.counts.solution import Solution
from mftorch.settings import IWFQISettings
from mftorch.solvers.solver import Owner
from mftorch.tasks.deadline import Deadline, find_deadline
from mftorch.transfer.counting import Counter
from mftorch.transfer.source_samples import source_samples, sources_of

_MOST_SHOWN = 20_000  # weights in a histogram


class _Weighing(Owner, Protocol):
    @property
    def settings(self) -> IWFQISettings: ...


class WeighingCounter(Counter):
    learner: _Weighing
    _counted = False  # a resumed run has counted the sources' steps before

    def prepare(self) -> None:
        learner = self.learner
        if self.sources or not sources_of(learner.task):
            return
        samples, steps = source_samples(learner, self.domain, [low.name for low in self.lows])
        self.survey()
        self.sources += [SourceCounts.of(name, self.tally(part), self.trends) for name, part in samples.items()]
        self.shown = [found for part in samples.values() if (found := find_deadline(part, self.domain.layout, None))]
        learner.ledger.low_steps, self._counted = learner.ledger.low_steps + steps * (not self._counted), True

    def deadlines(self) -> list[Deadline]:
        return super().deadlines() + (self.shown if self.sources else [])

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"sources_counted": self._counted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._counted = state.get("sources_counted", True)

    def solve(self, target: Samples) -> Solution:
        settings, real = self.learner.settings, self.real_tally(target)
        if settings.weigh or not self.sources:
            posterior = Posterior.sifted(real, self.sources, self.rules(settings.correct))
            return Solution(posterior, posterior.shares)
        posterior = Posterior(real, self.sources, self.rules(settings.correct))
        sizes = np.array([posterior.prior.corrected(k, w.tally.tries) for k, w in enumerate(self.sources)])
        total = sizes.sum(0) + real.tries

        def pooled(means: np.ndarray) -> np.ndarray:
            paid = real.by_pair(real.rewards) + sum(w.tally.by_pair(w.tally.rewards) for w in self.sources)
            return np.where(total > 0, paid / (total + TINY), means)

        return Solution(posterior, sizes / (total + TINY), np.asarray if settings.correct else pooled)

    def report(self, solution: Solution, target: Samples) -> None:
        if not (self.sources and len(target)):
            return
        posterior, settings, metrics = solution.posterior, self.learner.settings, self.learner.metrics
        paid, kept, sizes = posterior.paid, {source.name: source for source in posterior.sources}, {}
        for source in [kept.get(source.name, source) for source in self.sources]:
            tally, name = source.tally[:: 1 + len(source.tally) // _MOST_SHOWN], source.name
            weights, shifts = np.zeros((2, len(tally))), {}
            if name in kept:
                index = list(kept).index(name)
                own = entries(source.tally.chances, tally.pairs, tally.outcomes)
                moved = entries(posterior.prior.chances[index], tally.pairs, tally.outcomes)
                slopes = np.abs(paid.slopes[: len(kept)]) + TINY
                overruled = np.maximum(paid.own.pair[tally.pairs], paid.own.arrival[tally.outcomes])
                weights[0] = slopes[index] / slopes.sum() * (1 - overruled)
                weights[1] = entries(solution.chances, tally.pairs, tally.outcomes) / (moved + TINY) * (moved > 0)
                weights[1] *= posterior.prior.mixture_weights[index] / (posterior.prior.mixture_weights.sum() + TINY)
                gaps = (paid.mean.of(tally) - source.reward_model.of(tally)) * settings.correct
                shifts["reward"] = np.sqrt(np.mean(gaps**2) / (tally.rewards.var() or 1))
                shifts["transition"] = np.average((1 - moved / own).clip(min=0), weights=tally.counts)
            weights = weights.clip(max=settings.max_weight) if settings.weigh else np.ones_like(weights)
            sizes[name] = np.average(weights[1], weights=tally.counts) * source.tally.counts.sum()
            each = weights.repeat(tally.counts.astype(int), 1)
            for kind, column in zip(("reward", "transition"), each, strict=True):
                ess = effective_sample_size(column) * source.tally.counts.sum() / len(column)
                metrics[f"weights/{kind}/{name}"] = column[:: 1 + len(column) // _MOST_SHOWN]
                metrics[f"weights/{kind}_ess/{name}"] = ess
            metrics |= {f"weights/{kind}_shift/{name}": shift for kind, shift in shifts.items()}
        sizes["target"] = len(target)
        metrics |= {f"weights/share/{name}": size / sum(sizes.values()) for name, size in sizes.items()}
        metrics["budget/source_samples"] = sum(source.tally.counts.sum() for source in self.sources)
