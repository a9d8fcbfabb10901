"""Greedy episodes that stay on a GPU from their first step to their last."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mftorch.data.arrays import beside
from mftorch.data.samples import Samples
from mftorch.tasks.system import ENDLESS, System


class Noise:
    """What a `transition` on tensors gets in place of NumPy's generator."""

    def __init__(self, seed: int, device: torch.device):
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, mean: Any, spread: float, size: Any) -> Tensor:
        device = self.generator.device
        return mean + spread * torch.randn(size, generator=self.generator, dtype=torch.float64, device=device)


def takes_tensors(system: System) -> bool:
    """A subclass must say so again, because what it overrides may need NumPy."""
    return system.batch is not None and vars(type(system.batch)).get("takes_tensors", False)


@torch.inference_mode()
def scoring_episodes(
    system: System, values: Callable[[Tensor], Tensor], count: int, rng: np.random.Generator, device: torch.device
) -> Samples:
    """The rewards of `count` episodes, as samples without states. Every episode is stepped up to the horizon,
    because asking whether all have ended would wait for the host."""
    env: Any = system.batch
    states = torch.tensor(env.test_starts(count, rng), device=device)
    noise, running, rows = Noise(int(rng.integers(2**62)), device), states.new_ones(count, dtype=torch.bool), []
    for _ in range(system.horizon or ENDLESS):
        moved, rewards, ended = env.transition(
            states, beside(states, system.actions.values)[values(states).argmax(1)], noise
        )
        rows.append(rewards.where(running, torch.nan))
        running = running & ~ended
        states = moved.where(running[:, None], states)
    table = torch.stack(rows, 1).cpu().numpy()
    episode, time = np.nonzero(~np.isnan(table))
    none = np.zeros((len(time), 0))
    return Samples(none, 0 * time, table[episode, time], none, 0.0 * time, np.diff(episode, append=-1) != 0)
