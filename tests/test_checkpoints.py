import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from worlds import LEARNERS, Line, line_task, quick

import mftorch
from mftorch import InputError, MftorchError
from mftorch.cli import resume
from mftorch.cli.config import Line as CommandLine
from mftorch.cli.policy import saved_learner
from mftorch.experiments.plan import Plan

TESTS = Path(__file__).parent
POINTS = np.linspace(-1, 1, 9)[:, None]


def python(code, *arguments):
    line = [sys.executable, "-c", f"import sys, mftorch\nfrom worlds import *\n{code}", *map(str, arguments)]
    return subprocess.run(line, cwd=TESTS, capture_output=True, text=True)


def logged_steps(folder):
    return [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("train/loss")]


@pytest.fixture
def folder(tmp_path):
    mftorch.run(quick(mftorch.MC, line_task(), round_episodes=1), tmp_path, episodes=2, progress=False)
    return tmp_path


def test_three_rounds_and_two_more_in_a_new_process_equal_five(tmp_path):
    for kind in LEARNERS:
        for name, episodes in (("whole", 5), ("halves", 3)):
            learner = quick(kind, line_task(), round_episodes=1, iterations=8, q=mftorch.Network(steps=3, centres=20))
            mftorch.run(learner, tmp_path / name / kind.name, episodes, progress=False)
    code = "for folder in sys.argv[1:]: mftorch.resume(folder, line_task(), episodes=5, progress=False)"
    assert python(code, *(tmp_path / "halves").iterdir()).stderr == ""
    for kind in LEARNERS:
        folders = [tmp_path / name / kind.name for name in ("whole", "halves")]
        whole, halves = map(mftorch.load, folders)
        np.testing.assert_array_equal(whole.q_values(POINTS), halves.q_values(POINTS))
        assert whole.ledger == halves.ledger
        assert logged_steps(folders[0]) == logged_steps(folders[1])


KILLED = """
import os, signal

class Fatal(Line):
    def step(self, action):
        if self.steps == 35:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)

mftorch.run(quick(mftorch.FQI, line_task(high=Fatal()), round_episodes=2), sys.argv[1], steps=60, progress=False)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_run_loses_no_step_and_buys_none_again(tmp_path):
    assert python(KILLED, tmp_path).returncode == -signal.SIGKILL
    before = mftorch.read_transitions(tmp_path)
    assert len(before) == 35 and before.truncated.nonzero()[0].tolist() == [9, 19, 29, 34]
    summary = mftorch.resume(tmp_path, line_task(high=(plant := Line())), progress=False)
    assert (plant.steps, summary["high_steps"], summary["high_episodes"]) == (25, 60, 7)
    np.testing.assert_array_equal(mftorch.load(tmp_path).target.rewards[:35], before.rewards)
    assert logged_steps(tmp_path) == [20, 35, 55, 60]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
def test_a_fault_during_a_fit_changes_nothing_in_the_result(tmp_path, fault):
    class Failing(Line):
        fails_at = 2300

        def step(self, action):
            if self.steps == self.fails_at:
                raise fault
            return super().step(action)

    with pytest.raises(fault):
        mftorch.run(quick(mftorch.MFMC, line_task(low=Failing()), round_episodes=2), tmp_path, 6, progress=False)
    assert mftorch.load(tmp_path).unfitted
    mftorch.resume(tmp_path, line_task(low=Line()), progress=False)
    unbroken = quick(mftorch.MFMC, line_task(low=Line()), round_episodes=2).learn(6)
    np.testing.assert_array_equal(mftorch.load(tmp_path).q_values(POINTS), unbroken.q_values(POINTS))


def test_a_torn_last_record_costs_that_record_alone(tmp_path):
    class Breaking(Line):
        def step(self, action):
            if self.steps == 7:
                raise KeyboardInterrupt
            return super().step(action)

    with pytest.raises(KeyboardInterrupt):
        mftorch.run(quick(mftorch.MC, line_task(high=Breaking())), tmp_path, steps=12, progress=False)
    journal = tmp_path / "steps.journal"
    journal.write_bytes(journal.read_bytes()[:-5])
    mftorch.resume(tmp_path, line_task(high=(plant := Line())), progress=False)
    assert plant.steps == 6 and len(mftorch.read_transitions(journal)) == 12


def test_a_journal_is_a_source(folder):
    source = line_task(sources={"earlier": folder}).sources["earlier"]
    for name, values in mftorch.load(folder).target.arrays().items():
        np.testing.assert_array_equal(getattr(source, name), values)


def test_a_finished_run_is_neither_overwritten_nor_scored_again(tmp_path):
    first = mftorch.run(quick(mftorch.MC, line_task()), tmp_path, episodes=2, eval_episodes=3, progress=False)
    with pytest.raises(InputError, match="already holds a run"):
        mftorch.run(quick(mftorch.MC, line_task()), tmp_path, episodes=2)
    with pytest.raises(InputError, match="new total"):
        mftorch.resume(tmp_path, line_task(), episodes=1)
    again = mftorch.resume(tmp_path, line_task(high=(plant := Line())), progress=False)
    assert plant.steps == 0 and again["eval_return"] == first["eval_return"]
    assert len(mftorch.read_transitions(tmp_path / "evaluation.journal")) == again["eval_steps"] == 30


def test_two_writers_cannot_share_a_run(folder):
    with FileLock(folder / ".lock"), pytest.raises(InputError, match="Another process"):
        mftorch.resume(folder, line_task(), episodes=3)


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file sizes")
def test_a_full_disk_leaves_the_earlier_checkpoint_whole(folder):
    import resource

    learner, before = mftorch.load(folder, line_task()), (folder / "checkpoint.pt").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(MftorchError, match=r"Cannot write .*checkpoint\.pt: File too large"):
            learner.save(folder / "checkpoint.pt")
        with pytest.raises(MftorchError, match="Cannot write"):
            mftorch.resume(folder, line_task(), episodes=9, progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (folder / "checkpoint.pt").read_bytes() == before and not list(folder.glob("*.partial"))
    assert mftorch.resume(folder, line_task(), progress=False)["high_episodes"] == 9


def test_an_unwritable_folder_is_named_before_any_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MftorchError, match="Cannot write"):
        mftorch.run(quick(mftorch.MC, line_task(high=(plant := Line()))), tmp_path / "file" / "run", episodes=1)
    assert plant.steps == 0


def test_a_checkpoint_that_names_code_is_refused_and_nothing_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"format": "mftorch checkpoint", "version": 1, "values": Trap()}, tmp_path / "policy.pt")
    with pytest.raises(InputError, match="could run code"):
        mftorch.load(tmp_path / "policy.pt")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_cannot_smuggle_a_config_into_a_command(folder):
    content = torch.load(folder / "checkpoint.pt", weights_only=True)
    torch.save(content | {"learner": "{_target_:this.s}"}, folder / "policy.pt")
    with pytest.raises(InputError, match="does not match"):
        saved_learner(folder / "policy.pt", CommandLine(["env=dam"]), with_task=True)
    assert "this" not in sys.modules


def test_a_half_written_or_newer_checkpoint_is_refused(folder):
    path = folder / "checkpoint.pt"
    content, whole = torch.load(path, weights_only=True), path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="incomplete"):
        mftorch.load(path)
    torch.save(content | {"version": 99}, path)
    with pytest.raises(InputError, match="format version 99"):
        mftorch.load(path)


@pytest.mark.parametrize("name", ["checkpoint.pt", "steps.journal", "run.json"])
def test_a_mutated_file_gives_the_right_result_or_a_clear_error(folder, name):
    whole, rng = (folder / name).read_bytes(), np.random.default_rng(0)
    expected = mftorch.load(folder)
    for _ in range(60):
        data, place = bytearray(whole), int(rng.integers(len(whole)))
        data[place : place + rng.choice([1, 1, 0, 9, len(whole)])] = rng.bytes(rng.choice([0, 1, 1]))
        (folder / name).write_bytes(data)
        try:
            loaded, _, steps = mftorch.load(folder), Plan.read(folder), mftorch.read_transitions(folder)
        except InputError as error:
            assert name in str(error)
        else:
            np.testing.assert_array_equal(loaded.q_values(POINTS), expected.q_values(POINTS))
            np.testing.assert_array_equal(steps.rewards, expected.target.rewards[: len(steps)])


def test_own_code_loads_when_it_is_named_again(tmp_path):
    class Mine(mftorch.FQI):
        pass

    def network(inputs):
        return torch.nn.Sequential(torch.nn.Linear(inputs, 5), torch.nn.Dropout(0.1), torch.nn.Tanh())

    learner, path = quick(Mine, line_task(), q=mftorch.Network(network, steps=5)).learn(2), tmp_path / "policy.pt"
    learner.save(path)
    with pytest.raises(InputError, match="network="):
        mftorch.load(path)
    with pytest.raises(InputError, match=r"learner=.*Mine"):
        mftorch.load(path, line_task(), network=network)
    with pytest.raises(InputError, match=r"load\(path, task\)"):
        mftorch.load(path, network=network).fit()
    np.testing.assert_array_equal(mftorch.load(path, network=network).q_values(POINTS), learner.q_values(POINTS))
    again = mftorch.load(path, line_task(), network=network, learner=Mine).learn(2)
    np.testing.assert_array_equal(again.q_values(POINTS), learner.learn(2).q_values(POINTS))


@pytest.mark.parametrize(
    "stored", sorted((TESTS / "stored").glob("*/*/")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_stored_runs_keep_opening(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    values = mftorch.load(folder).q_values(expected["observations"], expected.get("actions"))
    np.testing.assert_allclose(values, expected["values"], rtol=1e-4)
    assert mftorch.read_transitions(folder).rewards.tolist() == expected["rewards"]
    assert mftorch.report(folder).exists()
    resume.main([str(folder), "budget.episodes=2", "progress=false"])
    assert json.loads((folder / "summary.json").read_text())["high_episodes"] == 2


GLOBAL_STATE = """
import logging, random, warnings

def state():
    generators = random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().numpy().tobytes()
    settings = torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(), np.geterr()
    return generators, settings, logging.root.level, list(logging.root.handlers), "matplotlib.pyplot" in sys.modules

import torch
torch.set_default_dtype(torch.float64)
before = state()
for kind in (mftorch.IWFQI, mftorch.MFMC):
    mftorch.run(quick(kind, mftorch.envs.puddle_drift_task()), f"{sys.argv[1]}/{kind.name}", 1, progress=False)
    mftorch.load(f"{sys.argv[1]}/{kind.name}").predict([0, 0])
assert state() == before
"""


def test_no_global_state_is_changed(tmp_path):
    result = python(GLOBAL_STATE, tmp_path)
    assert result.returncode == 0, result.stderr


def test_iwfqi_with_a_simulator_goes_on_after_loading_as_if_it_had_not_stopped(tmp_path):
    def task():
        return line_task(sources=[])

    whole = quick(mftorch.IWFQI, task(), low_steps=400, iterations=3).learn(episodes=1)
    whole.save(tmp_path / "saved.pt")
    values = [
        learner.learn(episodes=1).q_values([[0.3]]) for learner in (whole, mftorch.load(tmp_path / "saved.pt", task()))
    ]
    np.testing.assert_array_equal(*values)
