import csv
import json
import os
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from worlds import line_task, quick

import mftorch
from mftorch.cli.build import build_learner
from mftorch.cli.config import CONF, compose
from mftorch.cli.job import result_text, sweep_job

SMALL = ["q.steps=10", "q.centres=30", "learner.iterations=12", "progress=false"]
OWN_CODE = """
from pathlib import Path
import torch
import mftorch
from worlds import Line

class Plant(Line):
    def reset(self, *, seed=None, options=None):
        if Path("broken").exists() and seed == int(Path("broken").read_text()):
            raise RuntimeError("the pump broke")
        return super().reset(seed=seed)

    def step(self, action):
        with open("steps.txt", "a") as file:
            file.write(".")
        return super().step(action)

def network(inputs, width=4):
    return torch.nn.Sequential(torch.nn.Linear(inputs, width), torch.nn.Tanh())

class Doubled(mftorch.IWFQI):
    def update(self, rng):
        self.metrics["train/mine"] = 2
        return super().update(rng)
"""
OWN_CONFIG = """
defaults: [gym, _self_]
high: plants.Plant
gamma: 0.8
sources:
  "<b>x</b>": {_target_: mftorch.Rollout, steps: 150, env: {_target_: worlds.Line, push: 0.1}}
  "=1+1": {_target_: mftorch.Rollout, steps: 150, env: {_target_: worlds.Line, push: 0.3}}
  "$\\\\oops$": {_target_: mftorch.Rollout, steps: 150, env: {_target_: worlds.Line}}
"""
OWN = ["--config-dir", "my_conf", "env=plant", "learner.fill=0", "budget.episodes=2", *SMALL]


@pytest.fixture
def project(tmp_path):
    """A user's folder, with their code and their config."""
    (tmp_path / "worlds.py").write_text((Path(__file__).parent / "worlds.py").read_text())
    (tmp_path / "plants.py").write_text(OWN_CODE)
    (tmp_path / "my_conf" / "env").mkdir(parents=True)
    (tmp_path / "my_conf" / "env" / "plant.yaml").write_text(OWN_CONFIG)
    return tmp_path


def read(path):
    return json.loads(path.read_text())


def rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("path", sorted(CONF.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}")
def test_every_config_composes(path):
    config = compose([f"{path.parent.name}={path.stem}"])
    assert all("_target_" in config[group] for group in ("env", "learner", "q"))


@pytest.mark.parametrize("name", ["IWFQI", "FQI", "MFMC", "MC"])
def test_the_configs_defaults_are_pythons(name):
    built = build_learner(compose([f"learner={name.lower()}"]), ".")
    plain = getattr(mftorch, name)(mftorch.envs.dam_task())
    assert (asdict(built.settings), built.q.options()) == (asdict(plain.settings), plain.q.options())
    assert (type(built), built.seed, built.device) == (type(plain), plain.seed, plain.device)


def test_help_does_not_load_torch(command):
    assert "compare" in command("--help").stdout
    code = "import sys, mftorch.cli.main, mftorch.cli.train; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_number_out_of_range_is_refused_before_torch_loads(tmp_path):
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import mftorch.cli.main as m"
    line = [sys.executable, "-c", f"{code}; m.main()", "learner.epsilon=7"]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("False\n", "Error: epsilon must be a number from 0 to 1, not 7.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["learner.epsilno=0.2"], "Did you mean 'epsilon'"),
        (["+budget.episode=3"], "Did you mean 'episodes'"),
        (["env=puddel"], "puddle_drift"),
        (["budget.episodes=-1"], "budget.episodes must be a whole number at least 0"),
        (["comapre"], "Did you mean 'compare'"),
        (["env=gym", "env.high=CartPole-v1", "env.low=MountainCar-v0"], "does not match"),
    ],
)
def test_a_mistake_gets_a_short_message(command, arguments, message):
    error = command(*arguments, ok=False).stderr
    assert message in error and len(error.splitlines()) <= 3


def test_three_runs_at_once_get_three_folders_with_everything_in_them(tmp_path):
    line = [sys.executable, "-m", "mftorch", "env=puddle_drift", "budget.episodes=3", *SMALL]
    extras = [
        ["learner=mc"],
        ["learner=mfmc", "learner.low_steps=1000"],
        ["learner.fill=0", "learner.round_episodes=3", "learner.low_steps=2000"],
    ]
    started = [subprocess.Popen([*line, *extra], cwd=tmp_path, stdout=subprocess.PIPE, text=True) for extra in extras]
    printed = [process.communicate()[0] for process in started]
    _, mfmc, iwfqi = folders = [tmp_path / re.search(r"tensorboard --logdir (\S+)", text)[1] for text in printed]
    assert len(set(folders)) == 3 and "simulator_1" in printed[2]
    for folder in folders:
        summary, table = read(folder / "summary.json"), rows(folder / "metrics.csv")
        last = dict(zip(table[0], table[-1], strict=True))
        assert (float(last["eval/mean_reward"]), int(last["budget/high_steps"])) == (
            summary["eval_return"],
            summary["high_steps"],
        )
        assert yaml.safe_load((folder / "config.yaml").read_text())["budget"]["episodes"] == summary["high_episodes"]
    events = EventAccumulator(str(mfmc)).Reload()
    wanted = {"eval/mean_reward", "rollout/ep_rew_mean", "train/loss", "time/seconds", "budget/low_steps"}
    wanted |= {f"control_variate/{name}" for name in ("alpha", "correlation", "variance_ratio")}
    assert wanted <= set(events.Tags()["scalars"]) and events.Tags()["images"] == ["policy/actions_and_values"]
    assert events.PluginTagToContent("hparams")
    tags = EventAccumulator(str(iwfqi)).Reload().Tags()
    assert (
        "weights/transition/simulator_1" in tags["histograms"] and "weights/reward_ess/simulator_1" in tags["scalars"]
    )


def test_own_code_runs_from_its_folder_and_resumes_only_when_named_again(command, project):
    own = ["learner._target_=plants.Doubled", "q.network={_target_:plants.network,width:7}"]
    assert "not measured" in command(*OWN, *own, "hydra.run.dir=run").stdout
    assert (
        read(project / "run" / "summary.json")["eval_return"] is None and len((project / "steps.txt").read_text()) == 20
    )
    assert "train/mine" in rows(project / "run" / "metrics.csv")[0]

    (project / "plants.py").write_text(OWN_CODE + "\nPath('imported').touch()\n")
    refusal = command("resume", "run", "budget.episodes=3", ok=False).stderr
    assert "plants.Doubled" in refusal and not (project / "imported").exists()
    command("resume", "run", *OWN, *own, "budget.episodes=3")
    assert len((project / "steps.txt").read_text()) == read(project / "run" / "summary.json")["high_steps"] == 30


def test_a_config_that_a_built_in_would_hide_is_refused(command, project):
    (project / "my_conf" / "env" / "dam.yaml").touch()
    assert "would be ignored" in command(*OWN, ok=False).stderr


def test_compare_states_its_cost_reports_failures_and_then_does_only_what_is_missing(command, project):
    line = ["compare", *OWN, "compare.seeds=2", "eval.episodes=1", "eval.points=1"]
    # The first episode of seed 1
    (project / "broken").write_text(str(np.random.default_rng([1, 0, 0]).integers(2**31)))
    failed = command(*line, ok=False)
    assert "at most 16 episodes for learning, and at most 10 episodes for scoring" in failed.stdout.splitlines()[0]
    assert "1 of 2" in failed.stdout and re.search("FAILED: IWFQI, seed 1.*the pump broke", failed.stdout)
    (project / "broken").unlink()
    finished = command(*line).stdout
    assert "FAILED" not in finished and "High-fidelity steps saved" in finished.replace("No high", "High")
    assert len((project / "steps.txt").read_text()) == 160 + 10 * 10

    (folder,) = (project / "outputs").iterdir()
    assert len(list((folder / ".shared").glob("*.npz"))) == 3 + 3 * 2 + 1  # samples, a model an output, opinions
    page = (folder / "report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>" not in page and "<td>=1+1</td>" in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert {"<b>x</b>", "'=1+1"} < {row[0] for row in rows(folder / "report" / "sources.csv")}
    assert {f"{name}.{kind}" for name in ("learning_curves", "sources") for kind in ("png", "pdf", "csv")} < {
        path.name for path in (folder / "report").iterdir()
    }
    returns = {(row[0], row[1]): float(row[2]) for row in rows(folder / "report" / "runs.csv")[1:]}
    gap = np.mean([returns["IWFQI", seed] - returns["high fidelity alone", seed] for seed in "01"])
    header, _, alone, *_ = rows(folder / "report" / "table.csv")
    assert float(alone[header.index("difference")]) == pytest.approx(gap)


def test_every_launcher_gives_the_serial_result(command, project):
    results = []
    for launcher in ("basic", "joblib", "submitit_local"):
        command("-m", *OWN, "seed=0,1", "eval.episodes=2", f"hydra/launcher={launcher}", f"hydra.sweep.dir={launcher}")
        results.append([read(project / launcher / f"seed={seed}" / "summary.json")["eval_return"] for seed in (0, 1)])
    assert results[0] == results[1] == results[2] and results[0][0] != results[0][1]
    limits = yaml.safe_load((project / "submitit_local" / "multirun.yaml").read_text())["hydra"]
    assert limits["sweeper"]["max_batch_size"] <= os.cpu_count() and limits["launcher"]["timeout_min"] > 30 * 24 * 60
    assert "<td>IWFQI</td><td>2</td>" in mftorch.report(project / "joblib").read_text()


def test_a_sweep_that_lacks_a_later_option_goes_on_unless_that_is_set(tmp_path):
    small = ["env=puddle_drift", "learner=mc", "budget.steps=5", "eval.episodes=1", *SMALL]
    first = sweep_job(compose(small), tmp_path, ".", tmp_path / "shared")
    saved = yaml.safe_load((tmp_path / "config.yaml").read_text())
    del saved["env"]["workers"], saved["learner"]["epsilon"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(saved))
    assert sweep_job(compose(small), tmp_path, ".", tmp_path / "shared") == first is not None
    assert sweep_job(compose([*small, "learner.epsilon=0.7"]), tmp_path, ".", tmp_path / "shared") is None


def test_what_was_set_aside_is_in_the_summary_the_console_and_the_report(tmp_path):
    class Wary(mftorch.MC):
        def update(self, rng):
            self.set_aside = ["old <plant>"]
            return super().update(rng)

    mftorch.run(quick(Wary, line_task()), tmp_path, episodes=1, progress=False)
    summary = mftorch.resume(tmp_path, line_task(), learner=Wary, progress=False)  # which fits nothing
    assert read(tmp_path / "summary.json")["set_aside"] == ["old <plant>"]
    assert re.search("Set aside +old <plant>: misleading", result_text(summary, tmp_path))
    assert "set aside, as misleading: old &lt;plant&gt;." in mftorch.report(tmp_path).read_text()


def test_the_speed_benchmark_writes_markdown():
    line = [sys.executable, "-m", "scripts.speed.benchmark", "start", "--small"]
    printed = subprocess.run(line, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    assert re.search(r"^\| `mftorch --help` \| \d\.\d\d \|", printed.stdout, re.M)
