"""The water reservoir of Tirinzoni et al. (2018)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from mftorch.data.arrays import beside, namespace
from mftorch.tasks.batch_env import BatchEnv, Outcome

SOURCES: tuple[dict[str, Any], ...] = (
    {"seasons": (1 / 2, -3, -1 / 4), "base": 0.25, "flood_weight": 0.8},
    {"seasons": (3, 1 / 4, 1 / 2), "base": 0.25, "flood_weight": 0.35},
    {"seasons": (1, 0.4, 1), "scale": 7, "flood_weight": 0.7},
    {"seasons": (1 / 2, 1 / 2, 1 / 2), "phase": -np.pi / 12, "offset": 5, "flood_weight": 0.4},
    {"seasons": (1 / 3, 1 / 3, 1 / 3), "phase": np.pi / 8, "flood_weight": 0.6},
    {"seasons": (1, 1 / 3, 2), "offset": 5, "flood_weight": 0.45},
)
_YEAR, _MINIMUM, _FLOOD, _CAPACITY, _DEMAND = 360, 50, 300, 500, 10


class Dam(BatchEnv):
    """Release water each day to meet a demand of 10, and keep the storage below 300."""

    metadata = {
        "render_modes": [],
        "observation_names": ("storage", "day"),
        "periodic": {"day": _YEAR},
        "action_levels": (0, 3, 5, 7, 10, 15, 20, 30),
    }
    horizon, takes_tensors = _YEAR, True

    def __init__(
        self,
        seasons: Sequence[float] = (1, 1 / 2, 1),
        base: float = 0.5,
        phase: float = 0.0,
        scale: float = 8.0,
        offset: float = 4.0,
        flood_weight: float = 0.3,
    ):
        day = np.arange(_YEAR)
        wave = np.array(seasons)[day // 120] * np.sin(3 * np.pi * day / (_YEAR - 1) + phase)
        self.mean_inflow, self.flood_weight = scale * (wave + base) + offset, flood_weight
        # Water above the capacity spills on the next day, so the storage can exceed it by one day's inflow.
        self.observation_space = spaces.Box(np.array([0, 1]), np.array([600, _YEAR]), dtype=np.float64)
        self.action_space = spaces.Box(0, 30, (1,), np.float64)

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.stack([rng.uniform(_MINIMUM, _CAPACITY, count), rng.choice([1, 120, 240], count)], axis=1)

    def test_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.tile([200.0, 1.0], (count, 1))

    def transition(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        xp = namespace(states)
        storage, day = states[:, 0], xp.asarray(states[:, 1].round(), dtype=xp.int64)
        release = actions.reshape(-1).clip((storage - _CAPACITY).clip(min=0), (storage - _MINIMUM).clip(min=0))
        inflow = rng.normal(beside(states, self.mean_inflow)[(day - 1) % _YEAR], 2, len(states))
        flood, shortage = (storage - _FLOOD).clip(min=0) / 4, (_DEMAND - release).clip(min=0) ** 2
        rewards = -self.flood_weight * flood - (1 - self.flood_weight) * shortage
        moved = xp.stack([(storage + inflow - release).clip(min=0), day % _YEAR + 1], 1)
        return moved, rewards, xp.zeros_like(day, dtype=bool)


class ScatteredDam(Dam):
    """Episodes of one step, from any storage and any day."""

    horizon = 1

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.stack([rng.uniform(_MINIMUM, _CAPACITY, count), rng.integers(1, _YEAR + 1, count)], axis=1)
