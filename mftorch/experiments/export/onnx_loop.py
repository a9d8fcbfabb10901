"""The graph of a policy that has a controller, a history or a limit on its actions' change."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.solvers.loop_policy import LoopPolicy


class LoopGraph(nn.Module):
    """ONNX keeps nothing between calls, so the memory is an input and an output."""

    def __init__(self, policy: LoopPolicy):
        super().__init__()
        self.policy, self.loop = policy, policy.loop
        self.outputs = ["actions", *["next_memory"] * bool(self.loop.lags)]

    def forward(self, states: Tensor, **given: Tensor) -> tuple[Tensor, ...]:
        loop, space = self.loop, self.loop.actions.space
        if loop.table is not None and "legal" not in given:
            given["legal"] = 0 * states[:, :1] + torch.zeros(len(loop.table)) == 0
        kind = torch.from_numpy(np.zeros(0, space.dtype))
        views, values = self.decided(states, **given)
        actions = (values if kind.is_floating_point() else values.round()).to(kind)
        results = actions.reshape(-1, *space.shape), loop.remembered(views, actions.double())
        return results[: len(self.outputs)]

    def decided(
        self, states: Any, memory: Any = None, controller: Any = None, legal: Any = None, noise: Any = None
    ) -> tuple[Any, Any]:
        """The views and the (N, K) actions, for arrays or for tensors."""
        policy, loop = self.policy, self.loop
        views = loop.view(states, memory, controller)
        values = policy.wanted(views) if loop.table is None else loop.values(policy.ranked(views, legal).argmax(1))
        if noise is not None:
            values = values + policy.scaled(noise, policy.dither)
            listed = loop.table is not None
            values = (
                loop.values(loop.nearest(values, loop.allowed(views, legal))) if listed else loop.bounded(values, views)
            )
        return views, values

    def examples(self, states: np.ndarray, explore: bool, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """The further inputs for these states. Half of them are in mid-episode."""
        loop, task = self.loop, self.loop.task
        given = {"memory": np.zeros((len(states), loop.memory_size))} if loop.lags else {}
        if task.controller is not None:
            given["controller"] = task.controller.at(states)
        if task.masked:
            given["legal"] = task.allowed(states)
        if explore:
            given["noise"] = rng.standard_normal((len(states), loop.size))
        if loop.lags:
            memory = loop.remembered(*self.decided(states, **given))
            given["memory"] = np.roll(memory, 1, 0) * (np.arange(len(states)) % 2)[:, None]
        return given
