"""Observations of any supported space, as flat float64 rows and back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from math import hypot, prod
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mftorch.data.layout import Layout
from mftorch.data.table_file import column_key
from mftorch.data.transitions import LARGEST, numbers
from mftorch.errors import InputError, suggestion

type Path = tuple[str | int, ...]
type Periodic = Mapping[Any, float]

MAX_COLUMNS = 50_000
MAX_LABELS = 20_000
_FEW = 64  # up to this many numbers are checked faster in Python than by NumPy


class ObservationCodec:
    """Encodes observations as states: one column a number, with discrete labels kept as they are.

    A state holds a Dict's parts by sorted key, so that spaces which list them differently agree. `names` and the
    indices of `periodic` follow the space's own order, as Gymnasium flattens it.
    """

    def __init__(self, space: Space, names: Sequence[str] | None = None, periodic: Periodic | None = None):
        self.space = space
        self._leaves = list(_leaves(space, ()))
        self._sizes = [int(np.prod(leaf.shape or ())) for _, leaf in self._leaves]
        if not 0 < sum(self._sizes) <= MAX_COLUMNS:
            raise InputError(f"An observation has {sum(self._sizes):,} numbers; the limit is {MAX_COLUMNS:,}.")
        low, high = (np.concatenate(b) for b in zip(*(_bounds(leaf) for _, leaf in self._leaves), strict=True))
        discrete = np.repeat([not isinstance(leaf, spaces.Box) for _, leaf in self._leaves], self._sizes)
        if (labels := (high[discrete] - low[discrete] + 1).sum()) > MAX_LABELS:
            raise InputError(f"The observations have {labels:,.0f} discrete labels; the limit is {MAX_LABELS:,}.")
        if names and len(names) != len(low):
            raise InputError(f"There are {len(names)} observation names for {len(low)} columns.")
        self.places = self._places(names)  # (D,) where each column of a state stands in the user's lists
        listed = tuple(names or np.array(list(self._default_names()))[self.places.argsort()].tolist())
        periods = _periods(periodic or {}, listed)[self.places]
        self.layout = Layout(tuple(listed[place] for place in self.places), low, high, discrete, periods)
        self._box_shape = space.shape if isinstance(space, spaces.Box) else None
        self._labels = range(int(low[0]), int(high[0]) + 1) if isinstance(space, spaces.Discrete) else None
        self._label_shape = space.shape if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary) else None
        self._discrete_columns = np.flatnonzero(discrete).tolist()

    def encode(self, observations: Any) -> tuple[np.ndarray, bool]:
        """The (N, D) states of one observation or a batch, and whether it was a single one."""
        if (state := self._usual(observations)) is not None:
            return state[None], True
        parts, single = [], []
        for (path, leaf), size in zip(self._leaves, self._sizes, strict=True):
            what = "observations" + "".join(f"[{key!r}]" for key in path)
            values, shape = numbers(_pick(observations, path, self.space), what), leaf.shape or ()
            alone = values.shape == shape or (size == 1 and values.ndim == 0)
            if not alone and values.shape[1:] not in (shape, (size,), () if size == 1 else None):
                raise InputError(f"{what} have shape {values.shape}, which does not fit the space {leaf}.")
            parts.append(values.reshape(-1, size))
            single.append(alone)
        if len({len(part) for part in parts}) > 1:
            raise InputError(f"The parts of the observations differ in length: {[len(p) for p in parts]}.")
        return self.checked(np.hstack(parts) if len(parts) > 1 else parts[0]), all(single)

    def encode_one(self, observation: Any) -> np.ndarray:
        if (state := self._usual(observation)) is not None:
            return state
        states, _ = self.encode(observation)
        if len(states) != 1:
            raise InputError(f"Expected one observation of {self.space}, but got {len(states)} times as many values.")
        return states[0]

    def checked(self, states: np.ndarray) -> np.ndarray:
        """`states`, once their discrete columns are known to hold labels of the space."""
        layout = self.layout
        for column in self._discrete_columns:
            values, low, high = states[:, column], layout.low[column], layout.high[column]
            wrong = (values < low) | (values > high) | (values != np.round(values))
            if wrong.any():
                raise InputError(
                    f"'{layout.names[column]}' is {values[wrong][0]:g} in row {wrong.argmax()}, "
                    f"but must be a whole number from {low:g} to {high:g}."
                )
        return states

    def decode(self, state: np.ndarray) -> Any:
        """The observation that one state encodes."""
        if self._labels is not None:
            return int(state[0])
        return _build(self.space, state, 0)[0]

    def decode_all(self, states: np.ndarray) -> Iterable[Any]:
        """The observation of each of the (N, D) states."""
        return map(self.decode, states) if not self._box_shape else _cast(self.space, states)

    def signature(self) -> dict[Path, Any]:
        """What two spaces must share for their states to mean the same. Bounds and precision may differ."""
        return {
            path: leaf.shape if isinstance(leaf, spaces.Box) else [b.tolist() for b in _bounds(leaf)]
            for path, leaf in self._leaves
        }

    def _usual(self, observation: Any) -> np.ndarray | None:
        """The (D,) state of one valid observation that is not nested, which every step pays for. Otherwise None."""
        if type(observation) is np.ndarray and observation.shape == self._box_shape and observation.dtype.kind in "fiu":
            state = observation.astype(np.float64).ravel()
            return state if (hypot(*state.tolist()) if len(state) <= _FEW else np.abs(state).max()) < LARGEST else None
        if self._labels is not None and isinstance(observation, int | np.integer) and int(observation) in self._labels:
            return np.array([float(observation)])
        if type(observation) is np.ndarray and observation.shape == self._label_shape and observation.dtype.kind == "i":
            state = observation.astype(np.float64).ravel()
            return state if ((state >= self.layout.low) & (state <= self.layout.high)).all() else None
        return None

    def _places(self, names: Sequence[str] | None) -> np.ndarray:
        sizes = {path: size for (path, _), size in zip(self._leaves, self._sizes, strict=True)}
        paths = [path for path, _ in _leaves(self.space, (), list)]
        starts = dict(zip(paths, accumulate((sizes[path] for path in paths), initial=0), strict=False))
        flattened = np.concatenate([starts[path] + np.arange(size) for path, size in sizes.items()])
        if not names or not any(isinstance(key, str) for path in paths for key in path):
            return flattened
        # A name that is a key's own belongs to that key, wherever it stands in the list.
        own, given = ([column_key(name) for name in part] for part in (self._default_names(), names))
        if sorted(own) == sorted(given) and len(set(own)) == len(own):
            return np.argsort(given)[np.argsort(np.argsort(own))]
        known = set(own)
        for places in (flattened, np.arange(len(own))):
            if all(given[place] == key or given[place] not in known for key, place in zip(own, places, strict=True)):
                return places
        order = [own[column] for column in flattened.argsort()]
        raise InputError(f"The observation names {list(names)} put a key's name on another key. The order is {order}.")

    def _default_names(self) -> Iterator[str]:
        for (path, _), size in zip(self._leaves, self._sizes, strict=True):
            stem = "_".join(map(str, path if path and isinstance(path[0], str) else ("obs", *path)))
            yield from [stem] if size == 1 else (f"{stem}_{i}" for i in range(size))


def _leaves(space: Space, path: Path, ordered: Callable[[Any], list[str]] = sorted) -> Iterator[tuple[Path, Space]]:
    if isinstance(space, spaces.Dict):
        for key in ordered(space.spaces):
            yield from _leaves(space[key], (*path, key), ordered)
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, (*path, index), ordered)
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield path, space
    else:
        raise InputError(
            f"Observations of type {type(space).__name__} are not supported. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary, alone or inside Dict and Tuple."
        )


def _bounds(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(leaf, spaces.Box):
        low, high = leaf.low, leaf.high
    elif isinstance(leaf, spaces.MultiBinary):
        low, high = np.zeros(leaf.shape), np.ones(leaf.shape)
    else:
        low, high = leaf.start, leaf.start + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1
    return np.ravel(low).astype(float), np.ravel(high).astype(float)


def _periods(periodic: Periodic, names: tuple[str, ...]) -> np.ndarray:
    periods = np.zeros(len(names))
    for key, period in periodic.items():
        if key not in names and key not in range(len(names)):
            raise InputError(f"The periodic column {key!r} does not exist. {suggestion(str(key), names)}")
        if not (isinstance(period, int | float) and 0 < period < np.inf):
            raise InputError(f"The period of {key!r} must be a positive number, not {period!r}.")
        periods[names.index(key) if key in names else key] = period
    return periods


def _pick(value: Any, path: Path, space: Any) -> Any:
    """The part at `path` of one observation, of a dict or tuple of arrays, or of a list of observations."""
    if not path:
        return value
    key = path[0]
    if isinstance(space, spaces.Tuple):
        if isinstance(value, tuple) or (len(value) and np.isscalar(value[0])):
            if len(value) != len(space):
                raise InputError(f"An observation has {len(value)} parts, but {space} has {len(space)}.")
            return _pick(value[int(key)], path[1:], space[int(key)])
        return [_pick(tuple(row), path, space) for row in value]
    if hasattr(value, "keys"):
        if key not in value:
            raise InputError(f"The observations lack the key {key!r}; they have {sorted(value)}.")
        return _pick(value[key], path[1:], space[key])
    if not all(isinstance(row, Mapping) for row in np.atleast_1d(value)):
        raise InputError(f"The observations must be dicts with the keys {sorted(space.spaces)}.")
    return [_pick(row, path, space) for row in value]


def _build(space: Any, state: np.ndarray, start: int) -> tuple[Any, int]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts: dict[Any, Any] = {}
        for key, part in sorted(space.items()) if isinstance(space, spaces.Dict) else enumerate(space):
            parts[key], start = _build(part, state, start)
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values()), start
    if isinstance(space, spaces.Discrete):
        return int(state[start]), start + 1
    end = start + prod(space.shape)
    return _cast(space, state[start:end]), end


def _cast(leaf: Any, values: np.ndarray) -> np.ndarray:
    """A copy of the values in the space's type, with its shape in place of their last axis."""
    whole = values if leaf.dtype.kind == "f" else values.round()
    return whole.astype(leaf.dtype).reshape(values.shape[:-1] + leaf.shape)
