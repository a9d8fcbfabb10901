from pathlib import Path

import numpy as np
import pytest

from mftorch.experiments.evaluation.comparison import Comparison
from mftorch.experiments.results import RETURN, STEP, Results, RunRecord


def compared(ours, alone, noise=0.01):
    """Ten seeds of two learning curves, logged at 100, 200, 300 and 400 steps."""
    rng, runs = np.random.default_rng(0), []
    for name, curve in (("IWFQI", ours), ("high fidelity alone", alone)):
        for seed in range(10):
            returns = curve + noise * rng.normal(size=4)
            metrics = {STEP: 100.0 * np.arange(1, 5), RETURN: returns}
            runs.append(RunRecord(Path(), name, seed, {"eval_return": returns[-1], "high_steps": 400}, None, metrics))
    return Comparison(Results(Path(), "comparison", runs))


def test_steps_saved_by_hand():
    comparison = compared([2, 6, 8, 9], [0, 1, 3, 5])
    verdict, saving = comparison.headline()
    assert comparison.rows[1].difference.estimate == pytest.approx(4, abs=0.02)
    assert verdict.startswith("The cheap data helped") and "saved: 200 [200, 200]." in saving


def test_noise_is_not_significant():
    assert all("not significant" in sentence for sentence in compared([5] * 4, [5] * 4, noise=1).headline())


def test_harm_is_said_plainly():
    verdict, saving = compared([4, 4, 4, 4], [0, 1, 3, 9]).headline()
    assert verdict.startswith("The cheap data did harm") and saving == "No high-fidelity steps were saved."
