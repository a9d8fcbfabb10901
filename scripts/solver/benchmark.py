"""How well and how fast the default settings solve an exact simulator, with no real step, on one core.

    python -m scripts.solver.benchmark FOLDER [--tasks Hopper-v5 dam] [--seeds 5] [--first-seed 3000] [--table-only]

Each run is kept in FOLDER, and only missing ones are made. After a change to the solvers, use a new FOLDER. The steps
that the peers need are read from peers.jsonl, and timing one needs `pip install stable-baselines3==2.9.2`.
The four tanks need PC-Gym: `pip install --no-deps pcgym`, and `pip install casadi jax equinox diffrax do-mpc`.
"""

import resource
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import mftorch
from mftorch import envs
from mftorch.experiments.threads import limited_threads
from scripts.solver.rule import FIRST_SEED, PEER_RUNS, RACES, Records, Stopwatch, score
from scripts.solver.tanks import FourTanks, tuned_pi


class Case(NamedTuple):
    episodes: int  # that score a policy
    held_out: bool = False


CASES = {
    "InvertedPendulum-v5": Case(20),
    "LunarLander-v3": Case(200),
    "Hopper-v5": Case(20),
    "HalfCheetah-v5": Case(20),
    "dam": Case(2000),
    "acrobot": Case(1980),
    "puddle": Case(2000),
    "four tanks": Case(50),
    "Ant-v5": Case(10, held_out=True),
    "Walker2d-v5": Case(20, held_out=True),
    "Reacher-v5": Case(100, held_out=True),
}
_BUILT_IN = {"dam": envs.Dam, "acrobot": envs.Acrobot, "puddle": envs.PuddleWorld}


def _factory(name: str) -> Callable[[], gym.Env]:
    return FourTanks if name == "four tanks" else partial(gym.make, name)


def _task(name: str) -> mftorch.Task:
    if name in _BUILT_IN:
        return getattr(envs, f"{name}_task")(low=_BUILT_IN[name]())
    return mftorch.Task(_factory(name), _factory(name))


def _scored(name: str, act: Callable[[np.ndarray], Any]) -> float:
    return score([_factory(name)() for _ in range(CASES[name].episodes)], act)


def solve(name: str, seed: int) -> dict[str, Any]:
    learner = mftorch.MFMC(task := _task(name), seed=seed)
    watch, learner.progress.shown = Stopwatch(name, time.process_time()), False

    def latest(observations: np.ndarray) -> Any:
        solver: Any = learner.solver
        return task.actions.decode_all(learner.domain.greedy(observations.astype(float), solver.snapshot()))

    if name in RACES:
        learner.progress.save = lambda _: watch.look(latest)
    with limited_threads(1):
        learner.fit()
        run = {"seconds": watch.seconds, "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}
        found = learner.evaluate(CASES[name].episodes).mean() if name in _BUILT_IN else _scored(name, learner.predict)
    return run | learner.chosen() | {"return": float(found)} | (watch.result() if name in RACES else {})


def baseline(name: str, method: str) -> dict[str, Any]:
    if method in _peers(name):
        from scripts.solver.peers import pace

        return pace(name, method)
    if method == "PI":
        return {"return": _scored(name, tuned_pi())}
    learner, rng = mftorch.MC(task := _task(name)), np.random.default_rng(0)
    played = learner.expensive("evaluate").episodes(learner.domain.uniform, CASES[name].episodes, rng)
    return {"return": float(task.scores(played).mean())}


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def returns_table(records: Records, names: list[str]) -> list[list[str]]:
    rows = [["Task", "Random", "Median", "Worst", "Best", "Seeds", "Solver", "Steps", "CPU s", "MB"]]
    for name in names:
        if runs := records.of(task=name, method="mftorch"):
            case, found = CASES[name], [run["return"] for run in runs]
            rows.append(
                [name + " (held out)" * case.held_out, _number(records.of(task=name, method="random")[0]["return"])]
                + [*map(_number, (np.median(found), min(found), max(found))), str(len(runs))]
                + [" or ".join(sorted({run["solver"] for run in runs}))]
                + [_number(np.median([run[key] for run in runs])) for key in ("low_steps", "seconds", "megabytes")]
            )
    return rows


def races_table(records: Records) -> list[list[str]]:
    def median(runs: list[tuple[float, bool]]) -> tuple[float, str]:
        """A run that had not passed when it stopped gives a lower bound."""
        seconds = float(np.median([time for time, _ in runs]))
        return seconds, "over " * any(not passed and time <= seconds for time, passed in runs)

    def peer_times(name: str, peer: str) -> tuple[float, str]:
        pace = records.of(task=name, method=peer)[0]
        runs = Records(PEER_RUNS).of(task=name, method=peer)
        return median([((run["steps"] - pace["idle_steps"]) * pace["step_seconds"], run["passed"]) for run in runs])

    rows = [["Task and return", "mftorch", "PPO", "DQN or SAC", "Times as fast"]]
    for name, goal in RACES.items():
        if runs := records.of(task=name, method="mftorch"):
            ours = median([(run["race_seconds"], run["passed"]) for run in runs])
            theirs = [peer_times(name, peer) for peer in _peers(name)]
            ratio = "unknown" if ours[1] else f"{min(theirs)[1]}{min(theirs)[0] / ours[0]:.1f}"
            rows.append([f"{name}, {goal:,}", *(f"{over}{seconds:.0f}" for seconds, over in (ours, *theirs)), ratio])
    return rows


def _peers(name: str) -> list[str]:
    return list(dict.fromkeys(run["method"] for run in Records(PEER_RUNS).of(task=name)))


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED, help="use lower ones for tuning")
    parser.add_argument("--table-only", action="store_true", help="run nothing")
    options = parser.parse_args()
    records = Records(options.folder / "runs.jsonl")
    jobs = [(name, "random", None) for name in options.tasks] + [("four tanks", "PI", None)]
    jobs += [(name, peer, None) for name in RACES for peer in _peers(name)]
    jobs += [(name, "mftorch", options.first_seed + more) for more in range(options.seeds) for name in options.tasks]
    # A process for each run, so that its memory is its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, method, seed in [] if options.table_only else jobs:
            if name in options.tasks and not records.of(**(key := {"task": name, "method": method, "seed": seed})):
                job = pool.submit(baseline, name, method) if seed is None else pool.submit(solve, name, seed)
                records.add(key | job.result())
    for header, *rows in (returns_table(records, options.tasks), races_table(records)):
        print(*(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), "", sep="\n")
    for run in records.of(method="PI"):
        print(f"The PI controller's return on the four tanks is {_number(run['return'])}.")


if __name__ == "__main__":
    main()
