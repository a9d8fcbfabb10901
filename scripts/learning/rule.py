"""How every learner and every peer is scored on the Gymnasium suite."""

from collections.abc import Callable
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np

from mftorch.envs.suite import TORQUE_LEVELS, suite_env, suite_task
from mftorch.estimators.dynamic_programming import expected_score
from mftorch.experiments.evaluation import exact

type Actor = Callable[[np.ndarray], Any]  # a batch of observations to a batch of the environment's actions

FIRST_SEED = 2000
HELD_OUT = ("mountain_car", "taxi", "lunar_lander")
TABLES = ("frozen_lake", "taxi")
EPISODES, SHARE = 10, 0.9
TORQUES = np.linspace(-2, 2, TORQUE_LEVELS, dtype=np.float32)[:, None]

# The best mean of any algorithm in benchmark.md of RL Baselines3 Zoo. CartPole's is also the most that it can pay.
_PUBLISHED_BEST = {
    "cartpole": 500.0,
    "acrobot": -69.1,  # QR-DQN
    "mountain_car": -100.8,  # DQN
    "pendulum": -151.9,  # TD3, with continuous torques
    "lunar_lander": 242.1,  # PPO, on version 2
}
_NEVER_PAYS = ("acrobot", "mountain_car", "pendulum")
_RANDOM_BATCHES = 10


@cache
def _envs(name: str, gap: str) -> list[gym.Env]:
    return [suite_env(name, gap) for _ in range(EPISODES)]


@cache
def _table(name: str, gap: str) -> tuple[Any, int]:
    system = suite_task(name, gap).simulators[0]
    return exact._mdp(system), system.horizon or 0


def _expected(name: str, gap: str, policy: np.ndarray) -> float:
    mdp, horizon = _table(name, gap)
    return expected_score(mdp, policy, "total", 1.0, horizon)


def score(name: str, act: Actor, seed: int, gap: str = "perfect", floor: float = -np.inf) -> float:
    """The mean total reward: exact in the tables, and elsewhere over episodes that run side by side.

    Where no reward is positive, a mean that has fallen below `floor` cannot recover, and is returned as it stands.
    """
    if name in TABLES:
        states, actions = _table(name, gap)[0].rewards.shape
        return _expected(name, gap, np.eye(actions)[act(np.arange(states))])
    envs, total = _envs(name, gap), 0.0
    starts = np.random.default_rng([seed, EPISODES]).integers(2**31, size=EPISODES)
    observations = [env.reset(seed=int(start))[0] for env, start in zip(envs, starts, strict=True)]
    while envs and not (name in _NEVER_PAYS and total / EPISODES < floor):
        steps = [(env, *env.step(action)) for env, action in zip(envs, act(np.array(observations)), strict=True)]
        total += sum(float(step[2]) for step in steps)
        running = [step for step in steps if not (step[3] or step[4])]
        envs, observations = [step[0] for step in running], [step[1] for step in running]
    return total / EPISODES


def best(name: str) -> float:
    return exact.optimum(suite_task(name)).score if name in TABLES else _PUBLISHED_BEST[name]


def random_return(name: str) -> float:
    if name in TABLES:
        shape = _table(name, "perfect")[0].rewards.shape
        return _expected(name, "perfect", np.full(shape, 1 / shape[1]))
    rng, space = np.random.default_rng(0), _envs(name, "perfect")[0].action_space
    actions = np.arange(space.n) if isinstance(space, gym.spaces.Discrete) else TORQUES
    return float(np.mean([score(name, lambda seen: rng.choice(actions, len(seen)), n) for n in range(_RANDOM_BATCHES)]))


@cache
def span(name: str) -> tuple[float, float]:
    """The returns of the uniformly random policy and of the best known one."""
    return random_return(name), best(name)


def share(name: str, value: Any) -> Any:
    """How far a return lies on the way from random, 0, to best, 1."""
    low, high = span(name)
    return (value - low) / (high - low)


def bar(name: str) -> float:
    low, high = span(name)
    return low + SHARE * (high - low)
