"""How often the 95% intervals of calibrated parameters hold the truth, where the simulator can be exact.

    python -m scripts.gap.intervals [--trials 200]

Each trial draws a pendulum's gravity, mass and friction, plays random actions in it, and calibrates the three.
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import mftorch
from mftorch.experiments.threads import limited_threads
from mftorch.tasks.budget import Budget
from mftorch.transfer import estimates

RANGES = {"gravity": (5.0, 15.0), "mass": (0.5, 2.0), "friction": (0.0, 1.0)}
# The noise of the speed, the noise of the sensors, and whether the simulator can be set to a state
CASES = {
    "no noise": (0.0, 0.0, True),
    "gusts": (0.05, 0.0, True),
    "noisy sensors": (0.0, 0.02, True),
    "gusts and noisy sensors": (0.05, 0.02, True),
    "no state can be set": (0.0, 0.0, False),
}


class Pendulum(mftorch.BatchEnv):
    observation_space, action_space, horizon = gym.spaces.Box(-50, 50, (2,), np.float64), gym.spaces.Discrete(3), 100

    def __init__(self, gravity: float = 10, mass: float = 1, friction: float = 0.3, gusts: float = 0):
        self.gravity, self.mass, self.friction, self.gusts = gravity, mass, friction, gusts

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-1, 1, (count, 2))

    def transition(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Any:
        angle, speed = states.T
        pull = 3 * (actions - 1) / self.mass - self.gravity * np.sin(angle) - self.friction * speed
        speed = speed + 0.05 * pull + self.gusts * rng.normal(size=len(speed))
        return np.c_[angle + 0.05 * speed, speed], -(angle**2), np.zeros(len(speed), bool)


class Unsettable(Pendulum):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return super().reset(seed=seed)


def trial(case: str, episodes: int, seed: int) -> list[bool]:
    (gusts, sensors, settable), rng = CASES[case], np.random.default_rng(seed)
    truth = {name: rng.uniform(*limits) for name, limits in RANGES.items()}
    real = gym.wrappers.TransformObservation(
        Pendulum(**truth, gusts=gusts), lambda state: state + sensors * rng.normal(size=2), None
    )
    low = partial(Pendulum if settable else Unsettable, gusts=gusts)
    learner = mftorch.MFMC(mftorch.Task(real, low, parameters=RANGES), seed=seed, solver="q_lambda", low_steps=8000)
    learner.progress.shown = False
    learner.prepare()
    for _ in range(episodes):
        learner.play(Budget())
    learner.transfer.identified(learner.target, rng)  # type: ignore[attr-defined]
    found = estimates.of_round(learner.metrics)  # type: ignore[arg-type]
    return [found[name].interval[0] <= value <= found[name].interval[1] for name, value in truth.items()]


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=4000, help="use lower ones for tuning")
    options = parser.parse_args()
    print("| Case | 1 episode | 5 episodes |\n| --- | --- | --- |")
    with limited_threads(1):
        for case in CASES:
            seeds = range(options.first_seed, options.first_seed + options.trials)
            covered = [np.mean([trial(case, episodes, seed) for seed in seeds]) for episodes in (1, 5)]
            print(f"| {case} | {covered[0]:.1%} | {covered[1]:.1%} |", flush=True)


if __name__ == "__main__":
    main()
