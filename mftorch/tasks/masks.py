"""The action masks that environments report in `info`, as Gymnasium's Taxi does."""

import warnings
from functools import reduce
from typing import Any

import numpy as np

from mftorch.data.layout import Layout
from mftorch.errors import MftorchWarning

KEY = "action_mask"
_MOST_SIMULATED = 50_000


class ReportedMasks:
    """The latest mask of each state seen. The real system's word outranks a simulator's.

    A state that none has reported takes the mask of the nearest that was.
    Among discrete states nearness means nothing, and there every action stays open.
    """

    def __init__(self, layout: Layout, count: int):
        self.layout, self.count = layout, count
        self.real: dict[bytes, np.ndarray] = {}
        self.simulated: dict[bytes, np.ndarray] = {}
        self._index: tuple[int, Any, np.ndarray, np.ndarray] | None = None

    def __bool__(self) -> bool:
        return bool(self.real or self.simulated)

    def note(self, state: np.ndarray, mask: Any, real: bool) -> None:
        """A MultiDiscrete space has one mask for each of its parts."""
        parts = mask if isinstance(mask, tuple) and np.ndim(mask[0]) else (mask,)
        legal = reduce(np.logical_and.outer, [np.array(part, bool) for part in parts]).ravel()
        if len(legal) != self.count:
            message = f"info['{KEY}'] has {len(legal)} entries for {self.count} actions, so it is not obeyed."
            return warnings.warn(message, MftorchWarning, 2)
        (self.real if real else self.simulated)[state.tobytes()] = legal
        if len(self.simulated) > 2 * _MOST_SIMULATED and not self.layout.discrete.all():
            self.simulated = dict(list(self.simulated.items())[-_MOST_SIMULATED:])

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """(N, A) which actions are legal."""
        legal, unseen = np.ones((len(states), self.count), bool), []
        for row, state in enumerate(states):
            key = state.tobytes()
            if (mask := self.real.get(key, self.simulated.get(key))) is None:
                unseen.append(row)
            else:
                legal[row] = mask
        if unseen and not self.layout.discrete.all():
            legal[unseen] = self._nearest(states[unseen])
        return legal

    def state_dict(self) -> dict[str, Any]:
        return {"real": self._arrays(self.real), "simulated": self._arrays(self.simulated)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, (states, masks) in state.items():
            getattr(self, name).update(zip(map(np.ndarray.tobytes, np.asarray(states)), np.asarray(masks), strict=True))

    def _arrays(self, known: dict[bytes, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        states = np.frombuffer(b"".join(known)).reshape(len(known), len(self.layout))
        return states, np.array(list(known.values()), bool).reshape(len(known), self.count)

    def _nearest(self, states: np.ndarray) -> np.ndarray:
        from scipy.spatial import KDTree

        size = len(self.real) + len(self.simulated)
        if self._index is None or self._index[0] != size:
            known, masks = self._arrays(self.simulated | self.real)
            if masks.any():  # a state with no legal action is an ending, and says nothing of its neighbours
                known, masks = known[masks.any(1)], masks[masks.any(1)]
            scale = np.where(known.std(0) > 0, known.std(0), 1)
            self._index = size, KDTree(known / scale), scale, masks
        _, tree, scale, masks = self._index
        return masks[tree.query(states / scale)[1]]
