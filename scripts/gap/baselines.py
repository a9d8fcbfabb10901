"""What users do about a wrong simulator without calibrating it: train across its ranges, or fine-tune a policy."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.stats import qmc

from scripts.gap.pairs import Pair

_DRAWS = 16
PRETRAINING_STEPS = 10**6  # as in RL Baselines3 Zoo
_BUDGETS = 5  # times the real steps that a learner has
_LONGEST_EPISODE = 1000


class WholeRanges(gym.Wrapper):
    """Domain randomisation: each episode has one of a few sets of parameters that are spread over the ranges."""

    def __init__(self, make: Callable[..., gym.Env], ranges: dict[str, tuple[float, float]]):
        draws = qmc.scale(qmc.LatinHypercube(len(ranges), seed=0).random(_DRAWS), *np.array([*ranges.values()]).T)
        self.variants = [make(**dict(zip(ranges, draw.tolist(), strict=True))) for draw in draws]
        self.rng = np.random.default_rng(0)
        super().__init__(self.variants[0])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.env = self.variants[self.rng.integers(_DRAWS)]
        return self.env.reset(seed=int(self.rng.integers(2**31)), options=options)


def fine_tuned(pair: Pair, seed: int, folder: Path) -> list[tuple[int, float, float]]:
    """The real steps, the real return and the CPU seconds of each update of PPO in the real system."""
    from stable_baselines3.common.vec_env import VecNormalize

    from scripts.solver.peers import greedy, zoo_model

    assert pair.zoo is not None
    weights, scaling = (folder / f"{pair.simulator} sb3 {seed}{suffix}" for suffix in (".zip", ".pkl"))
    if not weights.exists():
        model = zoo_model(pair.zoo, "PPO", seed, pair.low).learn(PRETRAINING_STEPS)
        if isinstance(model.env, VecNormalize):
            model.env.save(scaling)
        model.save(weights)
    model = zoo_model(pair.zoo, "PPO", seed, pair.real, copies=1)
    model.set_parameters(weights)
    if isinstance(model.env, VecNormalize):
        model.set_env(VecNormalize.load(str(scaling), model.env.venv))
    budget = _BUDGETS * pair.budget.get("steps", _LONGEST_EPISODE * pair.budget.get("episodes", 0))
    rounds = [(0, pair.scored(lambda seen: greedy(model, seen)), 0.0)]
    while model.num_timesteps < budget:
        began = time.process_time()
        model.learn(1, reset_num_timesteps=False)
        seconds = time.process_time() - began
        rounds.append((model.num_timesteps, pair.scored(lambda seen: greedy(model, seen)), seconds))
    return rounds
