"""Weighted samples as a problem: with a model that makes more of them, and in which a solver can play."""

from dataclasses import replace

import numpy as np

from mftorch.data.samples import Samples
from mftorch.models.emulator import JITTER, Emulator, Evidence, can_emulate
from mftorch.models.gps.outcomes import StepSpace, TargetModel
from mftorch.models.termination import Termination
from mftorch.settings import FQISettings
from mftorch.solvers.model_rollouts import PolicySelection, compared_actions, jittered, mixture, walks, with_each_action
from mftorch.solvers.policies import loosely_greedy
from mftorch.solvers.solver import Batch, Guide, Problem
from mftorch.tasks.domain import Domain
from mftorch.transfer.transfer import Transfer
from mftorch.worlds.world import MarkovWorld

_DOUBT, _OFFLINE_DOUBT = 0.5, 1.0  # standard errors of a modelled reward
_NEGLIGIBLE_DOUBT = 0.02  # of the rewards' spread
_COPIES_PER_SAMPLE = 30
_WALK, _WALKED_SHARE = 25, 0.6
_LONGEST_EPISODE = 200  # in the model, where the task has no horizon


class Modelling(Transfer):
    """FQI's transfer, which has no cheap data: a model of the real samples alone."""

    def fit(self, target: Samples, rng: np.random.Generator) -> Problem | None:
        self.learner.mark_usable(target.actions)
        return self.as_real(target, target, rng)

    def as_real(self, samples: Samples, target: Samples, rng: np.random.Generator) -> Problem:
        if not self.wants_model(samples):
            return Problem.of(samples)
        model = TargetModel(self.step_space(samples), samples, rng)
        ends, forecast = Termination(samples, model.space.scaling, rng, self.learner.device), model.forecast(samples)
        return self.modelled(Emulator(samples, np.ones(len(samples)), forecast, model, ends, rng), target)

    def modelled(self, emulator: Emulator, target: Samples) -> Problem:
        return ModelledProblem(emulator, self.domain, target, self.fill)

    def wants_model(self, samples: Samples) -> bool:
        """Plenty of samples need no synthetic ones. Where episodes can end, they still need a choice of backup rule."""
        plenty = len(samples) > 3 * self.fill and not samples.terminated.any() and not self.solver.plays
        return self.fill > 0 and not plenty and can_emulate(samples, self.domain.layout)

    def step_space(self, samples: Samples) -> StepSpace:
        return StepSpace.of(
            self.domain.layout, samples.states, self.domain.task, self.learner.device, self.learner.prior
        )

    @property
    def fill(self) -> int:
        return getattr(self.learner.settings, "fill", FQISettings.fill)


class Plain(Transfer):
    """The real samples as they are."""

    def fit(self, target: Samples, rng: np.random.Generator) -> Problem:
        self.learner.mark_usable(target.actions)
        return Problem.of(target)


class ModelledProblem(Problem):
    """Doubt about a reward lowers it for the policy. With no environment to show up a mistake, it does so more."""

    def __init__(self, emulator: Emulator, domain: Domain, target: Samples, fill: int):
        self.emulator, self.domain, self.target, self.fill = emulator, domain, target, fill
        self.offline, held = domain.task.high is None, emulator.samples.states
        self.doubt = _OFFLINE_DOUBT if self.offline else _DOUBT
        self.starts = [target.first_states, target.states] if len(target) else [held]
        self.horizon = domain.task.horizon if domain.task.high is None else domain.task.high.horizon
        lengths = np.bincount(target.episode)[target.terminated[target.last] == 0]
        if self.horizon is None and (lengths == lengths.max(initial=2)).sum() > 1:  # the system cuts its own episodes
            self.horizon = int(lengths.max())
        # One or two real episodes say little about where others will start.
        firsts = [self.starts[0]] * 3 + self.starts[1:]
        world = MarkovWorld(
            lambda states, actions, rng: emulator.play(states, actions, rng, self.doubt),
            lambda count, rng: rng.permutation(mixture(firsts, 4 * count, rng))[:count],
            min(self.horizon or _LONGEST_EPISODE, 5 * _LONGEST_EPISODE),
            np.concatenate([held, np.resize(self.starts[-1], held.shape)]),
        )
        weights = emulator.given.weights
        super().__init__(self._paying(emulator.given, -self.doubt), weights, world)

    def batch(self, guide: Guide, rng: np.random.Generator) -> Batch:
        """The samples and synthetic ones: near the samples, and where the policy so far would go."""
        emulator, domain, held = self.emulator, self.domain, self.emulator.samples.states
        count = min(self.fill, _COPIES_PER_SAMPLE * len(held)) // compared_actions(len(domain.actions))
        walked = 1 + int(_WALKED_SHARE * count)

        def synthetic(states: np.ndarray) -> Evidence:
            return emulator.synthetic(*with_each_action(states, domain.allowed(states), rng))

        def step(states: np.ndarray, actions: np.ndarray) -> Samples:
            return domain.ended(emulator.step(states, actions))

        near = mixture([held, held, self.target.states], max(count - walked, 1), rng)
        evidence = emulator.given.joined(synthetic(jittered(near, JITTER * held.std(0), domain.layout, rng)))
        values = guide(evidence.samples, evidence.weights)
        policy = loosely_greedy(lambda states: domain.modelled_values(states, values))
        evidence = evidence.joined(synthetic(walks(step, policy, [*self.starts, held], walked, _WALK, rng).states))
        samples, weights, doubts = evidence
        # Collecting must go and look, so there doubt raises a reward.
        doubtful = np.average(doubts, weights=weights) > _NEGLIGIBLE_DOUBT * samples.rewards.std() > 0
        optimistic = self._paying(evidence, _DOUBT) if doubtful and not self.offline else None
        trial = PolicySelection(step, emulator.risk, self.starts, domain.gamma, self.horizon)
        return Batch(self._paying(evidence, -self.doubt), weights, trial, optimistic)

    def _paying(self, evidence: Evidence, errors: float) -> Samples:
        samples = evidence.samples
        rewards = samples.rewards + errors * evidence.doubts
        return replace(
            samples, rewards=self.emulator.termination.believable(rewards, samples.terminated, samples.rewards)
        )
