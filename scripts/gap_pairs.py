"""The pairs of the gap benchmark: a real system, and cheap data whose own policy falls well short in it."""

from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import mftorch
from mftorch.envs.suite import suite_env

_HEAVY = {"torso": 1.5, "thigh": 0.7, "leg": 1.4, "foot": 1.3, "gear": 0.8}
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
    env = gym.make("Hopper-v5")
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


class Pair(NamedTuple):
    real: partial[gym.Env]
    cheap: dict[str, Any]  # options of the Task
    budget: dict[str, int]
    simulator: str  # pairs with the same name here share a seed's first solve
    learners: tuple[str, ...] = ("mfmc",)
    episodes: int = 20  # that score a policy
    held_out: bool = False

    def task(self, seed: int = 0) -> mftorch.Task:
        """A learner starts in the first source, so the seeds take turns at which that is."""
        sources = list(self.cheap.get("sources", {}).items())
        turned = {"sources": dict(sources[(turn := seed % len(sources)) :] + sources[:turn])} if sources else {}
        return mftorch.Task(self.real, **self.cheap | turned)


def _hoppers(real: dict[str, Any], steps: int, **options: Any) -> Pair:
    return Pair(partial(hopper, **real), {"low": hopper} | options, {"steps": steps}, "hopper", episodes=10)


_SOURCES = {
    "nominal": hopper,
    "heavy": partial(hopper, 1.8, 1.2, 1.2, 1.6),
    "misleading": partial(hopper, 0.6, 1.5, 0.6, 0.6, gear=-1),
}
_MOON = partial(gym.make, "LunarLander-v3", gravity=-2.5)
_LANDER = partial(gym.make, "LunarLander-v3")
_BOTH = ("mfmc", "iwfqi")

PAIRS = {
    "hopper, declared": _hoppers(_HEAVY, 500, parameters=_DECLARED),
    "hopper, damping undeclared": _hoppers(_HEAVY | {"damping": 2.5}, 3000, parameters=_DECLARED),
    "hopper, nothing declared": _hoppers(_HEAVY, 10_000),
    "hopper, narrow joints": _hoppers({"ranges": (0.001, 1, 0.4)}, 10_000),
    "hopper, three sources": Pair(
        partial(hopper, **_HEAVY), {"sources": _SOURCES}, {"steps": 10_000}, "hoppers", ("iwfqi",), 10
    ),
    "cheetah, double gravity": Pair(
        partial(cheetah, 2), {"low": cheetah}, {"steps": 10_000}, "cheetah", episodes=5, held_out=True
    ),
    "lander": Pair(_LANDER, {"low": _MOON}, {"episodes": 30}, "lander", _BOTH, 50),
    "lander, gravity declared": Pair(
        _LANDER, {"low": _MOON, "parameters": {"gravity": (-11.9, -1)}}, {"episodes": 3}, "lander", _BOTH, 50, True
    ),
    "acrobot": Pair(
        partial(suite_env, "acrobot"),
        {"low": partial(suite_env, "acrobot", "large")},
        {"steps": 2000},
        "acrobot",
        _BOTH,
    ),
}
