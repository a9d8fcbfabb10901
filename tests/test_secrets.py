import sys
from pathlib import Path

import pytest
import yaml

from mftorch.cli.main import main

PASSWORD = "made-up-hunter2"
PLANT = """
import os
from dataclasses import dataclass
import gymnasium as gym
import mftorch

def make(address, port, fail=False):
    assert (address, port) == (f"plc://me:{os.environ['PLANT_PASSWORD']}@plant", 502)
    if fail:
        raise ConnectionError(f"cannot reach {address}")
    return gym.make("FrozenLake-v1")

class Mine(mftorch.FQI):
    @dataclass
    class Settings(mftorch.FQI.Settings):
        token: str = ""
"""
ENV = """
_target_: mftorch.Task
high:
  _target_: secret_plant.make
  address: plc://me:${login.password}@plant
  port: ${oc.decode:${oc.env:PLANT_PORT}}
  fail: false
"""
LINE = ["-cd", "conf", "env=mine", "learner=fqi", "+login.password=${oc.env:PLANT_PASSWORD}", "progress=false"]


@pytest.fixture
def mftorch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PLANT_PASSWORD", PASSWORD)
    monkeypatch.setenv("PLANT_PORT", "502")
    Path("secret_plant.py").write_text(PLANT)
    Path("conf/env").mkdir(parents=True)
    Path("conf/env/mine.yaml").write_text(ENV)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mftorch", *arguments])
        main()

    return run


def leaks():
    return [path for path in Path("out").rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


def test_a_password_is_in_no_file_of_a_run_and_is_read_again_on_resuming(mftorch, monkeypatch):
    own = ["learner._target_=secret_plant.Mine", "+learner.token=${oc.env:PLANT_PASSWORD}"]
    mftorch(*LINE, *own, "budget.episodes=1", "hydra.run.dir=out")
    mftorch("resume", "out", *LINE, *own, "budget.episodes=2")
    mftorch("report", "out")
    assert leaks() == [] and "oc.env:PLANT_PASSWORD" in Path("out/report.html").read_text()
    named = ["resume", "out", "env.high._target_=secret_plant.make", own[0], "budget.episodes=3"]
    monkeypatch.setenv("PLANT_PASSWORD", "changed since")
    mftorch(*named)
    monkeypatch.delenv("PLANT_PASSWORD")
    with pytest.raises(SystemExit, match="PLANT_PASSWORD, which is not set"):
        mftorch(*named)


def test_a_password_is_in_no_file_of_a_sweep_even_if_an_error_quotes_it(mftorch):
    for _ in range(2):  # the second time, the finished run is recognised
        with pytest.raises(SystemExit, match="1 runs failed"):
            mftorch("-m", *LINE, "env.high.fail=false,true", "budget.episodes=1", "hydra.sweep.dir=out")
    mftorch("report", "out")
    assert leaks() == [] and "cannot reach plc://me:${oc.env:PLANT_PASSWORD}@" in Path("out/report.html").read_text()


def test_a_saved_interpolation_cannot_name_code(mftorch):
    mftorch("env=gym", "env.high=FrozenLake-v1", "learner=fqi", "budget.episodes=1", "hydra.run.dir=out")
    config = yaml.safe_load(Path("out/config.yaml").read_text())
    config["env"]["high"], config["hidden"] = "${hidden}", "this.s"
    Path("out/config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(SystemExit, match="names code"):
        mftorch("resume", "out")
    assert "this" not in sys.modules
