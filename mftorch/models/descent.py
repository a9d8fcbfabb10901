"""Gradient steps on a network under a linear layer, of whose outputs each row is asked for two."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from mftorch.models.adam import Adam

Loss = Callable[[Tensor, Tensor], Tensor]


def perceptron(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())


class Descent:
    """For any network and loss."""

    def __init__(self, body: nn.Module, top: nn.Linear, loss: Loss):
        self.body, self.top, self.loss = body, top, loss
        self.adam = Adam(self._parameters())

    def _parameters(self) -> list[Tensor]:
        return [part for part in (*self.body.parameters(), *self.top.parameters()) if part.requires_grad]

    def gradients(self, inputs: Tensor, columns: Tensor, goals: Tensor) -> list[Tensor]:
        """Of the mean loss of the outputs at the (N, 2) `columns` against the (N, 2) `goals`."""
        with torch.enable_grad():
            loss = self.loss(self.top(self.body(inputs)).gather(1, columns), goals).mean()
        return list(torch.autograd.grad(loss, self.adam.parameters, materialize_grads=True))

    def step(self, inputs: Tensor, columns: Tensor, goals: Tensor, rate: float) -> None:
        """Call it with gradients switched off."""
        self.adam.step(self.gradients(inputs, columns, goals), rate)


class PerceptronDescent(Descent):
    """For the default network under the squared error. At its size, autograd takes longer than the arithmetic."""

    def _parameters(self) -> list[Tensor]:
        layers = super()._parameters()
        vector = parameters_to_vector(layers).detach()
        vector_to_parameters(vector, layers)
        self._gradient = torch.zeros_like(vector)
        self._layers = [layer.data.view(len(layer), -1) for layer in layers]
        parts = self._gradient.split([layer.numel() for layer in layers])
        self._slopes = [part.view_as(layer) for part, layer in zip(parts, layers, strict=True)]
        return [vector.requires_grad_()]

    def gradients(self, inputs: Tensor, columns: Tensor, goals: Tensor) -> list[Tensor]:
        weights, biases, columns = self._layers[::2], self._layers[1::2], columns.T
        seen = [inputs.T]  # by each layer, with one row a unit
        sums: list[Tensor] = []
        for weight, bias in zip(weights, biases, strict=True):
            seen += [silu(sums[-1])] if sums else []
            sums.append(torch.addmm(bias, weight, seen[-1]))
        errors = sums[-1].gather(0, columns).sub_(goals.T).div_(len(goals))
        slope = sums[-1].zero_().scatter_(0, columns, errors)
        for layer in reversed(range(len(weights))):
            torch.mm(slope, seen[layer].T, out=self._slopes[2 * layer])
            torch.sum(slope, 1, out=self._slopes[2 * layer + 1])
            if layer:
                slope = torch.ops.aten.silu_backward.default(weights[layer].T @ slope, sums[layer - 1])
        return [self._gradient]
