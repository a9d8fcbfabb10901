"""Shared-dynamics transfer (Laroche and Barlier, 2017)."""

import numpy as np

from mftorch.data.samples import Samples
from mftorch.models.q.q_function import ActionValues
from mftorch.papers.fqi import SampleTransfer


class SDT(SampleTransfer):
    """Models the reward on the target's samples alone, and takes every source transition unweighted."""

    name = "sdt"

    def transfer(self, sources: dict[str, Samples], rng: np.random.Generator) -> ActionValues:
        samples = Samples.join([self.target, *sources.values()])
        self.log_shares({name: len(source) for name, source in sources.items()})
        from_target = np.arange(len(samples)) < len(self.target)
        return self.plain_iteration(samples, np.ones(len(samples)), rng, from_target.astype(float))
