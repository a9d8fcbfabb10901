"""Importance-weighted fitted Q-iteration as published (Tirinzoni et al., 2018), with hand-set kernels and noise."""

from functools import cached_property
from typing import Any

import numpy as np

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.estimators.weights import Belief, effective_sample_size, log_expected_weight
from mftorch.models.q.q_function import ActionValues
from mftorch.papers.fqi import SampleTransfer
from mftorch.papers.gp import paper_kernels, predict, predict_own
from mftorch.papers.settings import PaperIWFQISettings
from mftorch.tasks.system import System

_LARGEST_LOG = 100  # ideal weights have no cap, but their products must stay finite


class PaperIWFQI(SampleTransfer):
    """Weighs each source sample as it is, separately for its reward and for its transition."""

    name = "paper_iwfqi"
    Settings = PaperIWFQISettings
    settings: PaperIWFQISettings

    def transfer(self, sources: dict[str, Samples], rng: np.random.Generator) -> ActionValues:
        pooled = Samples.join(list(sources.values()))
        weights = self.weights(pooled, rng)
        parts = dict(zip(sources, np.split(weights, np.cumsum([len(s) for s in sources.values()])[:-1]), strict=True))
        self.log_shares({name: part[:, 1].sum() for name, part in parts.items()})
        for name, part in parts.items():
            self.metrics[f"weights/reward_ess/{name}"] = effective_sample_size(part[:, 0])
            self.metrics[f"weights/transition_ess/{name}"] = effective_sample_size(part[:, 1])
        weights = np.r_[np.ones((len(self.target), 2)), weights]
        return self.plain_iteration(Samples.join([self.target, pooled]), weights[:, 1], rng, weights[:, 0])

    def weights(self, pooled: Samples, rng: np.random.Generator) -> np.ndarray:
        """(N, 2) the reward and transition weights of all the sources' samples."""
        settings = self.settings
        noise = np.where(np.array(list(self._kernels)) == 0, settings.reward_noise, settings.state_noise)
        if settings.ideal:
            target = self._truth(self.task.high, pooled)
        else:
            latest, points = self.target[-settings.gp_rows :], self.inputs(pooled)
            pairs = zip(self._kernels.values(), self._outcomes(latest).T, strict=True)
            target = np.stack([predict(kernel, self.inputs(latest), y, points, rng) for kernel, y in pairs], -1)
        logs = log_expected_weight(
            self._outcomes(pooled), Belief(target[0], target[1], noise), Belief(self._own[0], self._own[1], noise)
        )
        # A sample counts for nothing where its source's model is too unsure for the expected weight to exist.
        logs = np.where(np.isnan(logs), -np.inf, logs if settings.ideal else logs.clip(max=np.log(settings.max_weight)))
        return np.exp(np.c_[logs[:, 0], logs[:, 1:].sum(1)].clip(max=_LARGEST_LOG))

    def prepare(self) -> None:
        self._kernels = paper_kernels(self.settings.kernels, len(self.task.layout))
        known = (self.task.high, *self._systems.values()) if self.settings.ideal and self.task.sources else ()
        if not all(system and system.batch for system in known):
            raise InputError(
                "Ideal weights need the true models: the high-fidelity environment and each source's must be a "
                "BatchEnv. For sources that are logs, list their environments as low=, in the same order."
            )
        super().prepare()

    @cached_property
    def _own(self) -> np.ndarray:
        """(2, N, B) each source's means and variances at its own samples."""
        assert self.sources is not None
        parts, rng = [], np.random.default_rng(0)
        for name, samples in self.sources.items():
            if self.settings.ideal:
                parts.append(self._truth(self._systems[name], samples))
            else:
                pairs = zip(self._kernels.values(), self._outcomes(samples).T, strict=True)
                parts.append(np.stack([predict_own(kernel, self.inputs(samples), y, rng) for kernel, y in pairs], -1))
        return np.concatenate(parts, 1)

    @property
    def _systems(self) -> dict[str, System | None]:
        """The environment behind each source, where it is known. It goes by name, since `self.sources` is sorted."""
        sources, simulators = self.task.sources, self.task.simulators
        listed: list[Any] = simulators if len(simulators) == len(sources) else [None] * len(sources)
        pairs = zip(sources.items(), listed, strict=True)
        return {name: low if isinstance(given, Samples) else given[1] for (name, given), low in pairs}

    def _outcomes(self, samples: Samples) -> np.ndarray:
        """(N, B) the reward and the weighed columns of the next state."""
        return np.c_[samples.rewards, samples.next_states][:, list(self._kernels)]

    def _truth(self, system: System | None, samples: Samples) -> np.ndarray:
        """(2, N, B) what the environment's equations give with their noise off, and no variance."""
        assert system is not None
        silent: Any = _NoNoise()
        means = self._outcomes(system.step_batch(samples.states, samples.actions, silent))
        return np.stack([means, np.zeros_like(means)])


class _NoNoise:
    """A random generator whose normal draws are their means."""

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> np.ndarray:
        return loc + np.zeros(np.shape(scale) if size is None else size)

    def __getattr__(self, name: str) -> Any:
        raise InputError(f"Ideal weights need noise that is drawn by rng.normal, but an environment calls rng.{name}.")
