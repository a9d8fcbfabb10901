"""A simulator's discrepancy, learned from high-fidelity steps that it has repeated."""

from dataclasses import replace

import numpy as np

from mftorch.data.samples import Samples
from mftorch.estimators.exchangeability import typical_gaps
from mftorch.models.gps.outcomes import StepSpace, ordinary_steps, without_rounding
from mftorch.models.termination import Termination
from mftorch.models.uncertain import Luck, UncertainRegression, folds_of

_NOISE_ROWS = 500  # from which to measure the simulator's own noise
_STEADY = 0.02  # an outcome with less noise than this share of its variance is an input of the model


class Calibration:
    """`paired` holds the simulator's draws for each row of `target` in turn. `reference` holds any of its steps,
    and `termination` is their rule. Without `rewards` the simulator's own are ignored. `hidden` (N, D) marks the
    entries of the real next states that do not show the gap.

    The gap is learned from the state, the action and the simulator's own outcome, which tells of contacts and of a
    wrong scale.
    """

    def __init__(
        self,
        space: StepSpace,
        target: Samples,
        paired: Samples,
        reference: Samples,
        termination: Termination,
        rewards: bool,
        hidden: np.ndarray,
        rng: np.random.Generator,
    ):
        self.space, self.termination, self.folds = space, termination, folds_of(len(target))
        self.flat_reward = None if rewards else target.rewards.mean()
        paired, rows = self._believed(paired), ordinary_steps(target)
        outcomes, usual = space.outcomes(target), space.outcomes(self._believed(reference))
        draws = space.outcomes(paired).reshape(len(target), -1, outcomes.shape[1])
        alike = replace(paired, rewards=termination.comparable(paired, target))
        comparable = space.outcomes(alike).reshape(draws.shape)
        gaps = without_rounding(typical_gaps(outcomes, comparable)[rows], outcomes)
        self.centre, self.spread = usual.mean(0), usual.std(0)
        self.steady = draws.var(1).mean(0) < _STEADY * usual.var(0)
        self.steady[0] = False  # an ending's prize need not scale as other rewards do
        # A step that a bound has cut short hides the gap, and moved samples are cut short in their turn.
        layout = space.scaling.layout
        cut = ((target.next_states == layout.low) | (target.next_states == layout.high)) & (layout.periods == 0)
        weights = np.c_[np.ones(len(target)), ~(cut | hidden)[:, ~layout.discrete]][rows]
        inputs = self._features(target, draws.mean(1))[rows]
        self.gap = UncertainRegression(inputs, gaps, weights, self.folds[rows], rng, space.device, space.prior)
        some = np.flatnonzero(rows)[-_NOISE_ROWS:]
        repeats = (some[:, None] * draws.shape[1] + np.arange(draws.shape[1])).ravel()
        self._repeats = comparable[some], self._features(paired[repeats], space.outcomes(paired[repeats]))
        termination.observe(target, reference if rewards else reference[:0], rng)

    def keep(self, transitions: bool, rng: np.random.Generator) -> None:
        """Settle whether to correct the transitions, and model what is then left beyond the simulator's own noise."""
        self.gap.kept[1:] = transitions
        draws, inputs = self._repeats
        # The correction may rescale that noise, and the mean of the draws has added some of it to the errors.
        own, count = (draws + self.gap(inputs).reshape(draws.shape)).var(1).mean(0), draws.shape[1]
        self.gap.model_errors(rng, own * (count + 1) / max(count - 1, 1))
        self.gap.noise[:, 0] = 0  # a return only needs the rewards' mean

    def __call__(self, samples: Samples, luck: Luck | None = None) -> Samples:
        """The simulator's `samples`, moved toward what the high-fidelity system would have done: on average, or
        with this `luck`."""
        samples = self._believed(samples)
        shift = self.gap(self._features(samples, self.space.outcomes(samples)), luck)
        return self.space.moved(samples, shift, self.termination)

    def left_out(self, samples: Samples, rows: np.ndarray) -> Samples:
        """The simulator's repeats of these real rows, each moved by a model that never saw its own."""
        samples = self._believed(samples)
        shift = self.gap.left_out(self._features(samples, self.space.outcomes(samples)), self.folds[rows])
        return self.space.moved(samples, shift, self.termination)

    def _features(self, steps: Samples, outcomes: np.ndarray) -> np.ndarray:
        own = (outcomes - self.centre) * self.steady / np.where(self.steady, self.spread, 1)
        return np.c_[self.space.inputs(steps.states, steps.actions), own]

    def _believed(self, samples: Samples) -> Samples:
        return (
            samples if self.flat_reward is None else replace(samples, rewards=np.full(len(samples), self.flat_reward))
        )
