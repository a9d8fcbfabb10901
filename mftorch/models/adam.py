"""PyTorch's Adam step without its Optimizer class, whose first use spends over a second importing the compiler."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

_USUAL: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0,
    "amsgrad": False,
    "maximize": False,
}


class Adam:
    def __init__(self, parameters: list[Tensor]):
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.means, self.squares = ([torch.zeros_like(p) for p in self.parameters] for _ in range(2))
        self.counts = [parameter.new_zeros(()) for parameter in self.parameters]

    def descend(self, loss: Tensor, rate: float) -> None:
        gradients = [g.contiguous() for g in torch.autograd.grad(loss, self.parameters, materialize_grads=True)]
        with torch.no_grad():
            adam(self.parameters, gradients, self.means, self.squares, [], self.counts, fused=True, lr=rate, **_USUAL)
