"""Each tutorial is run as written: its titled blocks are files, its `sh` blocks are commands, and each line of a
`text` block must appear in the output of the command before it."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest

from mftorch import read_transitions
from mftorch.cli.main import main

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(name):
        blocks = re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', (DOCS / name).read_text(), re.M | re.S)
        outputs = []
        for language, title, body in blocks:
            if title:
                Path(title).parent.mkdir(parents=True, exist_ok=True)
                Path(title).write_text(body)
                continue
            for line in body.splitlines():
                if language == "text":
                    assert line in outputs[-1]
                    continue
                program, *arguments = shlex.split(line)
                monkeypatch.setattr(sys, "argv", arguments if program == "python" else [program, *arguments])
                runpy.run_path(arguments[0]) if program == "python" else main()
                outputs.append(capsys.readouterr().out)
        return outputs

    return run


def test_from_logs_to_a_release_table(follow):
    pytest.importorskip("onnxruntime")
    outputs = follow("tutorial-logs.md")
    table = pd.read_csv("releases.csv", index_col="level")
    assert list(table.index) == list(range(10, 101, 10)) and list(table)[::11] == ["Jan", "Dec"]
    assert (table.loc[10] <= 5).all() and table.loc[90, "Feb"] == 14 and table.loc[50, "Apr"] == 8
    assert outputs[-1] in ("release 2.0\n", "release 5.0\n")


def test_from_a_pilot_to_a_measured_policy(follow):
    follow("tutorial-simulator.md")
    summary = json.loads(Path("heater/summary.json").read_text())
    assert (summary["high_episodes"], summary["eval_steps"], summary["eval_return"]) == (14, 300, None)
    assert len(read_transitions("heater")) == summary["high_steps"] == 210
    (result,) = json.loads(Path("heater/evaluations.json").read_text())["evaluations"]
    assert result["value"]["high"] - result["value"]["low"] < 0.8 * (result["plain"]["high"] - result["plain"]["low"])
    table = pd.read_csv("for_the_rig.csv", index_col="temperature")["action"]
    assert (table[40], table[80]) == (2, 0)
