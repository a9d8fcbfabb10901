"""A regression that learns its features from plenty of cheap rows, and its last layer from a few real ones.

Each source has a last layer of its own. The real one has a Gaussian prior around theirs, and so a posterior in closed
form (after Harrison et al., 2018). Draws from that show what the real rows leave open.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.estimators.bayesian_linear import Posterior, posterior, robust_ridge
from mftorch.models.adam import Adam
from mftorch.models.devices import training
from mftorch.models.ensemble import huber

_WIDTH, _RATE, _MINIBATCH = 64, 6e-3, 256
MOST_UPDATES = 4000
_LARGEST_INPUT = 6.0  # standard deviations; nothing is extrapolated further
# However well the real rows seem to agree with the sources, these doubts remain where the rows say nothing:
_LEAST_SCALE_DOUBT = 0.3  # about the weight of each source
_LEAST_DOUBT = 0.1  # about what each group of features adds, as a share of the output's usual size
_BLIND_DOUBT = 1.0  # the same, with no source to go by


class LastLayer(NamedTuple):
    """A belief about the (P, B) weights that take features to outputs."""

    mean: np.ndarray
    roots: np.ndarray  # (B, P, Q) of each output's covariance
    evidence: float  # the log marginal likelihood of the real rows

    def draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, P, B), in opposite pairs."""
        luck = rng.standard_normal((count // 2, len(self.roots), self.roots.shape[2]))
        return self.mean + np.einsum("bpq,nbq->npb", self.roots, np.r_[luck, -luck])


class NeuralLinear:
    """Of (N, B) `outputs` on (N, F) `inputs`, in any units. `sources` (N,) numbers each row's source from 0. Without
    them the rows only give the scales, the features are random, and nothing is known of the last layer.

    A `robust` fit finds the usual output, and not the mean, so that a disturbance is left whole in its error.
    """

    def __init__(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        sources: np.ndarray | None,
        robust: bool,
        rng: np.random.Generator,
        device: torch.device,
    ):
        self.robust, self.device = robust, device
        self.centre, self.spread = inputs.mean(0), _spread(inputs)
        # That of a column which seldom moves, such as a set-point, is 0.
        self.usual = 1.5 * np.median(np.abs(outputs - np.median(outputs, 0)), 0) if robust else outputs.std(0)
        self.level, self.size = np.zeros(_WIDTH), np.ones(_WIDTH)
        with training(int(rng.integers(2**62)), device):
            layers = nn.Linear(inputs.shape[1], _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU()
            self.body = nn.Sequential(*layers).float().to(device)
            if sources is not None:
                linear = self.features(inputs)[:, _WIDTH:]
                trend = np.einsum("np,npb->nb", linear, self._heads(linear, outputs, sources)[sources])
                self._train(self._tensor(linear[:, :-1]), outputs - trend, sources)
        hidden = self.features(inputs)[:, :_WIDTH]
        self.level, self.size = hidden.mean(0), np.hypot(hidden.std(0), 0.1 * hidden.std(0).mean() + 1e-12)
        none = np.zeros((0, _WIDTH + inputs.shape[1] + 1, outputs.shape[1]))
        self.heads = none if sources is None else self._heads(self.features(inputs), outputs, sources)
        # An output without noise would let a few rows chase the network's own small errors, at any cost elsewhere.
        self.finest = np.zeros(outputs.shape[1])
        if sources is not None and not robust:
            self.finest = (outputs - self.expected(inputs, sources)).std(0)

    def expected(self, inputs: np.ndarray, sources: np.ndarray) -> np.ndarray:
        """(N, B) the outputs by each row's own source."""
        return (self.features(inputs) @ self.heads)[sources, np.arange(len(inputs))]

    def features(self, inputs: np.ndarray) -> np.ndarray:
        """(N, P) the network's, the standardised inputs, and a constant."""
        standard = ((inputs - self.centre) / self.spread).clip(-_LARGEST_INPUT, _LARGEST_INPUT)
        with torch.inference_mode():
            hidden = self.body(self._tensor(standard)).cpu().numpy()
        return np.concatenate([(hidden - self.level) / self.size, standard, np.ones((len(inputs), 1))], 1)

    def adapted(self, inputs: np.ndarray, outputs: np.ndarray, groups: np.ndarray) -> LastLayer:
        """The last layer, given these real rows. Inputs of one of the (F,) `groups` share a prior variance."""
        features, count, width = self.features(inputs), len(self.heads), self.heads.shape[1]
        usual = self.heads.sum(0) / max(count, 1)
        # The real layer may be the sources' mean at another scale, or lie anywhere among them.
        guesses = np.r_[usual[None][:count], self.heads[: count * (count > 1)] - usual]
        groups = np.r_[np.zeros(len(guesses), int), np.ones(_WIDTH, int), groups + 3, 2]
        found: list[Posterior] = []
        bases = [np.c_[guesses[..., column].T, np.eye(width)] for column in range(len(self.usual))]
        for column, basis in enumerate(bases):
            least = ((_LEAST_DOUBT if count else _BLIND_DOUBT) * self.usual[column]) ** 2 / np.bincount(groups)[groups]
            least[: len(guesses)] = _LEAST_SCALE_DOUBT**2 * (self.usual[column] > 0)
            gaps = outputs[:, column] - features @ usual[:, column]
            found.append(posterior(features @ basis, gaps, groups, least, self.robust, self.finest[column]))
        mean = usual + np.stack([basis @ one.mean for basis, one in zip(bases, found, strict=True)], 1)
        roots = np.stack([basis @ one.root for basis, one in zip(bases, found, strict=True)])
        moving = (outputs != 0).sum(0) > len(outputs) / 2
        return LastLayer(mean, roots, float(np.array([one.evidence for one in found])[moving].sum()))

    def _heads(self, features: np.ndarray, outputs: np.ndarray, sources: np.ndarray) -> np.ndarray:
        rows = [sources == source for source in range(sources.max() + 1)]
        return np.stack([robust_ridge(features[own], outputs[own], self.robust) for own in rows])

    def _train(self, inputs: Tensor, outputs: np.ndarray, sources: np.ndarray) -> None:
        sizes = np.abs(outputs).mean(0) + 0.1 * _spread(outputs)
        wanted, own = self._tensor(outputs / sizes), torch.as_tensor(sources, device=self.device)
        top = nn.Linear(_WIDTH, (sources.max() + 1) * outputs.shape[1]).float().to(self.device)
        adam, updates = Adam([*self.body.parameters(), *top.parameters()]), min(MOST_UPDATES, 500 + len(outputs) // 4)
        for update, rows in enumerate(torch.randint(len(inputs), (updates, _MINIBATCH), device=self.device)):
            guessed = top(self.body(inputs[rows])).reshape(_MINIBATCH, -1, outputs.shape[1])
            guessed = guessed.take_along_dim(own[rows, None, None], 1)[:, 0]
            errors = huber(guessed, wanted[rows]) if self.robust else (guessed - wanted[rows]).square()
            adam.minimise(errors.mean(), _RATE * min(1, 1.5 - 1.5 * update / updates))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)


def _spread(values: np.ndarray) -> np.ndarray:
    spread = values.std(0)
    return np.where(spread > 1e-12 * np.abs(values).max(0), spread, 1)
