"""A neural model of a simulator, which can start from any state where the simulator itself cannot."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import expit
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from mftorch.data.samples import Samples
from mftorch.models.ensemble import MEMBERS, Ensemble, Potential
from mftorch.models.outcomes import StepSpace
from mftorch.models.uncertain import LEAST_STEPS, UncertainRegression, folds_of

_ROWS_A_STEP, _ENDING_STEPS = 7, 2000  # of training
_ORDINARY_PER_ENDING, _LEAST_ENDINGS = 10, 100
_NEGLIGIBLE_CHANCE = 1e-3
_LOST_STEPS = 100  # a step out of all that was seen costs at least this many ordinary ones


class Surrogate:
    """One model gives the next state. Others give the reward and the chance of an ending from the whole step, so
    they still hold for a step that has been moved."""

    def __init__(self, space: StepSpace, samples: Samples, rng: np.random.Generator):
        self.space, self.samples, steps = space, samples, max(len(samples) // _ROWS_A_STEP, LEAST_STEPS)
        inputs, changes = space.inputs(samples.states, samples.actions), space.outcomes(samples)[:, 1:]
        data = inputs, changes, np.ones_like(changes), folds_of(len(samples))
        self.moves = UncertainRegression(*data, rng, space.device, steps)
        self.moves.model_errors(rng)
        self.endings = StepResults(space, samples, steps // 2, rng)

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Samples:
        change = self.moves(self.space.inputs(states, actions), self.moves.luck(len(states), rng))
        none = np.zeros(len(states))
        standing = Samples.independent(states, actions, none, states, none)
        return self.space.moved(standing, np.c_[none, change], self.endings)


class StepResults:
    """What a step pays, and how likely it is to end the episode. A step that leaves the range of all steps seen ends
    it at the worst reward, since nothing is known of what follows (after Kidambi et al., 2020)."""

    def __init__(self, space: StepSpace, samples: Samples, steps: int, rng: np.random.Generator):
        self.space, self.samples, self.spread = space, samples, space.outcomes(samples)[:, 1:].std(0) + 1e-30
        self.reward = _Reward(self, samples[samples.terminated == 0], steps, rng) if space.pay is None else None
        self._fit_endings(samples, rng)

    def observe(self, target: Samples, believed: Samples, rng: np.random.Generator) -> None:
        self._fit_endings(Samples.join([self.samples, target]), rng)

    def comparable(self, draws: Samples, target: Samples) -> np.ndarray:
        """What the simulator would have paid for each real step itself."""
        return (target.rewards if self.reward is None else self.reward(target)).repeat(len(draws) // len(target))

    def settled(self, samples: Samples, rewards: np.ndarray, next_states: np.ndarray) -> Samples:
        """`samples` with these next states. What `rewards` adds to their own is added to the model's."""
        steps, chance = replace(samples, next_states=next_states), np.zeros(len(samples))
        paid = rewards - samples.rewards + (0 if self.reward is None else self.reward(steps))
        if self.odds is not None:
            chance = expit(self.odds(inputs := self.inputs(steps)).mean(0)[:, 0] + self.log_share).astype(float)
            chance[chance < _NEGLIGIBLE_CHANCE] = 0
            if len(rows := np.flatnonzero(chance)):
                paid[rows] += chance[rows] * (self.prize(inputs[rows]) - paid[rows])
        lost = ((next_states < self.low) | (next_states > self.high)).any(1)
        paid[lost], chance[lost] = self.worst, 1
        return replace(steps, rewards=paid, terminated=chance)

    def inputs(self, steps: Samples) -> np.ndarray:
        space = self.space
        return np.c_[space.inputs(steps.next_states, steps.actions), space.outcomes(steps)[:, 1:] / self.spread]

    def _fit_endings(self, samples: Samples, rng: np.random.Generator) -> None:
        """Endings are rare, so the other steps are thinned, and the odds are put right afterwards."""
        ends, self.odds = samples.terminated > 0, None
        self.low, self.high = samples.next_states.min(0), samples.next_states.max(0)
        self.worst = min(samples.rewards.min(), _LOST_STEPS * samples.rewards.mean(), 0)
        if not ends.any():
            return
        share = min(1.0, _ORDINARY_PER_ENDING * max(ends.sum(), _LEAST_ENDINGS) / len(samples))
        rows, device = np.flatnonzero(ends | (rng.random(len(samples)) < share)), self.space.device
        labels, steps = ends[rows, None].astype(float), int(np.clip(len(rows), LEAST_STEPS, _ENDING_STEPS))
        data = self.inputs(samples[rows]), labels, np.ones_like(labels), rng.integers(MEMBERS, size=len(rows))
        loss = partial(binary_cross_entropy_with_logits, reduction="none")
        self.odds, self.log_share = Ensemble(*data, steps, rng, device, loss, linear=False), np.log(share)
        self.prize = _Regression(self.inputs(samples[ends]), samples.rewards[ends], steps // 2, rng, self.space)


class _Regression:
    """The mean of (N,) values, within their range."""

    def __init__(self, inputs: np.ndarray, values: np.ndarray, steps: int, rng: np.random.Generator, space: StepSpace):
        self.centre, self.scale, self.range = values.mean(), values.std() or 1.0, (values.min(), values.max())
        wanted, loss = (values[:, None] - self.centre) / self.scale, partial(mse_loss, reduction="none")
        self.model = Ensemble(
            inputs, wanted, np.ones_like(wanted), folds_of(len(values)), steps, rng, space.device, loss
        )

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return (self.centre + self.scale * self.model(inputs).mean(0)[:, 0]).clip(*self.range)


class _Reward:
    """Many rewards pay for progress, which is the change of a potential (Ng et al., 1999). A policy could go round in
    circles on the errors of any other model of that, so a free regression only joins in if much is left to explain."""

    def __init__(self, results: StepResults, steps: Samples, training: int, rng: np.random.Generator):
        self.space, self.inputs, self.rest = results.space, results.inputs, None
        self.centre, self.unit = np.median(steps.rewards), np.abs(steps.rewards - steps.rewards.mean()).mean() or 1.0
        wanted = (steps.rewards[:, None] - self.centre) / self.unit
        data = self._pairs(steps), wanted, np.ones_like(wanted), folds_of(len(steps))
        self.potential = Potential(self.space.scaling.width, *data, training, rng, self.space.device)
        left = steps.rewards - self(steps)
        rest = _Regression(self.inputs(steps), left, training, rng, self.space)
        self.rest = rest if np.abs(left - rest(self.inputs(steps))).mean() < np.abs(left).mean() / 2 else None

    def __call__(self, steps: Samples) -> np.ndarray:
        paid = self.centre + self.unit * self.potential(self._pairs(steps)).mean(0)[:, 0].astype(float)
        return paid if self.rest is None else paid + self.rest(self.inputs(steps))

    def _pairs(self, steps: Samples) -> np.ndarray:
        return np.c_[self.space.scaling(steps.next_states), self.space.inputs(steps.states, steps.actions)]
