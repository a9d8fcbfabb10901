"""The sources' samples and models, set against a model of the target."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from mftorch.data.cache import NO_CACHE, Cache
from mftorch.data.samples import Samples
from mftorch.estimators.exchangeability import rate_ratio
from mftorch.estimators.screening import contradictions
from mftorch.estimators.weights import Belief
from mftorch.models.gps.outcomes import (
    Forecast,
    OutcomeModel,
    StepSpace,
    TargetModel,
    opinions,
    ordinary_steps,
    screened_steps,
)
from mftorch.models.rare_events import marking_rare_events
from mftorch.models.termination import Termination

# Differences smaller than this share of an outcome's variance do not count against a source. Without a
# floor, noise-free dynamics would give every sample the weight 0, even between identical tasks.
_NOISE_FLOOR = 0.01
_OUTLYING = 6  # noise variances
_NEIGHBOURS, _PART_ROWS, _MOST_SEARCHED = 16, 100_000, 200_000


@dataclass
class Source:
    name: str
    samples: Samples
    model: OutcomeModel
    own: np.ndarray  # (2, N, B) this source's means and variances at its samples
    opinions: np.ndarray  # (2, N, B, J) those of every source
    regular: np.ndarray | None = None  # (N,) each sample's own row or, at a kink, the nearest row that is clear of it
    rare_weight: float = 1.0  # how many times as often the target shows this source's rare events

    def parts(self) -> Iterator[Source]:
        """The source in pieces whose arrays stay small."""
        size = len(self.samples) if self.regular is not None else _PART_ROWS
        for start in range(0, len(self.samples), size):
            rows = slice(start, start + size)
            yield replace(self, samples=self.samples[rows], own=self.own[:, rows], opinions=self.opinions[:, rows])

    def beliefs(self, target: TargetModel, forecast: Forecast) -> tuple[Belief, Belief]:
        """What the target's model and this source's say about the (N, B) outcomes of the samples."""
        ours, theirs = target.gp, self.model.gp
        misfit = np.maximum(ours.error - ours.noise, theirs.error - theirs.noise).clip(min=0)
        floor = misfit + _NOISE_FLOOR * target.variance + 1e-100
        # An outcome that the source's own model cannot explain, as at a kink, is no evidence against the sample.
        errors = (target.space.outcomes(self.samples) - self.own[0]) ** 2
        floor = floor + (errors - _OUTLYING * (theirs.noise + self.own[1])).clip(min=0)
        return Belief(*forecast[:2], ours.noise + floor), Belief(self.own[0], self.own[1], theirs.noise + floor)


class SourceModels:
    """Everything about the sources that does not depend on the target, and so is fitted once."""

    def __init__(self, space: StepSpace, samples: dict[str, Samples], cache: Cache = NO_CACHE):
        cache = NO_CACHE if space.prior.own else cache  # a key cannot tell one piece of a user's code from another
        self.space, samples = space, {name: marking_rare_events(part, space) for name, part in samples.items()}
        self.models = [OutcomeModel(space, part, np.random.default_rng(0), cache) for part in samples.values()]
        pooled = Samples.join(list(samples.values()))
        views = cache.get(
            lambda: {"views": opinions(self.models, space.inputs(pooled.states, pooled.actions))},
            "opinions",
            *pooled.arrays().values(),
            [len(part) for part in samples.values()],
        )["views"]
        blocks = np.split(views, np.cumsum([len(part) for part in samples.values()]), axis=1)
        self.sources = [
            Source(name, part, self.models[index], blocks[index][..., index], blocks[index])
            for index, (name, part) in enumerate(samples.items())
        ]
        self._passed: np.ndarray | None = None

    def screen(self, target: Samples) -> np.ndarray:
        """(J, 2) whether each source's rewards, and its transitions, are fit to use."""
        space, (real, taken, states, actions) = self.space, screened_steps(target, self.space.actions)
        inputs, outcomes, verdicts = space.inputs(states, actions), space.outcomes(real), []
        for model in self.models:
            means = model.mean(inputs).reshape(len(real), -1, outcomes.shape[1])
            known = (model.gp.noise, model.variance, space.actions.coordinates(real.actions))
            verdicts.append(contradictions(outcomes, space.scaling(real.states), taken, means, *known))
        return ~np.array(verdicts)

    def with_rare_events(self, target: Samples) -> Samples:
        """The real samples, with those marked that are the sources' rare events, as long as they are about as frequent.

        The models leave such events out, so the sources' samples keep them though few real steps show none.
        """
        space, rare = self.space, np.zeros(len(target), bool)
        inputs, outcomes = space.inputs(target.states, target.actions), space.outcomes(target)
        for source in self.sources:
            samples, source.rare_weight = source.samples, 1.0
            if samples.rare is None or not samples.rare.any():
                continue
            sizes = np.abs(space.outcomes(samples) - source.own[0])[samples.rare] / np.sqrt(
                source.model.variance + 1e-100
            )
            errors = outcomes - source.model.mean(inputs)
            errors = np.abs(errors - np.median(errors, 0)) / np.sqrt(source.model.variance + 1e-100)
            seen = (errors[:, np.unique(sizes.argmax(1))] > np.median(sizes.max(1)) / 2).any(1)
            count = min(len(samples), max(_NEIGHBOURS, int(3 / samples.rare.mean())))
            near = KDTree(space.inputs(samples.states, samples.actions)).query(inputs, range(1, count + 1), eps=1)[1]
            source.rare_weight = float(rate_ratio(seen.sum(), samples.rare[near].mean(1).sum()))
            rare |= seen & (source.rare_weight <= 1)
            source.rare_weight = min(source.rare_weight, 1.0)
        return replace(target, rare=rare) if rare.any() and not rare.all() else target

    def target_model(
        self, target: Samples, passed: np.ndarray, rng: np.random.Generator, careful: bool = False
    ) -> TargetModel:
        """The model of the target, from what `screen` let through. The termination rule learns from it too.

        A `careful` one learns next to nothing where the sources' models err, since that may be a run of luck.
        """
        if not np.array_equal(passed[:, 1], self._passed):  # type: ignore[arg-type]
            self._pool(passed[:, 1])
        # Where the sources' models miss their own samples, as at a kink, they miss the target's alike. That is no
        # difference between the systems. Four times the median squared error is about twice a Gaussian's variance.
        errors, usual = self._near_errors(target), 4 * np.median(self._errors**2, 0)
        missed = errors.mean(1) * ((errors**2).mean(1) > usual)
        misfit = missed, (errors.var(1) - usual).clip(min=0) + missed**2 / 4
        if careful:
            misfit = 0 * missed, _NEIGHBOURS * ((errors**2).mean(1) - usual).clip(min=0)
        believed = [source.samples for source, kinds in zip(self.sources, passed, strict=True) if kinds.all()]
        self.termination.observe(target, Samples.join([target[:0], *believed]), rng)
        columns = passed.T[np.arange(missed.shape[1]).clip(max=1)]
        return TargetModel(self.space, target, rng, self.models, columns, misfit)

    def _pool(self, passed: np.ndarray) -> None:
        space, sources = self.space, [source for source, kept in zip(self.sources, passed, strict=True) if kept]
        pooled, self._passed = Samples.join([source.samples for source in sources]), passed
        self.termination = Termination(pooled, space.scaling, np.random.default_rng(0), space.device)
        errors = np.concatenate([space.outcomes(source.samples) - source.own[0] for source in sources])
        kept = np.flatnonzero(ordinary_steps(pooled))[:: 1 + len(pooled) * space.scaling.width // 1_000_000]
        self._errors, self._places = errors[kept], KDTree(space.inputs(pooled.states[kept], pooled.actions[kept]))
        for source in sources:
            source.regular = self._regular_rows(source)

    def _regular_rows(self, source: Source) -> np.ndarray | None:
        """Each model misses a kink in a way of its own, so there the difference of two says nothing."""
        samples, space = source.samples, self.space
        if len(samples) * space.scaling.width > _MOST_SEARCHED:
            return None
        errors = self._near_errors(samples)[..., 1:] ** 2
        usual = 6 * np.median(self._errors[:, 1:] ** 2, 0) + _NOISE_FLOOR * source.model.variance[1:]
        rows, clear = np.arange(len(samples)), (errors.mean(1) <= usual).all(1)
        if clear.mean() > 0.75:
            points = space.scaling(samples.states)
            rows[~clear] = rows[clear][KDTree(points[clear]).query(points[~clear])[1]]
        return rows

    def _near_errors(self, samples: Samples) -> np.ndarray:
        """(N, K, B) the errors of the sources' models on their own K samples nearest to each of `samples`."""
        ranks = range(1, min(_NEIGHBOURS, len(self._errors)) + 1)
        return self._errors[self._places.query(self.space.inputs(samples.states, samples.actions), ranks, eps=0.3)[1]]
