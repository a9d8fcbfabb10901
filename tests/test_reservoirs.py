import runpy
from pathlib import Path

import numpy as np
import pytest

import mftorch


@pytest.fixture(scope="module")
def folsom(public_data):
    model = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "logs" / "reservoirs_model.py"))
    return model["Folsom"](public_data / "reservoirs")


def test_replaying_the_recorded_releases_gives_the_recorded_storage(folsom):
    seen = []

    def recorded(observations):
        seen.append(observations[0, 0])
        return folsom.outflow[[len(seen)]]

    costs = folsom.replay(recorded, np.array([0]), 730)
    assert np.abs(seen - folsom.storage[:730]).max() < 0.01 * 975_000
    assert costs.sum() == pytest.approx(folsom.replay(None, np.array([0]), 730).sum(), rel=0.05)


def test_the_task_holds_two_years_and_learns_their_evaporation(folsom):
    task = folsom.task(2004, [2004, 2005, 2010], dynamics=folsom.balance)
    assert len(task.target) == 730 and [len(source) for source in task.sources.values()] == [730 + 364] * 2
    assert set(task.target.states[:, 0]) <= set(folsom.storage[np.isin(folsom.year, (2004, 2005))])
    (found,) = task.equations.agreements
    assert found.error == pytest.approx(
        1.98347 * folsom.evaporation[np.isin(folsom.year, (2004, 2005))].mean(), rel=0.1
    )
    assert found.remaining < found.error / 2


def test_the_products_replay_agrees_with_the_studys(folsom):
    task = folsom.task(2013, [], dynamics=folsom.balance, controller=lambda seen: folsom.hedge(seen[None])[0])
    learner = mftorch.FQI(task)
    learner.values = lambda states: np.eye(11)[[3] * len(states)]
    replay = mftorch.evaluate_replay(learner, ["2014-10", "2016-09"])
    assert replay.periods == ["2014-10", "2015-10"]
    first = np.flatnonzero(folsom.year == 2015)[:1]
    for name, policy in (("controller", folsom.hedge), ("recorded operation", None)):
        assert sum(replay.costs[name]) == pytest.approx(folsom.replay(policy, first, 730).sum(), rel=0.03)
