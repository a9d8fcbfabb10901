"""Transitions in the form that learners work on."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from mftorch.data.layout import Layout


@dataclass(frozen=True)
class Samples:
    """N encoded transitions: states are float64 rows, and actions are indices from 0 or, if continuous, rows too."""

    states: np.ndarray  # (N, D)
    actions: np.ndarray  # (N,) or (N, K)
    rewards: np.ndarray  # (N,)
    next_states: np.ndarray  # (N, D)
    terminated: np.ndarray  # (N,) from 0 to 1; a corrected sample may hold a probability
    last: np.ndarray  # (N,) true where the next row does not continue this one
    behaviour: np.ndarray | None = None  # the acting policy's (N, A) probabilities or (N, 2 K) moments, where known
    rare: np.ndarray | None = None  # (N,) true for a rare event, such as a large loss, where those were looked for

    @classmethod
    def independent(
        cls,
        states: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        next_states: np.ndarray,
        terminated: np.ndarray,
    ) -> Samples:
        """Single steps that form no episodes."""
        return cls(states, actions, rewards, next_states, terminated.astype(float), np.ones(len(states), bool))

    @classmethod
    def empty(cls, columns: int) -> Samples:
        states, none = np.zeros((0, columns)), np.zeros(0)
        return cls.independent(states, none.astype(np.int64), none, states, none)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Any]) -> Samples:
        """The Samples whose `arrays` a checkpoint has kept."""
        return cls(**{name: tensor.numpy() for name, tensor in tensors.items()})

    @classmethod
    def join(cls, parts: Sequence[Samples]) -> Samples:
        """The rows of all parts in order. The behaviour is kept only if every row has one."""
        parts = [part for part in parts if len(part)] or parts[:1]
        if any(part.rare is not None for part in parts):
            parts = [replace(part, rare=np.zeros(len(part), bool)) if part.rare is None else part for part in parts]
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        joined: list[Any] = [None if any(x is None for x in c) else np.concatenate(c) for c in columns]
        return cls(*joined)

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, rows: np.ndarray | slice) -> Samples:
        if isinstance(rows, np.ndarray) and rows.dtype.kind == "i":  # `take` copies rows several times faster
            return replace(self, **{name: values.take(rows, 0) for name, values in self.arrays().items()})
        return replace(self, **{name: values[rows] for name, values in self.arrays().items()})

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: values for name, values in vars(self).items() if values is not None}

    def outcomes(self, layout: Layout) -> np.ndarray:
        """(N, 2 + D) each step's reward, its ending, and the change of each column."""
        return np.c_[self.rewards, self.terminated, layout.difference(self.next_states, self.states)]

    @property
    def first_states(self) -> np.ndarray:
        """The state in which each episode starts."""
        return self.states[np.roll(self.last, 1)]

    @property
    def episode(self) -> np.ndarray:
        """(N,) the number of each row's episode, from 0."""
        return np.cumsum(self.last) - self.last

    @property
    def ages(self) -> np.ndarray:
        """(N,) each row's place in its episode, from 0."""
        return np.arange(len(self)) - np.flatnonzero(np.roll(self.last, 1))[self.episode]
