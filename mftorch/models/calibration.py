"""A simulator's discrepancy, learned from high-fidelity steps that it has repeated."""

from dataclasses import replace

import numpy as np

from mftorch.data.samples import Samples
from mftorch.estimators.exchangeability import typical_gaps
from mftorch.models.gp import GaussianProcess
from mftorch.models.outcomes import StepSpace, ordinary_steps, without_rounding
from mftorch.models.termination import Termination

_STEADY = 0.02  # an outcome with less noise than this share of its variance may be rescaled


class Calibration:
    """`paired` holds the simulator's draws for each row of `target` in turn. `reference` holds any of its steps,
    and `termination` is their rule. Without `rewards` the simulator's own are ignored.

    The gap is a smooth function plus a multiple of the simulator's outcome, so a wrong scale is learned at once.
    """

    def __init__(
        self,
        space: StepSpace,
        target: Samples,
        paired: Samples,
        reference: Samples,
        termination: Termination,
        rewards: bool,
        rng: np.random.Generator,
    ):
        self.space, self.termination = space, termination
        self.flat_reward = None if rewards else target.rewards.mean()
        outcomes, usual = space.outcomes(target), space.outcomes(self._believed(reference))
        draws = space.outcomes(self._believed(paired)).reshape(len(target), -1, outcomes.shape[1])
        # An ending often brings its own prize, so a reward is compared with the draws that ended as it did.
        alike = paired.terminated.reshape(len(target), -1) == target.terminated[:, None]
        like = np.where(alike.any(1), (draws[..., 0] * alike).sum(1) / np.maximum(alike.sum(1), 1), outcomes[:, 0])
        paid = np.where(alike, draws[..., 0], like[:, None])
        gaps = typical_gaps(outcomes, np.dstack([paid, draws[..., 1:]]))
        self.centre = usual.mean(0)
        self.steady = (draws.var(1).mean(0) < _STEADY * usual.var(0)) & (draws.shape[1] > 1)
        self.steady[0] = False  # an ending's prize need not scale as other rewards do
        rows = ordinary_steps(target)
        inputs, features = space.inputs(target.states, target.actions), self._features(draws.mean(1))
        gaps = without_rounding(gaps[rows], outcomes)
        # A step that a bound has cut short hides the gap, and moved samples are cut short in their turn.
        layout = space.scaling.layout
        cut = ((target.next_states == layout.low) | (target.next_states == layout.high)) & (layout.periods == 0)
        hidden = np.c_[np.zeros(len(gaps)), cut[rows][:, ~layout.discrete]] * 100 * (gaps**2).mean(0)
        self.gp = GaussianProcess(inputs[rows], gaps, rng, space.device, features[rows], np.array([0.1]), hidden)
        termination.observe(target, reference if rewards else reference[:0], rng)

    def __call__(self, samples: Samples) -> Samples:
        """The simulator's `samples`, moved toward what the high-fidelity system would have done."""
        space, samples = self.space, self._believed(samples)
        shift = self.gp.mean(space.inputs(samples.states, samples.actions), self._features(space.outcomes(samples)))
        return space.moved(samples, shift, self.termination)

    def _features(self, outcomes: np.ndarray) -> np.ndarray:
        return ((outcomes - self.centre) * self.steady)[..., None]

    def _believed(self, samples: Samples) -> Samples:
        return (
            samples if self.flat_reward is None else replace(samples, rewards=np.full(len(samples), self.flat_reward))
        )
