"""The manual's examples. manual.py says how a page is followed."""

import csv
import json
import re
import shlex
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from manual import ROOT, blocks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mftorch
from mftorch import settings
from mftorch.cli.config import Line, check_values
from mftorch.cli.main import COMMANDS

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
OWN_TESTS = ["README.md", "docs/subclassing.md", "docs/tutorial-logs.md", "docs/tutorial-simulator.md"]
SMALL = {"steps": 15, "width": 16, "centres": 40, "iterations": 12, "low_steps": 1000, "fill": 0}


@pytest.fixture
def small_fits(monkeypatch, quick_tuning):
    """Every learner and network is small, whether Python or the command line makes it."""
    usual = settings.Options.of.__func__

    def of(kind, owner, given):
        return usual(kind, owner, given | {item.name: SMALL[item.name] for item in fields(kind) if item.name in SMALL})

    monkeypatch.setattr(settings.Options, "of", classmethod(of))


def test_the_readmes_example_finds_the_robots_constants(follow, small_fits, quick_critics):
    pytest.importorskip("mujoco")
    assert follow("README.md")[1]["learner"].parameters == pytest.approx({"torso": 1.5, "motors": 0.8}, rel=0.02)


@pytest.mark.parametrize("page", [page for page in PAGES if page not in OWN_TESTS])
def test_a_page_can_be_followed(page, follow, small_fits, quick_loops):
    if page in ("docs/exporting.md", "docs/plants.md"):
        pytest.importorskip("onnxruntime")
    follow(page)


def test_the_subclasses_log_save_resume_and_keep_the_contract(follow, small_fits, monkeypatch):
    monkeypatch.setitem(SMALL, "low_steps", 3000)  # for the images
    _, names = follow("docs/subclassing.md")
    runs = {"double": ("DoubleFQI", 3), "classifier": ("ClassifierWeights", 2), "shrunk": ("ShrunkAlpha", 2)}
    for name, expected in (runs | {"images": ("MFMC", 3), "trend": ("MFMC", 1)}).items():
        summary = json.loads(Path("runs", name, "summary.json").read_text())
        assert (summary["learner"], summary["high_episodes"]) == expected
        assert "eval/mean_reward" in EventAccumulator(f"runs/{name}").Reload().Tags()["scalars"]
    with Path("runs/shrunk/metrics.csv").open(newline="") as file:
        assert "control_variate/change" in next(csv.reader(file))
    edges = np.array([names["camera"].Camera().show(spot) for spot in ([1, 4.5], [8, 4.5], [4.5, 1], [4.5, 8])])
    assert names["policy"].predict(edges).tolist() == [0, 1, 2, 3]
    assert all(len(body.splitlines()) < 30 for _, title, body in blocks("docs/subclassing.md") if title)

    from classifier import ClassifierWeights
    from shrunk import ShrunkAlpha

    for kind in (ClassifierWeights, ShrunkAlpha):
        mftorch.check_learner(kind)


@pytest.mark.parametrize("page", PAGES)
def test_commands_that_are_not_run_name_real_options(page):
    lines = [line for language, _, body in blocks(page) if language == "bash" for line in body.splitlines()]
    for program, *words in filter(None, (shlex.split(line, comments=True) for line in lines)):
        if program == "mftorch" and "--config-dir" not in words and words[0] not in set(COMMANDS) - {"compare"}:
            check_values(Line([word for word in words if "=" in word]).compose())


def test_every_option_is_in_the_manual():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [
        item.name for kind in settings.CONFIGS.values() for item in fields(kind) if f"`{item.name}`" not in page
    ] == []


def test_every_link_leads_to_a_file_and_a_heading():
    for page in (ROOT / name for name in PAGES):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings], (
                page,
                anchor,
            )


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in (ROOT / "README.md").read_text()] == []
