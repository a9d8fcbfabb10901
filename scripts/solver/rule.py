"""How the solver and its peers are timed and scored, and the file that keeps their runs."""

import json
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.optimize import minimize

type Actor = Callable[[np.ndarray], Any]  # a batch of observations to a batch of the environment's actions

FIRST_SEED, PEER_SEEDS, PEER_SECONDS = 3000, 3, 600
PEER_RUNS = Path(__file__).with_name("peers.jsonl")
RACES = {"LunarLander-v3": 200, "Hopper-v5": 2500, "HalfCheetah-v5": 4000}  # the return that ends each race
_RACE_EPISODES, _FIRST_LOOK, _LOOK_GROWTH = 10, 4.0, 1.1
_TUNING_EPISODES, _TUNING_TRIALS = 8, 80


def score(envs: list[gym.Env], act: Actor, first_seed: int = 10**6) -> float:
    """The mean total reward of one episode in each environment."""
    count, total = len(envs), 0.0
    observations = [env.reset(seed=first_seed + number)[0] for number, env in enumerate(envs)]
    while envs:
        steps = [(env, *env.step(action)) for env, action in zip(envs, act(np.array(observations)), strict=True)]
        total += sum(float(step[2]) for step in steps)
        running = [step for step in steps if not (step[3] or step[4])]
        envs, observations = [step[0] for step in running], [step[1] for step in running]
    return total / count


def pi_loops(errors_of: Actor, gains: Any, rates: Any, bias: Any, limits: tuple[float, float]) -> Actor:
    """PI control with a bias, and with no winding up against the limits. It serves one batch of episodes."""
    integral: Any = 0.0

    def act(observations: np.ndarray) -> np.ndarray:
        nonlocal integral
        errors = errors_of(observations)
        wanted = bias + gains * errors + integral + rates * errors
        sent = wanted.clip(*limits)
        integral = integral + rates * errors * (sent == wanted)
        return sent

    return act


def tuned(rule: Callable[[np.ndarray], Actor], start: np.ndarray, make: Callable[[], gym.Env]) -> Actor:
    """The `rule` with the parameters that Nelder-Mead finds best in these environments."""
    envs = [make() for _ in range(_TUNING_EPISODES)]
    options = {"maxfev": _TUNING_TRIALS, "initial_simplex": np.r_[[start], start + 0.5 * np.eye(len(start))]}
    return rule(minimize(lambda point: -score(envs, rule(point), 0), start, method="Nelder-Mead", options=options).x)


@cache
def _envs(name: str) -> list[gym.Env]:
    return [gym.make(name) for _ in range(_RACE_EPISODES)]


class Stopwatch:
    """Scores a policy whenever its CPU time has grown by a tenth, until it passes. Scoring is not timed."""

    def __init__(self, name: str, began: float):
        self.name, self.began, self.due = name, began, _FIRST_LOOK
        self.passed, self.best, self.at = False, -np.inf, 0.0

    @property
    def seconds(self) -> float:
        return time.process_time() - self.began

    def look(self, act: Actor) -> None:
        if not self.passed and (seconds := self.seconds) >= self.due:
            self.best = max(self.best, score(_envs(self.name), act))
            self.passed, self.at, self.due = bool(self.best >= RACES[self.name]), seconds, seconds * _LOOK_GROWTH
            self.began = time.process_time() - seconds

    def result(self) -> dict[str, Any]:
        return {"passed": self.passed, "race_seconds": self.at if self.passed else self.seconds, "best": self.best}


class Records:
    """One line of JSON a run."""

    def __init__(self, path: Path):
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.rows = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def of(self, **wanted: Any) -> list[dict[str, Any]]:
        return [row for row in self.rows if wanted.items() <= row.items()]

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
