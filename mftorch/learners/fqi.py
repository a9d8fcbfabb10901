"""Fitted Q-iteration (Ernst et al., 2005) on the target's samples alone."""

from dataclasses import replace

import numpy as np

from mftorch.data.samples import Samples
from mftorch.learners.counting import CountingLearner
from mftorch.learners.fitting import REFINING_ITERATIONS
from mftorch.learners.policies import loosely_greedy
from mftorch.learners.rehearsal import (
    Trial,
    compared_actions,
    jittered,
    mixture,
    walks,
    with_each_action,
)
from mftorch.models.emulator import JITTER, Emulator, Evidence, can_emulate
from mftorch.models.outcomes import StepSpace, TargetModel
from mftorch.models.q_function import ActionValues
from mftorch.models.scaling import Scaling
from mftorch.models.termination import Termination
from mftorch.settings import FQISettings

_DOUBT, _OFFLINE_DOUBT = 0.5, 1.0  # standard errors of a modelled reward
_NEGLIGIBLE_DOUBT = 0.02  # of the rewards' spread
_COPIES_PER_SAMPLE = 30
_WALK, _WALKED_SHARE = 25, 0.6


class FQI(CountingLearner):
    """IW-FQI without sources, and so its baseline."""

    name = "fqi"
    Settings = FQISettings

    def update(self, rng: np.random.Generator) -> ActionValues:
        if self.counter:
            return self.counter.update(rng)
        self.mark_usable(self.target.actions)
        return self.fit_as_real(self.target, rng)

    def fit_as_real(self, samples: Samples, rng: np.random.Generator) -> ActionValues:
        weights, self.hopes = np.ones(len(samples)), None
        if not self.wants_copies(samples):
            return self.fitted_q_iteration(samples, weights, rng)
        model = TargetModel(self.step_space(samples), samples, rng)
        ends, forecast = Termination(samples, model.space.scaling, rng, self.device), model.forecast(samples)
        return self.fit_with_copies(Emulator(samples, weights, forecast, model, ends, rng), rng)

    def fit_with_copies(self, emulator: Emulator, rng: np.random.Generator) -> ActionValues:
        """Iterate on the samples and on copies of them: near the samples, and where the policy so far would go.

        Doubt about a reward lowers it for the policy, and raises it for collecting, which must go and look.
        """
        task, held = self.task, emulator.samples.states
        count = min(self.settings.fill, _COPIES_PER_SAMPLE * len(held)) // compared_actions(len(task.actions))
        walked = 1 + int(_WALKED_SHARE * count)

        def copies(states: np.ndarray) -> Evidence:
            return emulator.copies(*with_each_action(states, self.allowed(states), rng))

        near = mixture([held, held, self.target.states], max(count - walked, 1), rng)
        evidence = emulator.given.joined(copies(jittered(near, JITTER * held.std(0), task.layout, rng)))
        guide = self.values or self.rough_fit(evidence.samples, evidence.weights, rng)
        starts = [self.target.first_states, self.target.states] if len(self.target) else [held]
        policy = loosely_greedy(lambda states: self.modelled_values(states, guide))
        walk = walks(emulator.step, policy, [*starts, held], walked, _WALK, rng)
        samples, weights, doubts = evidence.joined(copies(walk.states))

        def paying(errors: float) -> Samples:
            rewards = samples.rewards + errors * doubts
            return replace(
                samples, rewards=emulator.termination.believable(rewards, samples.terminated, samples.rewards)
            )

        trial = Trial(emulator.step, emulator.risk, starts, task.gamma, self.horizon)
        values = self.fitted_q_iteration(
            paying(-_OFFLINE_DOUBT if self.offline else -_DOUBT), weights, rng, None, trial
        )
        doubtful = np.average(doubts, weights=weights) > _NEGLIGIBLE_DOUBT * samples.rewards.std() > 0
        if doubtful and not self.offline:
            hopeful = self.problem(paying(_DOUBT), weights, rng, like=values)
            self.hopes, _ = hopeful.solve(self.style, REFINING_ITERATIONS)
        return values

    @property
    def offline(self) -> bool:
        """With no environment, no later episode will show up a mistake of the model's."""
        return self.task.high is None

    def wants_copies(self, samples: Samples) -> bool:
        """Plenty of samples need no copies. Where episodes can end, they still need a trial of the styles."""
        plenty = len(samples) > 3 * self.settings.fill and not samples.terminated.any()
        return self.settings.fill > 0 and not plenty and can_emulate(samples, self.task.layout)

    def step_space(self, samples: Samples) -> StepSpace:
        return StepSpace(Scaling.of(self.task.layout, samples.states), self.task.actions.coordinates, self.device)
