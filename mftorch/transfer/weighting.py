"""IW-FQI's transfer: screen the sources, model them and the target, correct their samples, and weigh what remains."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import NumericalError
from mftorch.estimators.weights import Belief, count_weights, sure_shift
from mftorch.models.emulator import Emulator
from mftorch.models.gps.outcomes import Forecast, TargetModel, can_compare, ordinary_steps
from mftorch.models.gps.source_models import Source, SourceModels
from mftorch.settings import IWFQISettings, MFMCSettings
from mftorch.solvers.solver import Owner, Problem, Solver
from mftorch.tasks.deadline import Deadline, find_deadline
from mftorch.transfer.calibrating import CalibratedProblem, Simulating
from mftorch.transfer.correcting import Corrected, corrected, mismatch
from mftorch.transfer.low_fidelity import LowFidelity
from mftorch.transfer.modelling import Modelling
from mftorch.transfer.pairing import Pairing, pair
from mftorch.transfer.source_report import Transferred, source_report
from mftorch.transfer.source_samples import in_own_order, source_samples

type Weigh = Callable[[Samples, np.ndarray, Belief, Belief], tuple[np.ndarray, np.ndarray]]

_NEGLIGIBLE = 1e-3


class Weighting(Modelling):
    """`lows` are the sources that may be played in. The others are samples, or are rolled out as the user asked."""

    def __init__(self, learner: Owner, solver: Solver, lows: list[LowFidelity], settings: IWFQISettings, weigh: Weigh):
        super().__init__(learner, solver)
        self.simulating, self.lows, self.settings, self.weigh = Simulating(learner, solver, lows), lows, settings, weigh
        self.given: dict[str, Samples] | None = None
        self._models: SourceModels | None = None

    def prepare(self) -> None:
        learner = self.learner
        if self.given is None:
            self.given, steps = source_samples(learner, self.domain, [low.name for low in self.lows])
            learner.ledger.low_steps += steps * (not self._counted)
            self._counted = True
        self.simulating.prepare()
        if not (self.lows and self.solver.plays) and can_compare(self.domain.layout):
            self.models()

    _counted = False  # a resumed run has counted the sources' steps before

    def models(self) -> SourceModels:
        if self._models is None:
            samples = self.samples
            space = self.step_space(Samples.join(list(samples.values())))
            self._models = SourceModels(space, samples, self.learner.cache)
        return self._models

    @property
    def samples(self) -> dict[str, Samples]:
        """Fitted Q-iteration needs the models before there is a policy to follow, and they are not fitted again."""
        played = {low.name: low.samples if self.solver.plays else low.cover for low in self.lows}
        return in_own_order((self.given or {}) | played)

    def fit(self, target: Samples, rng: np.random.Generator) -> Problem | None:
        learner, solver, given = self.learner, self.solver, [target, *self.samples.values()]
        learner.mark_usable(np.concatenate([part.actions for part in given if len(part)]))
        if not len(target):
            played = self.lows and (solver.plays or len(given) == 2 or not can_compare(self.domain.layout))
            return self.simulating.fit(target, rng) if played else self.as_real(Samples.join(given), target, rng)
        self.simulating.pretrain(target, rng.spawn(1)[0])
        if self.settings.correct and any(low.simulator.parameters for low in self.lows):
            self.lows, self._models = self.simulating.identified(target, rng), None
        pairings = {low: pair(low, solver, target, MFMCSettings.draws, rng.spawn(1)[0]) for low in self.lows}
        agreeing = [low for low in self.lows if pairings[low].agrees]
        if not can_compare(self.domain.layout):
            return self._played_in(agreeing or self.lows, pairings, target, rng)
        if solver.plays and any(not len(low.followed) for low in self.lows) and solver.policy is not None:
            self._models = None
        for low, stream in zip(self.lows, rng.spawn(len(self.lows)), strict=True):
            low.follow(solver, stream)

        models, names = self.models(), [low.name for low in agreeing]
        passed = models.screen(target) if self.settings.weigh else np.ones((len(models.sources), 2), bool)
        passed[[source.name in names for source in models.sources]] = True
        learner.put_aside([source.name for source in models.sources], passed)
        if not passed[:, 1].any():
            learner.metrics |= {f"weights/share/{source.name}": 0.0 for source in models.sources}
            learner.metrics["weights/share/target"], learner.details = 1.0, {}
            return None
        target = models.with_rare_events(target)
        model = models.target_model(target, passed, rng, self.offline)
        samples, weights, forecast = self.pool(target, model, passed)

        # A source that the real steps bear out needs no model. Nor is a model any use that cannot stand in for it.
        share = {low.name: learner.metrics[f"weights/share/{low.name}"] for low in self.lows}
        agreeing = [low for low in agreeing if share[low.name] > 0]
        whole = {source.name for source, kinds in zip(models.sources, passed, strict=True) if kinds.all()}
        lows = sorted((low for low in self.lows if low.name in whole), key=lambda low: -share[low.name])
        if agreeing:
            return self._played_in(agreeing, pairings, target, rng)
        if solver.plays and lows:
            leads = share[lows[0].name] >= max(learner.metrics[f"weights/share/{one.name}"] for one in models.sources)
            if (leads and lows[0].probe.settable and self.settings.correct) or not lows[0].is_faithful(solver.policy):
                problem = self._played_in(lows, pairings, target, rng)
                if lows[0].probe.settable and not problem.uncorrected:
                    problem.samples, problem.weights = samples, weights
                return problem
        if not self.wants_model(samples):
            return Problem(samples, weights)
        return self.modelled(Emulator(samples, weights, forecast, model, models.termination, rng), target)

    def _played_in(
        self, lows: list[LowFidelity], pairings: dict[LowFidelity, Pairing], target: Samples, rng: np.random.Generator
    ) -> Problem:
        """The closest of these sources, corrected. Where it cannot be, the real returns must correct its solution."""
        low = min(lows, key=lambda low: mismatch(target, pairings[low], low.space.scaling))
        best = Corrected(low, pairings[low], None)
        best = corrected(low, best.pairing, target, True, rng) if self.settings.correct else best
        problem = CalibratedProblem([best], self.solver, target, rng)
        problem.uncorrected = best.move is None and not problem.agrees
        return problem

    def pool(self, target: Samples, model: TargetModel, passed: np.ndarray) -> tuple[Samples, np.ndarray, Forecast]:
        """The target's samples and the sources' transferred ones, their weights, and what the model says of them."""
        sources = zip(self.models().sources, passed, strict=True)
        parts = [self.transfer(target, source, model, kinds) for source, kinds in sources]
        own = 1 + np.sum([part.stand_in for part in parts], 0)
        metrics, self.learner.details = source_report(model, own, parts)
        self.learner.metrics |= metrics
        samples = Samples.join([target, *map(self.with_modelled_rewards, parts)])
        weights = np.concatenate([own, *(part.weights[:, 1] for part in parts)])
        forecast = Forecast.join([model.forecast(target), *(part.forecast for part in parts)])
        return samples, weights * (weights >= _NEGLIGIBLE), forecast

    def transfer(self, target: Samples, source: Source, model: TargetModel, passed: np.ndarray) -> Transferred:
        """`passed` (2,) says whether the source's rewards, and its transitions, passed the screening."""
        pieces, weighed, forecasts = zip(*(self.correct_and_weigh(part, model) for part in source.parts()), strict=True)
        samples, weights, stand_in = Samples.join(pieces), np.concatenate(weighed), np.zeros(len(target))
        if not (weights >= 0).all():
            raise NumericalError("Some importance weights are negative or not a number.")
        if self.settings.weigh and (labels := self.domain.layout.discrete).any():
            both, split = Samples.join([target, samples]), len(target)
            # Continuous actions count as low, middling or high.
            actions = self.domain.actions.coordinates(both.actions).round() if both.actions.ndim > 1 else both.actions
            cells = np.unique(np.c_[both.states[:, labels], actions], axis=0, return_inverse=True)[1]
            ends = np.unique(both.next_states[:, labels], axis=0, return_inverse=True)[1]
            counted, stand_in = count_weights(cells[:split], ends[:split], cells[split:], ends[split:])
            weights[:, 1] *= counted
        if self.settings.weigh and samples.rare is not None:
            weights[samples.rare] *= source.rare_weight
        weights = weights.clip(max=self.settings.max_weight) * passed
        return Transferred(source, samples, weights, stand_in * passed[1], Forecast.join(forecasts))

    def correct_and_weigh(self, source: Source, model: TargetModel) -> tuple[Samples, np.ndarray, Forecast]:
        """Move the samples toward the target, then give each (2,) weights for the mismatch that remains."""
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
            samples = space.moved(samples, shift, self.models().termination, ordinary=target.mean[:, 0])
            own = own._replace(mean=own.mean + space.outcomes(samples) - space.outcomes(source.samples))
        if not self.settings.weigh:
            return samples, np.ones((len(samples), 2)), forecast
        return samples, np.stack(self.weigh(samples, space.outcomes(samples), target, own), 1), forecast

    def with_modelled_rewards(self, part: Transferred) -> Samples:
        """A sample keeps its own reward as far as its reward weight goes. The target's model gives the rest,
        within what the target has paid."""
        samples, kept = part.samples, part.weights[:, 0].clip(max=1)
        if self.domain.task.reward is not None:
            return samples
        modelled = self.models().termination.believable(part.forecast.mean[:, 0], samples.terminated)
        # The model knows nothing of what rare events bring.
        kept = np.where(ordinary_steps(samples) | (kept.max() == 0), kept, 1)
        return replace(samples, rewards=kept * samples.rewards + (1 - kept) * modelled)

    @property
    def offline(self) -> bool:
        """With no environment, no later episode will show up a mistake of the model's."""
        return self.domain.task.high is None

    def deadlines(self) -> list[Deadline]:
        found = (find_deadline(samples, self.domain.layout, None) for samples in (self.given or {}).values())
        return self.simulating.deadlines() + [deadline for deadline in found if deadline is not None]

    def state_dict(self) -> dict[str, Any]:
        return self.simulating.state_dict() | {"counted": self._counted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.simulating.load_state_dict(state)
        self._counted = state.get("counted", True)
