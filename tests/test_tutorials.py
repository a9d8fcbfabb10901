"""Each tutorial is run as written."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mftorch import read_transitions, report
from mftorch.experiments.evaluation import online
from mftorch.models import neural_linear
from mftorch.solvers import departure, grid
from mftorch.solvers.correcting_ppo import CorrectingPPO
from mftorch.transfer import cheap_episodes, looping


def test_from_logs_to_a_release_table(follow, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(grid, "_MOST_STEPS", 1_500_000)
    outputs, _ = follow("docs/tutorial-logs.md")
    table = pd.read_csv("releases.csv", index_col=["level", "inflow"])
    assert len(table) == 30 and list(table)[::11] == ["Jan", "Dec"]
    assert (table.loc[10, 2] <= 3).all() and table.loc[(90, 20), "Feb"] == 20 and table.loc[(50, 2), "Aug"] == 5
    marked = pd.read_csv("releases.marked.csv", index_col=["level", "inflow"], dtype={"Jul": str}).loc[50, "Jul"]
    assert marked.str.startswith("*").tolist() == [False, True, True]
    assert outputs[-1] in ("release 1.0\n", "release 3.0\n")
    page = Path("alder/report.html").read_text()
    assert page.count("<img") == 3 and "dropped before a gap in time" in page and "Final return" not in page


def test_from_a_controller_to_an_exported_better_one(follow, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(cheap_episodes, "MOST_STEPS", 12_000)
    monkeypatch.setattr(neural_linear, "MOST_UPDATES", 500)
    monkeypatch.setitem(looping._MODEL_STEPS, "ppo", 130_000)
    monkeypatch.setattr(CorrectingPPO, "later_steps", 20_000)
    monkeypatch.setattr(departure, "_STEPS", 4000)
    monkeypatch.setattr(online, "LOW_PER_HIGH", 3)
    follow("docs/tutorial-simulator.md")
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["high_episodes"], summary["eval_steps"], summary["eval_return"]) == (3, 1200, None)
    steps = read_transitions("run")
    assert len(steps) == 180 and abs(np.diff(steps.actions.reshape(3, 60))).max() <= 3
    (result,) = json.loads(Path("run/evaluations.json").read_text())["evaluations"]
    assert result["lead"]["low"] > 0 and Path("both.png").exists()
    page = report("run").read_text()
    assert "The policy is better than the controller" in page and "crossed in 0 real steps" in page
