"""The manual's examples. A block marked `python` runs as it stands; one marked `py` is a fragment."""

import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from worlds import Line, line_task, quick

import mftorch
from mftorch import settings

ROOT = Path(__file__).parents[1]


def run_examples(page):
    names = {"__name__": "mine"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), names)
    return names


def test_the_readmes_example_swings_the_pendulum_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("README.md")["learner"].evaluate(5).mean() > -400  # random torques give about -1200


@pytest.mark.parametrize("name", ["DoubleFQI", "ClassifierWeights", "FixedAlpha"])
def test_a_subclass_learns_and_resumes(name, tmp_path):
    kind = run_examples("docs/subclassing.md")[name]
    mftorch.run(quick(kind, line_task(), round_episodes=10, epsilon=1.0), tmp_path, episodes=10, progress=False)
    mftorch.resume(tmp_path, line_task(), episodes=20, learner=kind, progress=False)
    assert Line().solved_by(mftorch.load(tmp_path))


class Camera(Line):
    """Line, seen as a bright spot that crosses a 9 by 9 image."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (9, 9), np.uint8)

    def observe(self, x):
        spots = 255 * np.exp(-(((np.linspace(-1, 1, 9) - np.reshape(x, (-1, 1))) / 0.3) ** 2))
        images = (spots[:, None] * np.hanning(9)[:, None]).astype(np.uint8)
        return images if np.ndim(x) else images[0]

    def move(self, state, action):
        return super().move(self.position(state), action)

    @staticmethod
    def position(image):
        return np.array([np.average(np.linspace(-1, 1, 9), weights=image[4])])


def test_mfmc_learns_from_images_with_the_convolutional_network():
    network = run_examples("docs/subclassing.md")["convolutions"]
    task = mftorch.Task(Camera(), Camera(), gamma=0.8)
    assert Camera().solved_by(quick(mftorch.MFMC, task, q=mftorch.Network(network, steps=15)).learn(episodes=4))


def test_every_option_is_in_the_manual():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [
        item.name for kind in settings.CONFIGS.values() for item in fields(kind) if f"`{item.name}`" not in page
    ] == []


def test_every_link_leads_to_a_file():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)
