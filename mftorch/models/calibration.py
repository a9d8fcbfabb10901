"""A simulator's discrepancy, learned from high-fidelity steps that it has repeated."""

import numpy as np

from mftorch.data.samples import Samples
from mftorch.models.gp import GaussianProcess
from mftorch.models.outcomes import StepSpace, without_rounding
from mftorch.models.termination import Termination


class Calibration:
    """`paired` holds the simulator's draws for each row of `target` in turn. `reference` holds any of its steps."""

    def __init__(
        self, space: StepSpace, target: Samples, paired: Samples, reference: Samples, rng: np.random.Generator
    ):
        self.space, outcomes = space, space.outcomes(target)
        draws = space.outcomes(paired).reshape(len(target), -1, outcomes.shape[1])
        gaps = outcomes - draws.mean(1)
        # An ending often brings its own prize, so a reward is compared with the draws that ended as it did.
        alike = paired.terminated.reshape(len(target), -1) == target.terminated[:, None]
        gaps[:, 0] = ((outcomes[:, :1] - draws[..., 0]) * alike).sum(1) / np.maximum(alike.sum(1), 1)
        inputs = space.inputs(target.states, target.actions)
        self.gp = GaussianProcess(inputs, without_rounding(gaps, outcomes), rng, space.device)
        self.termination = Termination(reference, space.scaling, rng, space.device)
        self.termination.observe(target, rng)

    def __call__(self, samples: Samples) -> Samples:
        """The simulator's `samples`, moved toward what the high-fidelity system would have done."""
        shift = self.gp.mean(self.space.inputs(samples.states, samples.actions))
        return self.space.moved(samples, shift, self.termination)
