"""Relevance-based transfer (Lazaric, Restelli and Bonarini, 2008)."""

import numpy as np

from mftorch.data.samples import Samples
from mftorch.estimators.relevance import Steps, compliance, relevance
from mftorch.models.q.q_function import ActionValues
from mftorch.papers.fqi import SampleTransfer
from mftorch.papers.settings import RBTSettings


class RBT(SampleTransfer):
    """Draws source samples with replacement: sources by their compliance, and samples by their relevance."""

    name = "rbt"
    Settings = RBTSettings
    settings: RBTSettings

    def transfer(self, sources: dict[str, Samples], rng: np.random.Generator) -> ActionValues:
        settings, target = self.settings, self._steps(self.target)
        shares = _chances(np.array([compliance(target, self._steps(s), settings.bandwidth) for s in sources.values()]))
        drawn = {}
        for (name, source), count in zip(sources.items(), (settings.draws * shares).astype(int), strict=True):
            chances = _chances(relevance(self._steps(source), target, settings.bandwidth, settings.mass))
            drawn[name] = source[rng.choice(len(source), count, p=chances)]
        self.log_shares({name: len(part) for name, part in drawn.items()})
        samples = Samples.join([self.target, *drawn.values()])
        return self.plain_iteration(samples, np.ones(len(samples)), rng)

    def _steps(self, samples: Samples) -> Steps:
        return Steps(self.inputs(samples), samples.next_states - samples.states, samples.rewards[:, None])


def _chances(scores: np.ndarray) -> np.ndarray:
    """In proportion to `scores`, or equal if every score has underflowed."""
    return scores / scores.sum() if scores.sum() > 0 else np.full(len(scores), 1 / len(scores))
