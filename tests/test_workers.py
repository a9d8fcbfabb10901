import multiprocessing
import os
import subprocess
import sys
import threading
import time
from functools import partial

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import worlds
from worlds import Line, quick

import mftorch
from mftorch import InputError, MftorchError, Rollout, Task

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def quick_workers():
    """Workers that are sent the classes themselves need not import these modules, and PyTorch with them."""
    modules = (worlds, sys.modules[__name__])
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    yield
    for module in modules:
        cloudpickle.unregister_pickle_by_value(module)


def uniform(states):
    return np.ones((len(states), 2))


class Logged(Line):
    """Leaves a file in `folder` when it is closed, and does `misbehave` before each step."""

    def __init__(self, folder, misbehave=lambda: None):
        super().__init__()
        self.folder, self.misbehave = folder, misbehave

    def step(self, action):
        self.misbehave()
        return super().step(action)

    def close(self):
        (self.folder / str(os.getpid())).touch()


def sample(task, rows=8):
    return task.simulators[0].sample(np.zeros((rows, 1)), np.arange(rows) % 2, np.random.default_rng(0))


def test_results_follow_the_seed_and_not_the_number_of_workers():
    gym.register("Local-v0", partial(Line, noise=0.1), max_episode_steps=7)
    results = []
    for workers in (2, 3):
        task = Task(Line, "Local-v0", [Rollout("Local-v0")], workers=workers)
        played = task.simulators[0].episodes(uniform, 5, np.random.default_rng(0))
        results.append(np.r_[sample(task).next_states, played.next_states, played.actions[:, None]])
        assert played.last.nonzero()[0].tolist() == [6, 13, 20, 27, 34]
        assert (played.states[1:] == played.next_states[:-1])[~played.last[:-1]].all()
        assert len(np.unique(results[-1][:43])) > 35
        task.close()
    del gym.registry["Local-v0"]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("kind", [mftorch.MFMC, mftorch.IWFQI])
def test_learning_through_workers_which_are_closed_with_the_task(kind, tmp_path):
    make = partial(Logged, tmp_path)
    task = Task(Line, make, [Rollout(make, episodes=40, policy="random")], gamma=0.8, workers=2)
    assert Line().solved_by(quick(kind, task, round_episodes=10, epsilon=1.0).learn(episodes=10))
    task.close()
    assert len(list(tmp_path.iterdir())) == 3
    assert not [child for child in multiprocessing.active_children() if "AsyncVectorEnv" in child.name]


def test_a_sleeping_simulator_sleeps_side_by_side(tmp_path):
    task = Task(Line, partial(Logged, tmp_path, partial(time.sleep, 0.1)), workers=4)
    sample(task, 4)
    started = time.perf_counter()
    sample(task, 16)
    assert time.perf_counter() - started < 1.2  # one process needs 1.6 s
    task.close()


@pytest.mark.parametrize(
    ("misbehave", "message"),
    [
        (lambda: {}["licence"], r"(?s)The simulator failed in a worker process: KeyError\('licence'\).*in step"),
        (lambda: os._exit(7), "The simulator ended its worker process, with exit code 7"),
    ],
)
def test_a_fault_in_a_worker_is_named_and_ends_them_all(misbehave, message, tmp_path):
    task = Task(Line, partial(Logged, tmp_path, misbehave), workers=2)
    with pytest.raises(MftorchError, match=message):
        sample(task)
    assert not [child for child in multiprocessing.active_children() if "AsyncVectorEnv" in child.name]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low": Line()}, "each worker has to make its own"),
        ({"low": partial(lambda lock: Line(), threading.Lock())}, "cannot be sent to worker processes"),
        ({}, "nothing to run"),
        ({"low": Line, "workers": 0}, "workers must be a whole number from 1"),
    ],
)
def test_workers_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Task(Line, **{"workers": 2} | options)


def test_a_script_needs_no_main_guard_and_leaves_no_worker_behind(tmp_path):
    (tmp_path / "closed").mkdir()
    (tmp_path / "script.py").write_text(
        "import numpy as np, pathlib, os, mftorch\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "print('once')\n"
        "class Mine(CartPoleEnv):\n"
        "    def close(self): pathlib.Path('closed', str(os.getpid())).touch()\n"
        "task = mftorch.Task(Mine, Mine, workers=2)\n"
        "task.simulators[0].starts(4, np.random.default_rng(0))\n"
    )
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr, len(list((tmp_path / "closed").iterdir()))) == ("once\n", "", 2)


def test_a_worker_may_start_a_process_of_its_own():
    def make():
        (solver := multiprocessing.get_context("spawn").Process(target=int)).start()
        solver.join()
        return Line(noise=0)

    task = Task(Line(), make, workers=2)
    moved = task.simulators[0].sample(np.zeros((2, 1)), np.arange(2), np.random.default_rng(0))
    assert moved.next_states.ravel().tolist() == [-0.2, 0.2]
    task.close()
