"""The constants of a simulator that its user is unsure of, and making the simulator with other values of them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

from mftorch.errors import InputError, suggestion
from mftorch.tasks.system import EnvLike, make_env

type Ranges = Mapping[str, Any]  # a parameter's name to its (least, most), or a simulator's name to ranges of its own


@dataclass(frozen=True)
class Parameters:
    """A point is a row of P numbers from 0 to 1, each the place of a value in its range.

    A positive range is measured in ratios. Constants that only matter as a product then trade off along a line.
    """

    factory: Callable[..., Any]
    names: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    nominal: np.ndarray

    def values(self, points: np.ndarray) -> np.ndarray:
        low, high = self._warped(self.low), self._warped(self.high)
        warped = low + points * (high - low)
        return np.exp(warped, out=warped, where=self.low > 0).clip(self.low, self.high)

    def point(self, values: np.ndarray) -> np.ndarray:
        low, high = self._warped(self.low), self._warped(self.high)
        return (self._warped(values.clip(self.low, self.high)) - low) / (high - low)

    def maker(self, values: np.ndarray) -> Callable[[], Any]:
        return partial(self.factory, **dict(zip(self.names, values.tolist(), strict=True)))

    def described(self, values: np.ndarray) -> str:
        return ", ".join(f"{name}={value:g}" for name, value in zip(self.names, values, strict=True))

    def _warped(self, values: np.ndarray) -> np.ndarray:
        return np.log(values, out=values.astype(float), where=self.low > 0)


class Declared:
    """The user's `parameters`. A range goes to every cheap environment that takes an argument of its name."""

    def __init__(self, given: Ranges | None):
        if not isinstance(given, Mapping | None):
            raise InputError(f"parameters must be a dict such as {{'mass': (0.5, 2.0)}}, not {type(given).__name__}.")
        self.own = {name: _ranges(value) for name, value in (given or {}).items() if isinstance(value, Mapping)}
        self.shared = _ranges({name: value for name, value in (given or {}).items() if name not in self.own})
        self.unused, self.offered = [*self.shared, *self.own], list[str]()

    def of(self, name: str, given: EnvLike) -> Parameters | None:
        """Those of the simulator or source `name`."""
        if not (self.shared or name in self.own) or not (isinstance(given, str) or callable(given)):
            return None
        factory, defaults = _arguments(given, name)
        for missing in self.own.get(name, {}).keys() - defaults.keys():
            raise InputError(f"{name} takes no argument '{missing}'. {suggestion(missing, defaults)}")
        ranges = {key: value for key, value in self.shared.items() if key in defaults} | self.own.get(name, {})
        self.offered += [name, *defaults]
        self.unused = [key for key in self.unused if key != name and key not in ranges]
        if not ranges:
            return None
        low, high = np.array(list(ranges.values())).T
        nominal = [defaults[key] if isinstance(defaults[key], Real) else np.mean(ranges[key]) for key in ranges]
        return Parameters(factory, tuple(ranges), low, high, np.array(nominal, float))

    def require_all_used(self) -> None:
        for name in self.unused:
            raise InputError(
                f"parameters names '{name}', but no simulator or source is made by a function, class or Gymnasium id "
                "that takes it. A finished environment or a Rollout cannot be calibrated. "
                + suggestion(name, self.offered)
            )


def _ranges(given: Mapping[str, Any]) -> dict[str, tuple[float, float]]:
    ranges = {}
    for name, value in given.items():
        try:
            low, high = map(float, [] if isinstance(value, str) else value)
        except TypeError, ValueError:
            low = high = np.nan
        if not -np.inf < low < high < np.inf:
            raise InputError(f"The parameter '{name}' needs a range (least, most) of finite numbers, not {value!r}.")
        ranges[str(name)] = low, high
    return ranges


def _arguments(given: Any, role: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """What makes the environment, and the defaults of the arguments that it takes."""
    inner: dict[str, Any] = {}
    if isinstance(given, str) or _passes_on(given):
        with make_env(given, role) as env:
            inner = _defaults(type(env.unwrapped)) | (env.spec.kwargs if env.spec else {})
            if isinstance(given, str):
                return partial(gym.make, env.spec or given), inner
    return given, inner | _defaults(given) | getattr(given, "keywords", {})


def _passes_on(factory: Any) -> bool:
    """Whether it takes any keyword and needs none, as `partial(gymnasium.make, name)` does."""
    arguments = inspect.signature(factory).parameters.values()
    needed = any(
        one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL) for one in arguments
    )
    return not needed and any(one.kind is one.VAR_KEYWORD for one in arguments)


def _defaults(function: Any) -> dict[str, Any]:
    named = inspect.signature(function).parameters.items()
    return {name: one.default for name, one in named if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)}
