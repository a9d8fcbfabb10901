"""Kill runs at random moments, resume them, and check their journals against the plant's own log.

python -m scripts.reliability.kill_and_resume [KILLS]
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.utils.tensorboard  # imported once here, so that the kills fall on the run and not on imports

import mftorch
from mftorch.envs import PuddleWorld

BUDGET = 600
LEARNERS = (mftorch.IWFQI, mftorch.MFMC, mftorch.FQI, mftorch.MC)


class Plant(PuddleWorld):
    """Slow, and logs the reward of each step as soon as the step begins."""

    def __init__(self, log: Path):
        super().__init__()
        self.log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def step(self, action):
        result = super().step(action)
        os.write(self.log, np.float64(result[1]).tobytes())
        time.sleep(0.004)
        return result


def work(home: Path, kind: type) -> None:
    torch.set_num_threads(1)
    sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    source = mftorch.Rollout(PuddleWorld(drift=0.2), steps=150)
    task = mftorch.Task(Plant(home / "log"), PuddleWorld(drift=0.2), [source], gamma=0.9)
    if (home / "run" / "checkpoint.pt").exists():
        mftorch.resume(home / "run", task, progress=False)
    else:
        small = {"fill": 0} if issubclass(kind, mftorch.FQI) else {"low_steps": 500} if kind is mftorch.MFMC else {}
        learner = kind(task, mftorch.Network(steps=5, centres=20), iterations=8, round_episodes=2, **small)
        mftorch.run(learner, home / "run", steps=BUDGET, progress=False)


def rewards(home: Path) -> tuple[list[float], list[float]]:
    """Those that the plant paid, and those in the journal."""
    paid = np.fromfile(home / "log").tolist() if (home / "log").exists() else []
    started = (home / "run" / "steps.journal").exists()
    return paid, mftorch.read_transitions(home / "run").rewards.tolist() if started else []


def one_run(home: Path, kind: type, rng: random.Random) -> tuple[int, int]:
    """The kills that it took to finish, and the steps that were in flight at them."""
    kills, lost, kept = 0, 0, []
    while True:
        process = multiprocessing.get_context("fork").Process(target=work, args=(home, kind))
        process.start()
        process.join(rng.uniform(0.05, 1 + 0.15 * kills))  # so that a run ends on a slow machine too
        if killed := process.is_alive():
            os.kill(process.pid, rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            process.join()
            kills += 1
        assert killed or process.exitcode == 0, "a run failed to resume"
        paid, journalled = rewards(home)
        assert journalled[: len(kept)] == kept, "a recorded step was lost"
        assert journalled[len(kept) :] == paid[len(kept) + lost : len(journalled) + lost], "the journal is wrong"
        assert 0 <= len(paid) - len(journalled) - lost <= killed, "more than the step in flight was lost"
        lost, kept = len(paid) - len(journalled), journalled
        if not killed:
            assert mftorch.load(home / "run" / "checkpoint.pt").target.rewards.tolist() == kept and len(kept) == BUDGET
            return kills, lost


if __name__ == "__main__":
    wanted, rng, results = int(sys.argv[1]) if len(sys.argv) > 1 else 100, random.Random(0), []
    while sum(kills for kills, _ in results) < wanted or len(results) < len(LEARNERS):
        with tempfile.TemporaryDirectory() as folder:
            results.append(one_run(Path(folder), LEARNERS[len(results) % len(LEARNERS)], rng))
    kills, lost = np.sum(results, 0)
    print(f"{kills} kills over {len(results)} runs. All finished, and no recorded step was lost or bought again.")
    print(f"The plant's own count exceeded the budgets by {lost} steps, each in flight at a kill.")
