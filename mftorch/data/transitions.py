"""Transitions as users hold them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mftorch.errors import InputError

# Larger magnitudes are markers for missing data, not measurements, and their squares overflow float32.
LARGEST = 1e18


@dataclass
class Transitions:
    """N steps of one system, in the environment's own values.

    Observations are an array with N rows, a list of N observations, or, for Dict and Tuple spaces, a dict
    or tuple of such arrays. `terminated` marks true endings only; a time limit is `truncated`. `episode`
    labels the rows of each episode. `action_probabilities` has one column an action, or holds the
    probability of the action taken. `columns` names the columns of a flat table, so that they can be
    matched to the environment's by name. `periodic` gives the period of those that wrap around.
    """

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminated: Any
    truncated: Any = None
    episode: Any = None
    action_probabilities: Any = None
    name: str | None = None
    columns: tuple[str, ...] | None = None
    periodic: dict[str, float] | None = None
    observation_space: Any = None  # where the data set declares them; a task with no environment then takes them
    action_space: Any = None
    # A journal holds a Dict's parts by sorted key. Version 1 did so whatever order its names were in.
    by_sorted_keys: bool = False

    def __post_init__(self) -> None:
        self.rewards = numbers(self.rewards, "rewards")
        if self.rewards.ndim == 2 and self.rewards.shape[1] == 1:
            self.rewards = self.rewards[:, 0]
        if self.rewards.ndim != 1:
            raise InputError(f"rewards must hold one number a step, but have shape {self.rewards.shape}.")
        for field in ("observations", "actions", "next_observations", "terminated"):
            self._check_length(field)
        for field in ("truncated", "episode", "action_probabilities"):
            if getattr(self, field) is not None:
                self._check_length(field)
        self.terminated = _flags(self.terminated, "terminated")
        self.truncated = np.zeros(len(self), bool) if self.truncated is None else _flags(self.truncated, "truncated")

    def __len__(self) -> int:
        return len(self.rewards)

    def _check_length(self, field: str) -> None:
        value = getattr(self, field)
        while isinstance(value, Mapping):
            value = next(iter(value.values()), ())
        # A tuple is either N rows or the parts of a Tuple space, which are measured when they are encoded.
        if isinstance(value, tuple) and field.endswith("observations"):
            return
        length = len(value) if hasattr(value, "__len__") and getattr(value, "ndim", None) != 0 else 0
        if length != len(self):
            raise InputError(f"There are {len(self)} rewards but {length} rows of {field}.")


def numbers(values: Any, what: str) -> np.ndarray:
    """A float64 copy of `values`, which must all be finite and of a believable size."""
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot read {what} as an array of numbers: {error}") from None
    valid = np.abs(array) < LARGEST
    if not valid.all():
        where = np.argwhere(~valid)[0]
        place = f" at index {where.tolist()}" if len(where) else ""
        raise InputError(f"Found {array[tuple(where)]}{place} in {what}; expected a number below {LARGEST:g}.")
    return array


def _flags(values: Any, what: str) -> np.ndarray:
    array = numbers(values, what).reshape(-1)
    if len(array) != len(values) or not np.isin(array, (0, 1)).all():
        raise InputError(f"{what} must hold one true or false value a step.")
    return array.astype(bool)
