"""Spaces without an environment: inferred from logs, or written into a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mftorch.data.transitions import Transitions, numbers
from mftorch.errors import InputError
from mftorch.tasks.actions import MAX_ACTIONS, Levels
from mftorch.tasks.continuous import is_bounded

_MOST_INFERRED_LABELS, _FEW_LEVELS = 1000, 16


def infer_observation_space(logs: Sequence[Transitions]) -> Space:
    """Unbounded numbers, or labels where a single column of integers spans a short range."""
    if logs[0].observation_space is not None:
        return logs[0].observation_space
    return _infer([part for log in logs for part in (log.observations, log.next_observations)])


def _infer(batches: list[Any]) -> Space:
    first = batches[0]
    if isinstance(first, list) and isinstance(first[0], Mapping):
        first = {key: [row.get(key) for row in first] for key in first[0]}
    if isinstance(first, Mapping):
        return spaces.Dict(
            {key: _infer([part]) if isinstance(part, Mapping) else _box(part) for key, part in first.items()}
        )
    if isinstance(first, tuple):
        raise InputError("Give observation_space for logs whose observations are tuples.")
    box = _box(first)
    if box.shape in ((), (1,)) and all(np.asarray(batch).dtype.kind in "iu" for batch in batches):
        low, high = min(map(np.min, batches)), max(map(np.max, batches))
        if high - low < _MOST_INFERRED_LABELS:
            return spaces.Discrete(int(high - low + 1), start=int(low))
    return box


def _box(batch: Any) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, numbers(batch, "observations").shape[1:], np.float64)


def infer_actions(logs: Sequence[Transitions]) -> tuple[Space, Levels | None]:
    """Labels where whole numbers fill at least half of their range, the levels seen where each recurs, and otherwise
    continuous actions within the range seen."""
    shape, declared = np.shape(logs[0].actions)[1:], logs[0].action_space
    if not (declared is None or isinstance(declared, spaces.Box)):
        return declared, None
    values = np.concatenate([numbers(log.actions, "actions").reshape(len(log), -1) for log in logs])
    axes = [np.unique(column) for column in values.T]
    low, high, count = values.min(0), values.max(0), np.prod([len(axis) for axis in axes], dtype=float)
    if (
        declared is None
        and shape == ()
        and np.array_equal(axes[0], axes[0].round())
        and high[0] - low[0] < min(2 * count, MAX_ACTIONS)
    ):
        return spaces.Discrete(int(high[0] - low[0] + 1), start=int(low[0])), None
    listed = count <= MAX_ACTIONS and max(map(len, axes)) <= max(_FEW_LEVELS, len(values) / 2)
    single = not listed and all(np.asarray(log.actions).dtype == np.float32 for log in logs)
    kind: Any = np.float32 if single else np.float64
    box = spaces.Box(low.reshape(shape).astype(kind), high.reshape(shape).astype(kind), shape, kind)
    box = declared if declared is not None and is_bounded(declared) else box
    return box, [axis.tolist() for axis in axes] if listed else None


def describe(space: Any) -> dict[str, Any]:
    """A space as plain values."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "parts": {key: describe(part) for key, part in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [describe(part) for part in space]}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "shape": [int(size) for size in space.shape]}
    if isinstance(space, spaces.MultiDiscrete):
        return {
            "kind": "MultiDiscrete",
            "n": space.nvec.tolist(),
            "start": space.start.tolist(),
            "dtype": space.dtype.name,
        }
    return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}


def rebuild(plain: dict[str, Any]) -> Space:
    match plain["kind"]:
        case "Dict":
            return spaces.Dict([(key, rebuild(part)) for key, part in plain["parts"].items()])
        case "Tuple":
            return spaces.Tuple([rebuild(part) for part in plain["parts"]])
        case "Box":
            low, high = (np.array(plain[side], plain["dtype"]) for side in ("low", "high"))
            return spaces.Box(low, high, low.shape, plain["dtype"])
        case "MultiBinary":
            return spaces.MultiBinary(plain["shape"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(plain["n"], plain.get("dtype", "int64"), start=plain["start"])
    return spaces.Discrete(plain["n"], start=plain["start"])
