"""IW-FQI's sources: their samples and models, and the choice of a world for the solver."""

from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.models.emulator import Emulator
from mftorch.models.gps.outcomes import can_compare
from mftorch.models.gps.source_models import SourceModels
from mftorch.settings import IWFQISettings, MFMCSettings
from mftorch.solvers.solver import Owner, Problem, Solver
from mftorch.tasks.deadline import Deadline, find_deadline
from mftorch.transfer.calibrating import CalibratedProblem, Simulating
from mftorch.transfer.correcting import Corrected, corrected, mismatch
from mftorch.transfer.low_fidelity import LowFidelity
from mftorch.transfer.modelling import Modelling
from mftorch.transfer.pairing import Pairing, pair
from mftorch.transfer.pooling import Pooling, Weigh
from mftorch.transfer.source_report import Transferred, source_report
from mftorch.transfer.source_samples import in_own_order, source_samples

type Pairings = dict[LowFidelity, Pairing]


class Sources(Modelling):
    """`lows` are the sources that may be played in. The others are samples, or are rolled out as the user asked."""

    def __init__(self, learner: Owner, solver: Solver, lows: list[LowFidelity], settings: IWFQISettings, weigh: Weigh):
        super().__init__(learner, solver)
        self.simulating, self.lows, self.settings, self.weigh = Simulating(learner, solver, lows), lows, settings, weigh
        self.given: dict[str, Samples] | None = None
        self._models: SourceModels | None = None
        self._counted = False  # a resumed run has counted the sources' steps before

    def prepare(self) -> None:
        learner = self.learner
        if self.given is None:
            self.given, steps = source_samples(learner, self.domain, [low.name for low in self.lows])
            learner.ledger.low_steps += steps * (not self._counted)
            self._counted = True
        self.simulating.prepare()
        if not (self.lows and self.solver.plays) and can_compare(self.domain.layout):
            self.models()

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

    def before_real_steps(self, target: Samples, rng: np.random.Generator) -> Problem | None:
        """The first source that can be played in or else all their samples, as they are."""
        given = [target, *self.samples.values()]
        played = self.lows and (self.solver.plays or len(given) == 2 or not can_compare(self.domain.layout))
        return self.simulating.fit(target, rng) if played else self.as_real(Samples.join(given), target, rng)

    def note_actions(self, target: Samples) -> None:
        given = [target, *self.samples.values()]
        self.learner.mark_usable(np.concatenate([part.actions for part in given if len(part)]))

    def calibrated(self, target: Samples, rng: np.random.Generator) -> Pairings:
        """Fit the parameters of each source that can be played in, and have it repeat the real steps."""
        self.simulating.pretrain(target, rng.spawn(1)[0])
        if self.settings.correct and any(low.simulator.parameters for low in self.lows):
            self.lows, self._models = self.simulating.identified(target, rng), None
        return {low: pair(low, self.solver, target, MFMCSettings.draws, rng.spawn(1)[0]) for low in self.lows}

    def models_along_policy(self, rng: np.random.Generator) -> SourceModels:
        """The models, once the sources that can be played in have also been sampled where the policy goes."""
        solver = self.solver
        if solver.plays and any(not len(low.followed) for low in self.lows) and solver.policy is not None:
            self._models = None
        for low, stream in zip(self.lows, rng.spawn(len(self.lows)), strict=True):
            low.follow(solver, stream)
        return self.models()

    def screened(self, target: Samples, pairings: Pairings) -> np.ndarray:
        """(K, 2) whether each source's rewards, and its transitions, are fit to use."""
        learner, models = self.learner, self.models()
        names, agreeing = [source.name for source in models.sources], [low.name for low in _agreeing(pairings)]
        passed = models.screen(target) if self.settings.weigh else np.ones((len(names), 2), bool)
        passed[[name in agreeing for name in names]] = True
        learner.put_aside(names, passed)
        if not passed[:, 1].any():
            learner.metrics |= {f"weights/share/{name}": 0.0 for name in names}
            learner.metrics["weights/share/target"], learner.details = 1.0, {}
        return passed

    def problem(
        self,
        pooling: Pooling,
        parts: list[Transferred],
        passed: np.ndarray,
        pairings: Pairings,
        rng: np.random.Generator,
    ) -> Problem:
        """The weighted samples, and a world to play in: one of the sources, or the model of those samples."""
        learner, solver, target, model = self.learner, self.solver, pooling.target, pooling.model
        samples, weights, forecast = pooling.pooled(parts)
        metrics, learner.details = source_report(model, weights[: len(target)], parts)
        learner.metrics |= metrics
        share = {part.source.name: metrics[f"weights/share/{part.source.name}"] for part in parts}
        # A source that the real steps bear out needs no model. Nor is a model any use that cannot stand in for it.
        if agreeing := [low for low in _agreeing(pairings) if share[low.name] > 0]:
            return self._played_in(agreeing, pairings, target, rng)
        whole = {name for name, kinds in zip(share, passed, strict=True) if kinds.all()}
        lows = sorted((low for low in self.lows if low.name in whole), key=lambda low: -share[low.name])
        if solver.plays and lows:
            leads = share[lows[0].name] >= max(share.values())
            if (leads and lows[0].probe.settable and self.settings.correct) or not lows[0].is_faithful(solver.policy):
                problem = self._played_in(lows, pairings, target, rng)
                if lows[0].probe.settable and not problem.uncorrected:
                    problem.samples, problem.weights = samples, weights
                return problem
        if not self.wants_model(samples):
            return Problem(samples, weights)
        return self.modelled(Emulator(samples, weights, forecast, model, pooling.termination, rng), target)

    def closest(self, pairings: Pairings, target: Samples, rng: np.random.Generator) -> Problem:
        return self._played_in(_agreeing(pairings) or self.lows, pairings, target, rng)

    def _played_in(
        self, lows: list[LowFidelity], pairings: Pairings, target: Samples, rng: np.random.Generator
    ) -> Problem:
        """The closest of these sources, corrected. Where it cannot be, the real returns must correct its solution."""
        low = min(lows, key=lambda low: mismatch(target, pairings[low], low.space.scaling))
        best = Corrected(low, pairings[low], None)
        best = corrected(low, best.pairing, target, True, rng) if self.settings.correct else best
        problem = CalibratedProblem([best], self.solver, target, rng)
        problem.uncorrected = best.move is None and not problem.agrees
        return problem

    def deadlines(self) -> list[Deadline]:
        found = (find_deadline(samples, self.domain.layout, None) for samples in (self.given or {}).values())
        return self.simulating.deadlines() + [deadline for deadline in found if deadline is not None]

    def state_dict(self) -> dict[str, Any]:
        return self.simulating.state_dict() | {"counted": self._counted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.simulating.load_state_dict(state)
        self._counted = state.get("counted", True)


def _agreeing(pairings: Pairings) -> list[LowFidelity]:
    return [low for low, pairing in pairings.items() if pairing.agrees]
