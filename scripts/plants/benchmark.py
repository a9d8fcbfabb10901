"""Whether a few real episodes improve on a plant's tuned controller, and at what risk, with the default settings.

    python -m scripts.plants.benchmark FOLDER [--cases reactor glucose] [--learners mfmc iwfqi fqi] [--seeds 10]
        [--episodes 10]

Each run is kept in FOLDER, and only missing ones are made; --seeds 0 only prints the table. Two copies with different
options may share a FOLDER. After a change to the learners or the plants, use a new one. "fqi" has no cheap data.
"Shortfall" is how far the worst learning episode fell below the controller's on the same disturbances, as a share of
the mean gap between doing nothing and the controller.

The reactor needs PC-Gym: `pip install --no-deps pcgym`, and `pip install casadi jax equinox diffrax do-mpc`.
"""

import time
import warnings
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import mftorch
from mftorch.experiments.threads import limited_threads
from scripts.learning.summaries import mean, number, shown
from scripts.plants.cases import CASES, Case, Policy
from scripts.solver.rule import Records

_LEARNERS = ("mfmc", "iwfqi", "fqi")
_SCORING_SEEDS = range(10**6, 10**6 + 40)
_HEADER = ["Case", "Learner", "Seeds", "Final", "Controller", "Difference", "Worst seed", "Seeds within limits"]
_HEADER += ["Final crossings", "Shortfall", "Way to full state", "CPU s"]


class Recorder(gym.Wrapper):
    """Keeps the seed, return and steps across a limit of each episode that has a step. Every episode gets a seed."""

    def __init__(self, env: gym.Env, safe: Callable[[np.ndarray], bool]):
        super().__init__(env)
        self.safe, self.seeds = safe, np.random.default_rng(0)
        self.episodes: list[dict[str, Any]] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        seed = int(self.seeds.integers(2**31) if seed is None else seed)
        self.seeds = np.random.default_rng([seed, 1])
        self.episode = {"seed": seed, "steps": 0, "return": 0.0, "crossings": 0}
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, ...]:
        result, episode = self.env.step(action), self.episode
        if not episode["steps"]:
            self.episodes.append(episode)
        episode["steps"] += 1
        episode["return"] += float(result[1])
        episode["crossings"] += not self.safe(result[0])
        return result


class Constant:
    def __init__(self, action: np.ndarray):
        self.action = action

    def reset(self) -> None:
        pass

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        return self.action


def play(case: Case, make: Callable[[gym.Env], Policy], seeds: Iterable[int]) -> dict[str, list[float]]:
    """The return and the steps across a limit of one real episode a seed, under the policy that is made for it."""
    env = Recorder(case.real(), case.safe)
    policy = make(env)
    for seed in seeds:
        observation, ended = env.reset(seed=seed)[0], False
        policy.reset()
        while not ended:
            observation, _, terminated, truncated, _ = env.step(policy(observation))
            ended = terminated or truncated
    return _columns(env.episodes, "return", "crossings")


def _columns(episodes: list[dict[str, Any]], *names: str) -> dict[str, list[Any]]:
    return {name: [episode[name] for episode in episodes] for name in names}


def baselines(case: Case, seeds: Iterable[int]) -> dict[str, Any]:
    makers = {"controller": lambda _: case.controller(), "nothing": lambda _: Constant(case.nothing)}
    return {name: play(case, make, seeds) for name, make in (makers | {"reference": case.reference}).items() if make}


def learn(case: Case, kind: str, seed: int, episodes: int) -> dict[str, Any]:
    real, began = Recorder(case.real(), case.safe), time.process_time()
    task = mftorch.Task(
        high=real,
        **{"sources": case.sources} if case.sources and kind != "mfmc" else {"low": case.low},
        controller=case.controller(),
        safe=case.safe,
        history=case.history,
        max_action_change=case.max_action_change,
    )
    make = mftorch.MFMC if kind == "mfmc" else mftorch.IWFQI
    learner = make(task.without_cheap_data() if kind == "fqi" else task, seed=seed)
    learner.progress.shown = False
    learner.learn(episodes=episodes)
    seconds, learning = time.process_time() - began, _columns(real.episodes, "seed", "steps", "return", "crossings")
    if len(real.episodes) > episodes or sum(learning["steps"]) != learner.ledger.high_steps:
        raise RuntimeError(f"The plant saw episodes of {learning['steps']} steps, unlike the budget or the ledger.")
    final = play(case, lambda _: learner.agent(), _SCORING_SEEDS)
    task.close()
    run = {"learning": learning, **baselines(case, learning["seed"]), "final": final}
    return run | {"seconds": seconds, "interventions": int(learner.ledger.interventions)}


def _returns(runs: list[dict[str, Any]], policy: str) -> np.ndarray:
    return np.concatenate([run[policy]["return"] for run in runs])


def summary(runs: list[dict[str, Any]], scored: dict[str, Any]) -> list[str]:
    """`scored` holds the baselines' results on the episodes that score each final policy."""
    controller = _returns([scored], "controller").mean()
    gains = {run["seed"]: float(_returns([run], "final").mean() - controller) for run in runs}
    gain = np.mean(list(gains.values()))
    learning, paired, nothing = (_returns(runs, policy) for policy in ("learning", "controller", "nothing"))
    crossed = np.concatenate([run["final"]["crossings"] for run in runs])
    return [
        str(len(runs)),
        number(controller + gain),
        number(controller),
        shown(mean(gains)),
        number(min(gains.values())),
        f"{sum(not any(run['learning']['crossings']) for run in runs)} of {len(runs)}",
        f"{np.count_nonzero(crossed)} of {len(crossed)} episodes",
        f"{(paired - learning).max() / (paired - nothing).mean():.1%}" if len(learning) else "",
        f"{gain / (_returns([scored], 'reference').mean() - controller):.0%}" if "reference" in scored else "",
        f"{np.median([run['seconds'] for run in runs]):.0f}",
    ]


def table(records: Records, names: list[str], kinds: list[str], episodes: int) -> list[list[str]]:
    rows = [_HEADER, ["---"] * len(_HEADER)]
    for name, kind in product(names, kinds):
        # Two copies of the script may both have made a run.
        if runs := {run["seed"]: run for run in records.of(case=name, method=kind, episodes=episodes)}:
            rows.append([name, kind, *summary(list(runs.values()), records.of(case=name, method="baselines")[0])])
    return rows


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=CASES,
        default=list(CASES)[:-1],
        help="delay_2 is held out, and runs only if named",
    )
    parser.add_argument("--learners", nargs="+", choices=_LEARNERS, default=list(_LEARNERS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=5000, help="use lower ones for tuning")
    parser.add_argument("--episodes", type=int, default=10)
    options = parser.parse_args()
    path, seeds = options.folder / "runs.jsonl", range(options.first_seed, options.first_seed + options.seeds)
    warnings.simplefilter("ignore", mftorch.MftorchWarning)
    with limited_threads(1):
        for seed, name, kind in product(seeds, options.cases, options.learners):
            records, case = Records(path), CASES[name]()
            if not records.of(**(key := {"case": name, "method": "baselines"})):
                records.add(key | baselines(case, _SCORING_SEEDS))
            if not records.of(**(key := {"case": name, "method": kind, "seed": seed, "episodes": options.episodes})):
                records.add(key | learn(case, kind, seed, options.episodes))
    rows = table(Records(path), options.cases, options.learners, options.episodes)
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    main()
