"""A few small networks, each trained without one fold of the rows (after Chua et al., 2018).

Their disagreement shows what the rows leave open, and every row has a member that never saw it.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from mftorch.models.adam import Adam
from mftorch.models.devices import training

type Loss = Callable[[Tensor, Tensor], Tensor]  # of outputs and what they should be, entry by entry

MEMBERS = 5
_RATE, _MINIBATCH = 5e-3, 128
_LOOKS, _PATIENCE = 20, 4  # at the rows left out; training stops after so many without a gain
_PENALTIES = np.logspace(-3, 5, 9)
_LARGEST_INPUT = 6.0  # standard deviations; nothing is extrapolated further


def huber(outputs: Tensor, wanted: Tensor) -> Tensor:
    return torch.nn.functional.smooth_l1_loss(outputs, wanted, reduction="none", beta=0.3)


class Ensemble:
    """Member k is fitted to the (N, B) `outputs` of the rows whose fold is not k. Both they and the (N, P) `inputs`
    should be of about unit size. `weights` (N, B) says which entries count.

    A member starts as a ridge regression if `linear`, so that a few rows already teach it a trend, and else as zero. It
    keeps the state of its network that does best on its own fold.
    """

    def __init__(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        weights: np.ndarray,
        folds: np.ndarray,
        steps: int,
        rng: np.random.Generator,
        device: torch.device,
        width: int,
        loss: Loss = huber,
        linear: bool = True,
    ):
        self.device, sizes = device, (inputs.shape[1], width, width, outputs.shape[1])
        known = np.c_[inputs.clip(-_LARGEST_INPUT, _LARGEST_INPUT), np.ones(len(inputs))]
        self.trend = self._tensor(
            _ridges(known, outputs, weights, folds) if linear else np.zeros((MEMBERS, sizes[0] + 1, sizes[-1]))
        )
        with training(int(rng.integers(2**62)), device):
            self.layers = [
                part.to(device)
                for before, after in pairwise(sizes)
                for part in (torch.randn(MEMBERS, before, after) / before**0.5, torch.zeros(MEMBERS, 1, after))
            ]
            self.layers[-2].zero_()
            self.layers = [part.float().requires_grad_() for part in self.layers]
            self._train(self._tensor(inputs), self._tensor(outputs), self._tensor(weights), folds, steps, loss)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """(K, N, B) each member's predictions."""
        with torch.no_grad():
            return torch.cat([self._forward(part) for part in self._tensor(inputs).split(4096)], 1).cpu().numpy()

    def left_out(self, inputs: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """(N, B) each row's prediction by the member that never saw its fold."""
        return self(inputs)[folds, np.arange(len(folds))]

    def _forward(self, inputs: Tensor) -> Tensor:
        """(N, P) or (K, N, P) to (K, N, B)."""
        inputs = inputs.clamp(-_LARGEST_INPUT, _LARGEST_INPUT).expand(MEMBERS, -1, -1)
        first, first_bias, second, second_bias, top, top_bias = self.layers
        hidden = silu(torch.baddbmm(second_bias, silu(torch.baddbmm(first_bias, inputs, first)), second))
        return torch.baddbmm(top_bias + self.trend[:, -1:], hidden, top) + inputs @ self.trend[:, :-1]

    def _train(
        self, inputs: Tensor, outputs: Tensor, weights: Tensor, folds: np.ndarray, steps: int, loss: Loss
    ) -> None:
        def rows(own: bool) -> Tensor:
            """(K, M) those of each member's own fold, or of the others."""
            found = [np.flatnonzero((folds == member) == own) for member in range(MEMBERS)]
            found = [part if len(part) else np.arange(len(folds)) for part in found]
            return torch.as_tensor(np.stack([np.resize(part, max(map(len, found))) for part in found])).to(self.device)

        def errors(chosen: Tensor) -> Tensor:
            return (loss(self._forward(inputs[chosen]), outputs[chosen]) * weights[chosen]).mean((1, 2))

        seen, left_out, adam = rows(False), rows(True), Adam(self.layers)
        best = [part.detach().clone() for part in self.layers]
        least, idle, size = errors(left_out).detach(), 0, min(_MINIBATCH, seen.shape[1])
        for look in range(_LOOKS):
            for _ in range(steps // _LOOKS):
                chosen = seen.gather(1, torch.randint(seen.shape[1], (MEMBERS, size), device=self.device))
                adam.minimise(errors(chosen).sum(), _RATE * min(1, 2 - 2 * look / _LOOKS))
            with torch.no_grad():
                better = (latest := errors(left_out)) < least
                for kept, part in zip(best, self.layers, strict=True):
                    kept[better] = part[better]
            least, idle = torch.minimum(least, latest.nan_to_num(torch.inf)), 0 if better.any() else idle + 1
            if idle == _PATIENCE:
                break
        self.layers = best

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)


def _ridges(inputs: np.ndarray, outputs: np.ndarray, weights: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """(K, P, B) coefficients. Each output gets the penalty that does best on the folds. The last input, the constant,
    is penalised no more than by a single row."""
    found = np.zeros((len(_PENALTIES), MEMBERS, inputs.shape[1], outputs.shape[1]))
    errors = np.zeros((len(_PENALTIES), outputs.shape[1]))
    for pattern in np.unique(weights.T, axis=0):
        columns = np.flatnonzero((pattern == weights.T).all(1))
        for member in range(MEMBERS):
            weighed, own = inputs.T * (pattern * (folds != member)), folds == member
            gram, moments = weighed @ inputs, weighed @ outputs[:, columns]
            for index, penalty in enumerate(_PENALTIES):
                diagonal = np.diag(np.r_[np.full(len(gram) - 1, penalty), min(penalty, 1)])
                found[index, member][:, columns] = solved = np.linalg.solve(gram + diagonal, moments)
                errors[index, columns] += pattern[own] @ np.square(inputs[own] @ solved - outputs[own][:, columns])
    return np.take_along_axis(found, errors.argmin(0)[None, None, None], 0)[0]
