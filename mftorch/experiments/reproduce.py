"""Running a paper's figure: every curve on every seed."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from joblib import Memory, Parallel, delayed
from tqdm import tqdm

from mftorch.experiments.threads import limited_threads
from mftorch.learners.base import Learner

VARIANCE = "control_variate/variance_ratio"


@dataclass(frozen=True)
class Plan:
    """How to run one curve."""

    make: Callable[[int], Learner]  # from a seed; it must be picklable
    episodes: int


def run_grid(plans: Mapping[str, Plan], seeds: int, folder: Path, jobs: int = 1, progress: bool = True) -> pd.DataFrame:
    """One row for each curve, seed and round. Runs that `folder` already holds are not repeated."""
    run = Memory(folder / "runs", verbose=0).cache(run_one)
    grid = [(name, seed) for seed in range(seeds) for name in plans]
    results = Parallel(jobs, return_as="generator")(delayed(run)(plans[name], seed) for name, seed in grid)
    finished = tqdm(results, total=len(grid), unit="run", disable=not progress)
    return pd.concat([rows.assign(curve=name, seed=seed) for rows, (name, seed) in zip(finished, grid, strict=True)])


def run_one(plan: Plan, seed: int) -> pd.DataFrame:
    """The score after each round, and the CPU seconds spent so far."""
    started, rows = time.process_time(), []

    def record(learner: Learner) -> None:
        rows.append(
            {
                "episodes": learner.ledger.high_episodes,
                "score": learner.evaluate(learner.task.eval_episodes).mean(),
                "variance_factor": learner.metrics.get(VARIANCE, float("nan")),
                "cpu_seconds": time.process_time() - started,
            }
        )

    with limited_threads(1):
        plan.make(seed).learn(plan.episodes, callback=record)
    return pd.DataFrame(rows)
