"""Every option and its default. The Python API and the Hydra configs both read them from here.

This module imports nothing heavy, so that `mftorch --help` is quick.
"""

import math
import operator
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self

from mftorch.errors import InputError, suggestion

GAMMA = 0.99
CONTINUOUS_GAMMA = 0.995  # systems with continuous actions mostly take shorter steps
SOLVERS = ("table", "grid", "fitted", "q_lambda", "ppo", "td3")


def option(default: Any, low: float, high: float = math.inf, kind: type | None = None) -> Any:
    """A numeric field with its range. None is allowed where it is the default."""
    return field(default=default, metadata={"range": (low, high), "kind": kind or type(default)})


def checked(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> Any:
    """`value` as a plain int or float from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral if kind is int else Real) or not low <= value <= high:  # type: ignore[operator]
        limits = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be {'a whole number' if kind is int else 'a number'} {limits}, not {value!r}.")
    return operator.index(value) if kind is int else float(value)  # type: ignore[arg-type]


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} cannot be '{value}'. {suggestion(str(value), choices)}")


@dataclass
class Options:
    """Options that check their own names and ranges."""

    @classmethod
    def of(cls, owner: str, given: dict[str, Any]) -> Self:
        names = [item.name for item in fields(cls)]
        for name in given.keys() - names:
            raise InputError(f"{owner} has no option '{name}'. {suggestion(name, names)}")
        return cls(**given)

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if isinstance(item.default, bool) and not isinstance(value, bool):
                raise InputError(f"{item.name} must be true or false, not {value!r}.")
            if "range" in item.metadata and not (value is None and item.default is None):
                setattr(self, item.name, checked(item.name, value, item.metadata["kind"], *item.metadata["range"]))


@dataclass
class LearnerSettings(Options):
    epsilon: float = option(0.1, 0, 1)  # while collecting: the chance of a random action, or the noise in half ranges
    round_episodes: int | None = option(None, 1, kind=int)  # None: each round adds half of what is held
    iterations: int | None = option(None, 1, kind=int)  # Bellman iterations a fit; None follows gamma


@dataclass
class SolvingSettings(LearnerSettings):
    solver: str | None = None  # None chooses one of SOLVERS by the task and the cheap budget
    follow_changes: bool = True  # once the real system has changed, fit only the steps since

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.solver is not None and self.solver not in SOLVERS:
            raise InputError(f"There is no solver '{self.solver}'. {suggestion(str(self.solver), SOLVERS)}")


def _low_steps() -> Any:
    """The most simulator steps of a solve. None stops once the simulated return no longer improves."""
    return option(None, 100, kind=int)


@dataclass
class FQISettings(SolvingSettings):
    fill: int = option(14_000, 0)  # the most synthetic samples that are added


@dataclass
class IWFQISettings(FQISettings):
    low_steps: int | None = _low_steps()
    correct: bool = True  # move source samples toward the target before weighing them
    weigh: bool = True  # false gives every source sample the weight 1
    max_weight: float = option(10.0, 1)


@dataclass
class MCSettings(SolvingSettings):
    trace: float = option(0.9, 0, 1)  # the lambda of the lambda-returns


@dataclass
class MFMCSettings(MCSettings):
    low_steps: int | None = _low_steps()
    draws: int = option(8, 1)  # simulator calls paired with each high-fidelity step
    calibrate: bool = True  # learn the simulator's discrepancy
    control_variate: bool = True  # false sets both coefficients to 0
    returns: bool = True  # false leaves the policy to the calibrated simulator alone


@dataclass
class BaselineSettings(SolvingSettings):
    low_steps: int | None = _low_steps()
    simulator: bool = False  # the cheap data is the simulators', and not the sources'


@dataclass
class NetworkSettings(Options):
    width: int | None = option(None, 1, kind=int)  # units in each of the default network's two layers
    centres: int = option(128, 1)  # the most radial basis features beside the network's
    steps: int = option(700, 0)  # gradient steps in each of the four passes of a fit
    batch_size: int = option(256, 1)
    learning_rate: float = option(0.01, 0)
    caution: float = option(1.0, 0)  # standard errors taken off each value


@dataclass
class TableSettings(Options):
    # The value of a pair with no data. None: the mean over its state's other actions, or else over the table.
    unseen: float | None = option(None, -1e18, 1e18, float)


@dataclass
class TreesSettings(Options):
    trees: int = option(50, 1)
    min_split: int = option(2, 2)  # the fewest samples in a node that may be split
    min_leaf: int = option(1, 1)
    min_variance: float = option(0.0, 0)  # a node whose targets' weighted variance is at most this is a leaf
    action_inputs: list[float] | None = None  # one number an action, for a single forest; None: a forest for each

    def __post_init__(self) -> None:
        super().__post_init__()
        if (inputs := self.action_inputs) is not None:
            if isinstance(inputs, str | Real):
                raise InputError(f"action_inputs must be a list with one number an action, not {inputs!r}.")
            self.action_inputs = [checked("action_inputs", value, float, -1e18, 1e18) for value in inputs]


# What a config gets by naming /hydra/options/NAME in its defaults
CONFIGS: dict[str, type[Options]] = {
    "fqi": FQISettings,
    "iwfqi": IWFQISettings,
    "mc": MCSettings,
    "mfmc": MFMCSettings,
    "network": NetworkSettings,
    "auto": NetworkSettings,
    "table": TableSettings,
    "trees": TreesSettings,
}
