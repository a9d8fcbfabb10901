"""The pairs of the gap benchmark: a real system, and cheap data whose own policy falls well short in it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import mftorch
from mftorch.envs.suite import suite_env
from scripts.gap.tube import COARSE, Tube, coarsened
from scripts.plants.reactor import COOLANT, NOMINAL, Reactor
from scripts.solver.rule import Actor, pi_loops, score, tuned
from scripts.solver.tanks import FourTanks, tuned_pi

_HEAVY = {"torso": 1.5, "thigh": 0.7, "leg": 1.4, "foot": 1.3, "gear": 0.8}
_HOPPER, _LANDING = "Hopper-v5", "LunarLander-v3"
_DECLARED = dict.fromkeys(_HEAVY, (0.5, 2.0))


def hopper(
    torso: float = 1,
    thigh: float = 1,
    leg: float = 1,
    foot: float = 1,
    gear: float = 1,
    damping: float = 1,
    ranges: tuple[float, float, float] = (1, 1, 1),
) -> gym.Env:
    """Each argument is a factor: on a body's mass, on the gears, on the joints' damping, and on each joint's range."""
    env = gym.make(_HOPPER)
    model = env.unwrapped.model  # type: ignore[attr-defined]
    masses = np.array([1, torso, thigh, leg, foot])
    model.body_mass[:] *= masses
    model.body_inertia[:] *= masses[:, None]
    model.actuator_gear[:] *= gear
    model.dof_damping[:] *= damping
    model.jnt_range[3:] *= np.array(ranges)[:, None]
    return env


def cheetah(gravity: float = 1) -> gym.Env:
    env = gym.make("HalfCheetah-v5")
    env.unwrapped.model.opt.gravity[:] *= gravity  # type: ignore[attr-defined]
    return env


def reactor_pi(parameters: np.ndarray) -> Actor:
    gain, rate = np.exp(parameters[:2])
    return pi_loops(lambda seen: seen[:, :1] - seen[:, 2:], gain, rate, NOMINAL + parameters[2], COOLANT)


class Pair(NamedTuple):
    real: partial[gym.Env]
    cheap: dict[str, Any]  # options of the Task
    budget: dict[str, int]
    simulator: str  # pairs with the same name here share a seed's first solve
    learners: tuple[str, ...] = ("mfmc",)
    episodes: int = 20  # that score a policy
    held_out: bool = False
    zoo: str | None = None  # the task whose settings Stable-Baselines3 takes
    rule: Callable[[Callable[[], gym.Env]], Actor] | None = (
        None  # a controller, tuned on the simulator that it is given
    )

    @property
    def low(self) -> Callable[..., gym.Env]:
        """The simulator, or the first source."""
        return self.cheap.get("low") or next(iter(self.cheap["sources"].values()))

    def scored(self, act: Actor) -> float:
        return score([self.real() for _ in range(self.episodes)], act)

    def task(self, seed: int = 0) -> mftorch.Task:
        """A learner starts in the first source, so the seeds take turns at which that is."""
        sources = list(self.cheap.get("sources", {}).items())
        turned = {"sources": dict(sources[(turn := seed % len(sources)) :] + sources[:turn])} if sources else {}
        return mftorch.Task(self.real, **self.cheap | turned)


def _hoppers(real: dict[str, Any], steps: int, **options: Any) -> Pair:
    return Pair(
        partial(hopper, **real), {"low": hopper} | options, {"steps": steps}, "hopper", episodes=10, zoo=_HOPPER
    )


def _process(plant: Callable[..., gym.Env], simulator: str, **options: Any) -> Pair:
    """The simulator's two parameters are 15% off."""
    return Pair(partial(plant), {"low": partial(plant, 1.15, 0.85)}, {"episodes": 3}, simulator, episodes=50, **options)


_SOURCES = {
    "nominal": hopper,
    "heavy": partial(hopper, 1.8, 1.2, 1.2, 1.6),
    "misleading": partial(hopper, 0.6, 1.5, 0.6, 0.6, gear=-1),
}
_MOON = partial(gym.make, _LANDING, gravity=-2.5)
_LANDER = partial(gym.make, _LANDING)
_BOTH = ("mfmc", "iwfqi")

PAIRS = {
    "hopper, declared": _hoppers(_HEAVY, 500, parameters=_DECLARED),
    "hopper, damping undeclared": _hoppers(_HEAVY | {"damping": 2.5}, 3000, parameters=_DECLARED),
    "hopper, nothing declared": _hoppers(_HEAVY, 10_000),
    "hopper, narrow joints": _hoppers({"ranges": (0.001, 1, 0.4)}, 10_000),
    "hopper, three sources": Pair(
        partial(hopper, **_HEAVY), {"sources": _SOURCES}, {"steps": 10_000}, "hoppers", ("iwfqi",), 10, zoo=_HOPPER
    ),
    "cheetah, double gravity": Pair(
        partial(cheetah, 2),
        {"low": cheetah},
        {"steps": 10_000},
        "cheetah",
        episodes=5,
        held_out=True,
        zoo="HalfCheetah-v5",
    ),
    "lander": Pair(_LANDER, {"low": _MOON}, {"episodes": 30}, "lander", _BOTH, 50, zoo=_LANDING),
    "lander, gravity declared": Pair(
        _LANDER,
        {"low": _MOON, "parameters": {"gravity": (-11.9, -1)}},
        {"episodes": 3},
        "lander",
        _BOTH,
        50,
        True,
        _LANDING,
    ),
    "acrobot": Pair(
        partial(suite_env, "acrobot"),
        {"low": partial(suite_env, "acrobot", "large")},
        {"steps": 2000},
        "acrobot",
        _BOTH,
    ),
    "four tanks": _process(FourTanks, "tanks", rule=tuned_pi),
    "reactor": _process(
        Reactor, "reactor", held_out=True, rule=partial(tuned, reactor_pi, np.r_[np.log([100, 20]), 0])
    ),
    "tube": Pair(
        partial(Tube), {"low": partial(Tube, COARSE), "state_map": coarsened}, {"episodes": 5}, "tube", held_out=True
    ),
}
