"""PC-Gym's four tanks, tracking random set-points, and a PI controller that is tuned on them."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from scripts.solver.rule import Actor, pi_loops, tuned

_STEPS, _PUMPS = 60, (0.1, 10.0)


class FourTanks(gym.Wrapper):
    """Each episode draws two set-points for each upper tank, and changes to the second halfway.

    PC-Gym ignores seeds, and reports its time limit as an ending. Both are put right here. The arguments are factors
    on the pumps' gains and on the upper tanks' outlets.
    """

    def __init__(self, pumps: float = 1.0, outlets: float = 1.0) -> None:
        from pcgym import make_env
        from pcgym.model_classes import four_tank

        factors = {"k1": pumps, "k2": pumps, "a3": outlets, "a4": outlets}
        model = four_tank(**{name: factor * getattr(four_tank, name) for name, factor in factors.items()})
        options = {"custom_model": model, "N": _STEPS, "tsim": 1000, "normalise_a": False, "normalise_o": False}
        options |= {"x0": np.array([0.141, 0.112, 0.072, 0.42, 0, 0]), "SP": dict.fromkeys(("h3", "h4"), [0] * _STEPS)}
        options["a_space"] = {"low": np.full(2, _PUMPS[0], np.float32), "high": np.full(2, _PUMPS[1], np.float32)}
        options["o_space"] = {"low": np.zeros(6, np.float32), "high": np.full(6, 1.5, np.float32)}
        super().__init__(make_env(options))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        plant: Any = self.env
        gym.Env.reset(plant, seed=seed)
        plant.SP = {name: self.np_random.uniform(0.1, 0.5, 2).repeat(_STEPS // 2) for name in plant.SP}
        plant.env_params["x0"][4:] = [points[0] for points in plant.SP.values()]
        return plant.reset()[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, reward, ended, *_ = self.env.step(action)
        return observation, float(reward), False, ended, {}


def pi_controller(parameters: np.ndarray) -> Actor:
    """One loop a tank. Each pump feeds the other side's tank."""
    gains, rates, bias = np.exp(parameters).reshape(3, 2)
    return pi_loops(lambda seen: (seen[:, 4:] - seen[:, 2:4])[:, ::-1], gains, rates, bias, _PUMPS)


def tuned_pi(make: Callable[[], gym.Env] = FourTanks) -> Actor:
    return tuned(pi_controller, np.log([50, 50, 5, 5, 6, 6]), make)
