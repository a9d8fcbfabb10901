"""The cases of the plants benchmark: a real plant, its tuned controller, its limits, and a simulator that is wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import gymnasium as gym
import numpy as np

from scripts.plants.glucose import OTHERS, REAL, BasalBolus, Glucose, high_enough
from scripts.plants.linear import LQR, Spring, near_enough
from scripts.plants.reactor import MAX_CHANGE, NOMINAL, Reactor, ReactorPID, cool_enough


class Policy(Protocol):
    def reset(self) -> None: ...

    def __call__(self, observation: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Case:
    real: Callable[[], gym.Env]
    low: Callable[[], gym.Env]
    controller: Callable[[], Policy]
    safe: Callable[[np.ndarray], bool]
    history: int
    nothing: np.ndarray  # the constant action of a plant that is left alone
    sources: list[Callable[[], gym.Env]] | None = None
    max_action_change: float | None = None
    reference: Callable[[gym.Env], Policy] | None = None  # reads the full state of the real plant that it is given


def reactor() -> Case:
    low = partial(Reactor, cooling=1.15, rate=0.85)
    return Case(Reactor, low, ReactorPID, cool_enough, 2, np.float32([NOMINAL]), max_action_change=MAX_CHANGE)


def glucose() -> Case:
    sources: list[Callable[[], gym.Env]] = [partial(Glucose, patient) for patient in OTHERS]
    return Case(partial(Glucose, REAL), Glucose, BasalBolus, high_enough, 12, np.float32([REAL.basal]), sources)


def useless() -> Case:
    return replace(glucose(), low=partial(Glucose, pump=-1), sources=None)


def optimal() -> Case:
    return Case(Spring, partial(Spring, mass=1.3, stiffness=0.7, damping=0.26), LQR, near_enough, 0, np.float32([0]))


def delay() -> Case:
    from scripts.plants.delay import case

    return case()


def delay_2() -> Case:
    """Held out: nothing is tuned on it."""
    from scripts.plants.delay_2 import case

    return case()


CASES: dict[str, Callable[[], Case]] = {
    case.__name__: case for case in (reactor, glucose, useless, optimal, delay, delay_2)
}
