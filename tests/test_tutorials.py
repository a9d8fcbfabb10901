"""Each tutorial is run as written."""

import json
from pathlib import Path

import pandas as pd
import pytest

from mftorch import read_transitions
from mftorch.solvers import grid
from mftorch.solvers.q_lambda import QLambda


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


def test_from_a_pilot_to_a_measured_policy(follow, monkeypatch):
    monkeypatch.setattr(QLambda, "least_steps", 20_000)
    monkeypatch.setattr(QLambda, "later_steps", 50_000)
    follow("docs/tutorial-simulator.md")
    summary = json.loads(Path("heater/summary.json").read_text())
    assert (summary["high_episodes"], summary["eval_steps"], summary["eval_return"]) == (14, 300, None)
    assert len(read_transitions("heater")) == summary["high_steps"] == 210
    (result,) = json.loads(Path("heater/evaluations.json").read_text())["evaluations"]
    assert result["value"]["high"] - result["value"]["low"] < 0.8 * (result["plain"]["high"] - result["plain"]["low"])
    table = pd.read_csv("for_the_rig.csv", index_col="temperature")["action"]
    assert (table[40], table[80]) == (2, 0)
