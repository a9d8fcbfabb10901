"""Giving an actor its action values."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mftorch.models.adam import Adam
from mftorch.models.q.actor import Critic, NetworkActor, triangle
from mftorch.models.q.layers import Layers, Scale
from mftorch.solvers.playing import Playing

_STEPS, _MINIBATCH, _RATE = 600, 256, 4e-3


def regress(network: Layers, error: Callable[[Tensor], Tensor], count: int, steps: int = _STEPS) -> Layers:
    """The network after `steps` gradient steps on the `error` of random batches of `count` rows."""
    adam = Adam(network.train().parameters())
    for step, rows in enumerate(torch.randint(count, (steps, _MINIBATCH), device=network.top.weight.device)):
        adam.minimise(error(rows), _RATE * min(1, 2 - 2 * step / steps))
    return network.frozen()


def state_value(solver: Playing, inputs: Tensor, values: Tensor) -> tuple[Layers, Scale]:
    """A network for the (N,) `values` of N states."""
    network, scale = solver.layers(1, "smooth"), Scale()
    scale.follow(values)
    wanted = scale.standardised(values).nan_to_num()
    return regress(
        network, lambda rows: (network(inputs[rows])[:, 0] - wanted[rows]).square().mean(), len(inputs)
    ), scale


def with_critic(
    solver: Playing,
    actor: NetworkActor,
    value: tuple[Layers, Scale],
    states: np.ndarray,
    actions: np.ndarray,
    targets: Tensor,
) -> NetworkActor:
    """The actor, with a normalised advantage function fitted to the (N,) values of these steps.

    The advantages get a network of their own, at their own scale, or the far larger values would drown them.
    """
    inputs, size = actor.inputs(states), actor.actions.size
    with torch.no_grad():
        away = solver.tensor(actor.actions.coordinates(actions)).float() - actor.of_tensor(states)
        advantages = targets - value[1](value[0](inputs))[:, 0]
    unit = float(advantages.square().mean().sqrt())
    wanted, network = (advantages / (unit or 1)).float(), solver.layers(1 + size * (size + 1) // 2, "smooth")

    def error(rows: Tensor) -> Tensor:
        outputs = network(inputs[rows])
        loss = (away[rows, :, None] * triangle(outputs, size)).sum(1).square().sum(1)
        return solver.q.loss((outputs[:, 0] - loss)[:, None], wanted[rows, None]).mean()

    return replace(actor, critic=Critic(*value, regress(network, error, len(inputs)), unit))
