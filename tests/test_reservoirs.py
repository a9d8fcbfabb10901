import runpy
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="module")
def folsom(public_data):
    model = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "reservoirs_model.py"))
    return model["Folsom"](public_data / "reservoirs")


def test_replaying_the_recorded_releases_gives_the_recorded_storage(folsom):
    seen = []

    def recorded(observations):
        seen.append(observations[0, 0])
        return folsom.outflow[[len(seen)]]

    costs = folsom.replay(recorded, np.array([0]), 730)
    assert np.abs(seen - folsom.storage[:730]).max() < 0.01 * 975_000
    assert costs.sum() == pytest.approx(folsom.replay(None, np.array([0]), 730).sum(), rel=0.05)


def test_the_task_holds_two_years_of_weeks_and_scores_the_others(folsom):
    task = folsom.task(2004, ["SHA"])
    assert len(task.target) in (103, 104) and list(task.sources) == ["SHA"]
    assert set(task.target.states[:, 0]) <= set(folsom.storage[np.isin(folsom.year, (2004, 2005))])
    others = folsom.replay(None, np.array([0]), 7304)[0][~np.isin(folsom.year[:-1], (2004, 2005))]
    assert folsom.yearly_cost(None, 2004) == pytest.approx(others.sum() / 18, rel=1e-3)
