"""The README's picture: its example's hopper in the real environment, before and after the real episodes.

python -m scripts.gap.picture docs/hopper.png
"""

import re
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

import mftorch
from mftorch.experiments.threads import limited_threads

_EPISODES = 10


class Course(NamedTuple):
    seconds: np.ndarray
    metres: list[float]
    fell: bool


def course(env: gym.Env, learner: mftorch.Learner, seed: int) -> Course:
    observation, metres, fell, over = env.reset(seed=seed)[0], [0.0], False, False
    while not (fell or over):
        observation, _, fell, over, info = env.step(learner.predict(observation))
        metres.append(info["x_position"])
    return Course(np.arange(len(metres)) * env.get_wrapper_attr("dt"), metres, fell)


def stages(readme: str) -> dict[str, list[Course]]:
    """Follow the example, and play its policy once up to the line that spends real episodes and once at its end."""
    example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0]
    names: dict[str, Any] = {}
    found = {}
    for part in re.split(r"(?m)^(?=learner\.learn\()", example):
        exec(part, names)
        ledger = names["learner"].ledger
        real = f"After {ledger.high_episodes} real episodes ({ledger.high_steps:,} steps)"
        played = [course(names["robot"], names["learner"], seed) for seed in range(_EPISODES)]
        found[real if ledger.high_steps else "Trained in the simulator alone"] = played
    return found


def draw(found: dict[str, list[Course]], path: Path) -> None:
    figure = Figure((7, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for (label, courses), colour in zip(found.items(), ("#d55e00", "#0072b2"), strict=True):
        for number, (seconds, metres, fell) in enumerate(courses):
            axes.plot(seconds, metres, color=colour, linewidth=1, label=None if number else label)
            if fell:
                axes.plot(seconds[-1], metres[-1], "x", color=colour)
    axes.plot([], [], "kx", label="Fell over")
    axes.set(xlabel="Seconds", ylabel="Metres covered", title=f"{_EPISODES} test episodes of the real hopper")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    text = Path("README.md").read_text()
    with limited_threads(1), TemporaryDirectory() as scratch, chdir(scratch):
        played = stages(text)
    draw(played, Path(sys.argv[1]))
