"""MFMC's transfer: screen the simulators, learn how each differs from the real steps, and lead with the closest."""

from copy import copy
from typing import Any, NamedTuple

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.estimators import control_variates as cv
from mftorch.estimators.exchangeability import typical_gaps
from mftorch.estimators.screening import contradictions
from mftorch.models.gps.outcomes import can_compare, screened_steps
from mftorch.settings import MFMCSettings
from mftorch.solvers.refit import action_values, step_values
from mftorch.solvers.solver import Owner, Problem, Solver, Trained
from mftorch.tasks.deadline import Deadline
from mftorch.transfer.correcting import Corrected, corrected, mismatch
from mftorch.transfer.identification import check_ranges, identified
from mftorch.transfer.low_fidelity import LowFidelity, SimulatorProblem
from mftorch.transfer.pairing import By, Pairing, pair
from mftorch.transfer.transfer import Transfer


class Residuals(NamedTuple):
    errors: np.ndarray  # (N, K) how much better each real step turned out than each simulator's repeats of it
    trust: np.ndarray  # (K,)
    bias: float  # by how much the world misjudges a step's value, or infinity where the repeats cannot show that


class CalibratedProblem(SimulatorProblem):
    """The first of the `simulators` is the world, and each gives a control variate."""

    def __init__(self, simulators: list[Corrected], solver: Solver, target: Samples, rng: np.random.Generator):
        best, self.simulators = simulators[0], simulators
        self.agrees, plain = best.pairing.agrees, best.low.problem(solver, target)
        if best.move is None:
            super().__init__(best.low, solver, target, copy, best.low.world, plain.name)
        else:
            super().__init__(best.low, solver, target, best.move, best.world(target, rng), None)
            self.imitation = best.pairing.by is By.MODEL

    def residuals(self, policy: Trained, points: np.ndarray) -> Residuals:
        """Of the last N real steps, by the values of `policy`. `points` are their standardised real states, in which
        a bias may show that the simulator's own states hide."""
        domain, count, target = self.low.domain, len(points), self.target[-len(points) :]
        real, own = step_values(policy, target, domain), action_values(policy, target, domain)
        groups = target.actions
        if domain.actions.continuous:
            points, groups = np.c_[points, domain.actions.coordinates(groups)], np.zeros(count, int)
        columns, trust, biases = [], [], []
        for _, pairing, _ in self.simulators:
            draws = pairing.draws[-count * (len(pairing.draws) // len(self.target)) :]
            drawn = step_values(policy, draws, domain).reshape(count, -1)
            if whole := pairing.by in (By.SEED, By.REPLAY):
                # An episode of the same seed shares the real one's luck, which its own residuals show.
                column = usual = drawn[:, 0] - action_values(policy, draws, domain)
            else:
                column, usual = real - drawn.mean(1), typical_gaps(real[:, None], drawn[..., None])[:, 0]
            valid = pairing.valid[-count:]
            columns.append(column * valid)
            mass = 0.0 if pairing.agrees else cv.squared_bias_mass(usual * valid, points, groups)
            trust.append(cv.trust(mass, float(np.mean((real - own) ** 2))))
            biases.append(np.inf if whole else (mass / count ** (2 / 3)) ** 0.5)
        return Residuals(np.stack(columns, 1), np.array(trust), biases[0])


class Simulating(Transfer):
    """The simulators as they are, whatever the real steps show."""

    def __init__(self, learner: Owner, solver: Solver, lows: list[LowFidelity]):
        super().__init__(learner, solver)
        self.lows = lows

    def prepare(self) -> None:
        for low in self.lows:
            if not len(low.cover):
                check_ranges(low)
            low.start(self.solver, np.random.default_rng(self.learner.seed))

    def fit(self, target: Samples, rng: np.random.Generator) -> Problem | None:
        return self.lows[0].problem(self.solver, target[:0])

    def pretrain(self, target: Samples, rng: np.random.Generator) -> None:
        """A solver that plays starts in the simulator as it is, even if real samples were there from the start."""
        if self.lows and self.solver.plays and self.solver.policy is None:
            self.solver.improve(self.lows[0].problem(self.solver, target[:0]), rng)

    def identified(self, target: Samples, rng: np.random.Generator) -> list[LowFidelity]:
        """The simulators, with their parameters fitted to the real steps."""
        return [identified(low, self.solver, target, rng.spawn(1)[0]) for low in self.lows]

    def deadlines(self) -> list[Deadline]:
        return [low.probe.deadline for low in self.lows if low.probe.deadline is not None]

    def state_dict(self) -> dict[str, Any]:
        return {"lows": [low.state_dict() for low in self.lows]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "lows" not in state:
            return
        if len(self.lows) != len(state["lows"]):
            raise InputError(f"The task has {len(self.lows)} simulators, but {len(state['lows'])} were saved.")
        for low, saved in zip(self.lows, state["lows"], strict=True):
            low.load_state_dict(saved)


class Calibrating(Simulating):
    def __init__(self, learner: Owner, solver: Solver, lows: list[LowFidelity], settings: MFMCSettings):
        super().__init__(learner, solver, lows)
        self.settings = settings

    def fit(self, target: Samples, rng: np.random.Generator) -> Problem | None:
        if not len(target):
            return super().fit(target, rng)
        self.pretrain(target, rng.spawn(1)[0])
        # Each use has a stream of its own, so that a round is the same whatever an interrupted one had got done.
        lows = self.identified(target, rng) if self.settings.calibrate else self.lows
        pairings = [pair(low, self.solver, target, self.settings.draws, rng.spawn(1)[0]) for low in lows]
        passed = np.array([self._screen(*both, target, rng) for both in zip(lows, pairings, strict=True)])
        self.learner.put_aside([low.name for low in lows], passed)
        kept = [one for one in zip(lows, pairings, passed, strict=True) if one[2][1]]
        kept.sort(key=lambda one: (not one[1].agrees, mismatch(target, one[1], one[0].space.scaling)))
        simulators = [
            corrected(low, pairing, target, kinds[0], rng) if self.settings.calibrate else Corrected(low, pairing, None)
            for low, pairing, kinds in kept
        ]
        return CalibratedProblem(simulators, self.solver, target, rng) if simulators else None

    def _screen(self, low: LowFidelity, pairing: Pairing, target: Samples, rng: np.random.Generator) -> np.ndarray:
        """(2,) whether the simulator's rewards, and its transitions, are fit to use."""
        domain, space = self.domain, low.space
        if pairing.agrees or not can_compare(domain.layout) or not (low.probe.settable or low.emulator):
            return np.ones(2, bool)
        real, taken, states, actions = screened_steps(target, domain.actions)
        if not domain.actions.continuous:
            legal = domain.allowed(states)[range(len(states)), actions]
            actions = np.where(legal, actions, real.actions.repeat(len(domain.actions)))
        outcomes = space.outcomes(real)
        if low.probe.settable:
            others = space.outcomes(low.sample(states, actions, rng))
            drawn = space.outcomes(pairing.draws).reshape(len(target), -1, outcomes.shape[1])
            noise = np.median(drawn.var(1), 0)
        else:
            assert low.emulator is not None
            others, noise = low.emulator.model.predict(states, actions).mean, low.emulator.model.gp.noise
        others, coordinates = others.reshape(len(real), -1, outcomes.shape[1]), domain.actions.coordinates(real.actions)
        variance = space.outcomes(low.samples).var(0)
        return ~contradictions(outcomes, space.scaling(real.states), taken, others, noise, variance, coordinates)

    def state_dict(self) -> dict[str, Any]:
        return {"lows": [saved | {"draws": self.settings.draws} for saved in super().state_dict()["lows"]]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for saved in state.get("lows", []):
            if saved["draws"] != self.settings.draws:
                raise InputError(f"It was saved with draws={saved['draws']}, which cannot change within a run.")
        super().load_state_dict(state)
