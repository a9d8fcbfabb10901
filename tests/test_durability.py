import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from worlds import Line, slippery

import mftorch
from mftorch import InputError, MftorchWarning


def chain():
    return mftorch.Task(slippery(0.9), gamma=0.8)


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="it names open files through /proc")
def test_every_new_name_is_on_disk_before_the_first_step(tmp_path, monkeypatch):
    durable, task, folder = set(), chain(), tmp_path / "runs" / "first"

    def fsync(descriptor):
        if (path := Path(f"/proc/self/fd/{descriptor}").readlink()).is_dir() and not task.high.env.steps:
            durable.update(path.iterdir())

    monkeypatch.setattr(os, "fsync", fsync)
    mftorch.run(mftorch.FQI(task), folder, 1, progress=False)
    assert durable >= {folder.parent, folder, *(folder / name for name in ("steps.journal", "checkpoint.pt"))}


def test_a_metrics_file_that_is_held_open_does_not_cost_the_checkpoint(tmp_path, monkeypatch):
    replace = Path.replace

    def held(self, target):
        if target.name == "metrics.csv":
            raise PermissionError(13, "It is used by another process")
        return replace(self, target)

    with monkeypatch.context() as patch, pytest.warns(MftorchWarning, match="metrics.csv"):
        patch.setattr(Path, "replace", held)
        mftorch.run(mftorch.FQI(chain()), tmp_path, 2, progress=False)
    assert len(mftorch.load(tmp_path).history) == 1
    mftorch.resume(tmp_path, chain(), progress=False)
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 2


def test_a_run_folder_that_cannot_be_made_gets_a_message(command, tmp_path):
    (tmp_path / "file").touch()
    message = command("hydra.run.dir=file/run", ok=False).stderr
    assert "file/run" in message and "Traceback" not in message


def test_help_may_be_piped_into_a_reader_that_leaves():
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([sys.executable, "-m", "mftorch", "--help"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert result.stderr == b""


def test_a_round_that_is_done_again_is_in_tensorboard_once(tmp_path, monkeypatch):
    save = mftorch.Learner.save

    def failing(self, path):
        if len(self.history) == 2:
            raise KeyboardInterrupt
        save(self, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mftorch.Learner, "save", failing)
        mftorch.run(mftorch.FQI(chain(), round_episodes=1), tmp_path, 3, progress=False)
    mftorch.resume(tmp_path, chain(), progress=False)
    assert [event.step for event in EventAccumulator(str(tmp_path)).Reload().Tensors("budget/high_steps")] == [
        10,
        20,
        30,
    ]


def test_after_a_failed_first_step_a_resume_starts_another_episode_and_counts_the_step(tmp_path):
    class Failing(Line):
        def move(self, state, action):
            following, reward, ended = super().move(state, action)
            return following, np.nan if self.time == 1 and state[0] > 0 else reward, ended

    task, failures = mftorch.Task(Failing(), horizon=1), 0
    while not (tmp_path / "summary.json").exists() and failures < 20:
        try:
            if failures:
                mftorch.resume(tmp_path, task, progress=False)
            else:
                mftorch.run(
                    mftorch.MC(task, mftorch.Network(steps=0), iterations=1, seed=1), tmp_path, 4, progress=False
                )
        except InputError:
            failures += 1
    assert 0 < failures < 20
    assert mftorch.load(tmp_path).ledger.high_steps == task.high.env.steps
