"""Pairs on Gymnasium's own environments. The real one is unmodified, and the simulator has other physics or tables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from operator import neg
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TransformReward

from mftorch.envs.tasks import _task
from mftorch.errors import InputError
from mftorch.settings import require_choice
from mftorch.tasks.batch_env import BatchEnv, Outcome
from mftorch.tasks.task import Task

GAPS = ("mild", "large", "misleading", "noise", "perfect")
TORQUE_LEVELS = 5

type Change = Callable[[str], gym.Env]  # makes a simulator from the real environment's id

_NOISE_END_CHANCE, _NOISE_REACH = 0.02, 3.0


class Noise(BatchEnv):
    """It has the spaces of `like`. Its next states, `rewards` and endings ignore both the state and the action."""

    def __init__(self, like: gym.Env, rewards: tuple[float, float]):
        assert like.spec is not None and like.spec.max_episode_steps is not None
        self.observation_space, self.action_space = like.observation_space, like.action_space
        self.horizon, self.rewards = like.spec.max_episode_steps, rewards

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        space: Any = self.observation_space
        if isinstance(space, Discrete):
            return rng.integers(space.n, size=(count, 1)).astype(float)
        low, high = np.nan_to_num([space.low, space.high], posinf=_NOISE_REACH, neginf=-_NOISE_REACH)
        return rng.uniform(low, high, (count, len(low)))

    def transition(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        count = len(states)
        return self.starts(count, rng), rng.uniform(*self.rewards, count), rng.random(count) < _NOISE_END_CHANCE

    def observation(self, state: np.ndarray) -> Any:
        return int(state[0]) if isinstance(self.observation_space, Discrete) else state.astype(np.float32)


def _made(**options: Any) -> Change:
    return partial(gym.make, **options)


def _physics(**constants: Any) -> Change:
    def make(name: str) -> gym.Env:
        env = gym.make(name)
        for constant, value in constants.items():
            getattr(env.unwrapped, constant)  # a constant that Gymnasium renamed must not pass in silence
            setattr(env.unwrapped, constant, value)
        return env

    return make


def _cartpole(length: float, **constants: float) -> Change:
    """CartPole keeps the product of its pole's length and its mass of 0.1."""
    return _physics(length=length, polemass_length=0.1 * length, **constants)


def _reversed_rewards(name: str) -> gym.Env:
    return TransformReward(gym.make(name), neg)  # type: ignore[arg-type]


def _reversed_moves(name: str) -> gym.Env:
    env = gym.make(name)
    lake: Any = env.unwrapped
    lake.P = {state: {action: moves[(action + 2) % 4] for action in moves} for state, moves in lake.P.items()}
    return env


def _town(gaps: list[tuple[int, int]], stands: dict[int, tuple[int, int]]) -> Change:
    """Taxi with no wall east of the cells `gaps`, and with the numbered `stands` at other cells."""

    def make(name: str) -> gym.Env:
        env = gym.make(name)
        town: Any = env.unwrapped
        town.desc = town.desc.copy()
        for row, column in gaps:
            town.desc[row + 1, 2 * column + 2] = b":"
        town.locs = [stands.get(number, cell) for number, cell in enumerate(town.locs)]
        for state, moves in town.P.items():
            for action, outcomes in moves.items():
                outcomes.clear()
                town._build_dry_transitions(*town.decode(state), action)
        return env

    return make


@dataclass(frozen=True)
class _Family:
    id: str
    rewards: tuple[float, float]  # the range of an ordinary step's reward, which the noise imitates
    mild: Change
    large: Change
    misleading: Change


_FAMILIES = {
    "cartpole": _Family(
        "CartPole-v1",
        (0, 2),
        mild=_cartpole(0.65, force_mag=13.0),
        large=_cartpole(1.0, force_mag=20.0, gravity=-3.0),  # the pole hangs, and cannot fall
        misleading=_physics(force_mag=-10.0),
    ),
    "acrobot": _Family(
        "Acrobot-v1",
        (-2, 0),
        mild=_physics(LINK_MASS_1=0.8, LINK_MASS_2=0.8, AVAIL_TORQUE=[-1.3, 0.0, 1.3]),
        large=_physics(LINK_MASS_1=2.0, LINK_MASS_2=0.1, LINK_MOI=0.1, AVAIL_TORQUE=[0.0, 1.0, 2.0]),
        misleading=_physics(AVAIL_TORQUE=[1.0, 0.0, -1.0]),
    ),
    "mountain_car": _Family(
        "MountainCar-v0",
        (-2, 0),
        mild=_physics(force=0.0012),
        large=_physics(force=0.002, gravity=0.0015),
        misleading=_physics(force=-0.001),
    ),
    "pendulum": _Family("Pendulum-v1", (-16, 0), _physics(m=0.7), _physics(m=0.5, g=4.0), _reversed_rewards),
    "frozen_lake": _Family("FrozenLake-v1", (0, 1), _made(success_rate=0.6), _made(is_slippery=False), _reversed_moves),
    "taxi": _Family(
        "Taxi-v4",
        (-10, 8),
        mild=_town([(1, 1)], {}),
        large=_town([(1, 1), (3, 0)], {1: (1, 4), 3: (4, 4)}),
        misleading=_reversed_rewards,
    ),
    "lunar_lander": _Family("LunarLander-v3", (-5, 5), _made(gravity=-8.0), _made(gravity=-2.5), _reversed_rewards),
}
NAMES = tuple(_FAMILIES)


def suite_env(name: str, gap: str = "perfect") -> gym.Env:
    """A new simulator of the suite. The `perfect` one is the real environment."""
    require_choice("name", name, NAMES)
    require_choice("gap", gap, GAPS)
    if name == "lunar_lander" and not (find_spec("Box2D") and find_spec("pygame")):
        raise InputError('lunar_lander needs Box2D. Install SWIG, then pip install ".[box2d]" in mftorch\'s folder')
    family = _FAMILIES[name]
    if gap == "noise":
        return Noise(gym.make(family.id), family.rewards)
    return gym.make(family.id) if gap == "perfect" else getattr(family, gap)(family.id)


def suite_task(name: str = "cartpole", gap: str = "mild", **changes: Any) -> Task:
    """A pair of the suite. Its simulator is given as a factory, so that the solver can step many copies."""
    levels = TORQUE_LEVELS if name == "pendulum" else None
    parts = {"high": suite_env(name), "action_levels": levels, "gamma": 0.99, "score": "total", "eval_episodes": 20}
    return _task(changes, **parts, low=partial(suite_env, name, gap))
