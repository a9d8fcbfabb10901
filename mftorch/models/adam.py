"""PyTorch's fused Adam step without the Optimizer class, whose first use spends over a second on imports, and whose
bookkeeping takes longer than the step of a small network."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_USUAL: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0, "amsgrad": False, "maximize": False}


class Adam:
    def __init__(self, parameters: Iterable[Tensor], epsilon: float = 1e-8):
        self.parameters, self.epsilon = [part for part in parameters if part.requires_grad], epsilon
        self.means, self.squares = ([torch.zeros_like(part) for part in self.parameters] for _ in range(2))
        self.counts = [self.parameters[0].new_zeros(())] * len(self.parameters)  # one tensor, since all step together

    def minimise(self, loss: Tensor, rate: float) -> None:
        self.step(torch.autograd.grad(loss, self.parameters, materialize_grads=True), rate)

    def step(self, gradients: Sequence[Tensor], rate: float) -> None:
        # The fused step walks through memory, so each gradient must be laid out as its parameter is.
        laid_out = [
            slope if slope.stride() == part.stride() else torch.empty_like(part).copy_(slope)
            for slope, part in zip(gradients, self.parameters, strict=True)
        ]
        with torch.no_grad():
            self.counts[0].add_(1)
            moments: tuple[Any, Any, Any, Any] = (self.means, self.squares, [], self.counts)
            torch._fused_adam_(self.parameters, laid_out, *moments, lr=rate, eps=self.epsilon, **_USUAL)

    def state_dict(self) -> dict[str, Any]:
        return {"means": self.means, "squares": self.squares, "counts": self.counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, own in self.state_dict().items():
            for tensor, saved in zip(own, state[name], strict=True):
                tensor.copy_(saved)
