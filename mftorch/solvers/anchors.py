"""The rows through which MFMC's Q-function follows the simulator where there are no high-fidelity returns."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mftorch.data.layout import Layout
from mftorch.models.gps.outcomes import can_model
from mftorch.models.q.q_function import Design
from mftorch.solvers.iteration import Backup


@dataclass
class Anchors:
    states: np.ndarray  # (N, D) high-fidelity states
    actions: np.ndarray  # (N,)
    queries: np.ndarray  # (M, D)
    backup: Backup  # from the values of the queries to the (N,) targets

    def added_to(self, design: Design, weight: float) -> Design:
        """`design` with these rows after its own, which weigh `weight` each, and at least 1."""
        return replace(
            design,
            states=np.concatenate([design.states, self.states]),
            actions=np.r_[design.actions, self.actions],
            weights=np.r_[np.full(len(design.actions), max(1, weight)), np.ones(len(self.actions))],
            queries=np.concatenate([design.queries, self.queries]),
        )


def imitating(states: np.ndarray, low_values: np.ndarray, device: torch.device) -> Anchors:
    """Anchors that copy the simulator's action gaps, and most of whatever level the returns give each state.

    If the level were copied too, an untried action would look good wherever the simulator is too optimistic.
    """
    count, wanted = low_values.shape[1], torch.tensor(low_values, device=device)

    def backup(values: Tensor) -> Tensor:
        level = (values - wanted).nan_to_num(neginf=torch.nan, nan=torch.nan).nanmean(1, keepdim=True)
        return (wanted + 0.9 * level).flatten()

    return Anchors(states.repeat(count, 0), np.tile(np.arange(count), len(states)), states, backup)


def states_around(visited: np.ndarray, layout: Layout, count: int, rng: np.random.Generator) -> np.ndarray:
    """Visited states, states near them, and states anywhere within the bounds, in equal shares."""
    states = rng.choice(visited, count)
    if not can_model(layout):
        return np.unique(states, axis=0)
    near, far = states[count // 3 : 2 * count // 3], states[2 * count // 3 :]
    near[:] = layout.moved(near, rng.normal(0, 0.3, near.shape) * visited.std(0) * ~layout.discrete)
    # Bounds far beyond anything visited are formal ones, such as the largest float32.
    centre, reach = visited.mean(0), 10 * visited.std(0)
    low = np.where(layout.discrete, layout.low, np.maximum(layout.low, centre - reach))
    high = np.where(layout.discrete, layout.high + 1, np.minimum(layout.high, centre + reach))
    anywhere = low + (high - low) * rng.random(far.shape)
    bounded = np.isfinite(layout.low) & np.isfinite(layout.high)
    far[:] = np.where(layout.discrete, np.floor(anywhere), np.where(bounded, anywhere, rng.permuted(far, axis=0)))
    return states
