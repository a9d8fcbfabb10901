import csv
import json

import numpy as np
import pytest
from gymnasium import spaces

import mftorch
from mftorch import InputError
from mftorch.cli.export import main

onnxruntime = pytest.importorskip("onnxruntime")


def rows(path):
    return list(csv.reader(path.read_text().splitlines()))


def run(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def low_water(observation):
    return [True, True, observation[0] > 1e8 + 0.5, True]


@pytest.fixture(scope="module")
def lake():
    """Levels near 1e8. Releasing 30 pays most, and otherwise 2.5 in the first half of the year. 99 has no data."""
    rng = np.random.default_rng(0)
    states, actions = np.c_[1e8 + rng.random(900), rng.uniform(1, 366, 900)], rng.choice([0.1, 2.5, 30], 900)
    rewards = 3.0 * (actions == 30) + (actions == 2.5) * np.sin(2 * np.pi * states[:, 1] / 365)
    task = mftorch.Task(
        target=mftorch.Transitions(states, actions, rewards, states, np.ones(900)),
        observation_names=["=1+1", "day_of_year"],
        periodic={"day_of_year": 365.2425},
        action_space=spaces.Box(0, 99, (), np.float32),
        action_levels=[0.1, 2.5, 30, 99],
        action_mask=low_water,
    )
    with pytest.warns(mftorch.MftorchWarning, match="action 99"):
        return mftorch.FQI(task, q=mftorch.Network(steps=20), fill=0, iterations=6).fit()


def test_a_table_of_level_by_month_in_the_users_units_obeys_the_mask(lake, tmp_path):
    mftorch.export_table(lake, tmp_path / "table.csv", {"=1+1": [1e8 + 0.25, 1e8 + 0.75]})
    header, low, high = rows(tmp_path / "table.csv")
    assert header[:3] == ["'=1+1", "Jan", "Feb"] and len(header) == 13
    assert (low[0], low[2:6], low[8:12]) == ("100000000.25", ["2.5"] * 4, ["0.1"] * 4)
    assert high[1:] == ["30"] * 12


def test_the_default_grid_stays_within_the_samples(lake, tmp_path):
    mftorch.export_table(lake, tmp_path / "table.csv", {"Day of year": 90})
    header, *body = rows(tmp_path / "table.csv")
    assert header[1:] == ["day_of_year", "action"]
    assert [float(row[0]) for row in body] == [1e8 + tenths / 10 for tenths in range(1, 10)]
    with pytest.raises(InputError, match="Did you mean 'day_of_year'"):
        mftorch.export_table(lake, tmp_path / "table.csv", {"day_of_yaer": 1})


def test_the_default_grid_of_a_skewed_column_covers_the_usual_values_and_the_flood(tmp_path):
    inflow = np.r_[np.linspace(500, 3000, 199), 36_000][:, None]
    logs = mftorch.Transitions(inflow, np.arange(200) % 2, np.zeros(200), inflow, np.ones(200))
    learner = mftorch.FQI(mftorch.Task(target=logs))
    learner.values = lambda states: np.zeros((len(states), 2))
    mftorch.export_table(learner, tmp_path / "table.csv")
    grid = np.array([float(row[0]) for row in rows(tmp_path / "table.csv")[1:]])
    assert grid[0] < 750 and (grid <= 3000).sum() >= 5 and grid[-1] >= 30_000 and not (grid % 10).any()


def test_onnx_holds_the_scaling_and_the_actions_and_cannot_run_without_the_mask(lake, tmp_path):
    path = tmp_path / "policy.onnx"
    assert mftorch.export_onnx(lake, path) == ["observations", "legal"]
    states = lake.target.states
    actions, values = run(path, observations=states, legal=np.array([low_water(state) for state in states]))
    assert np.allclose(values, lake.q_values(states), atol=1e-3) and (values[:, 3] == -np.inf).all()
    assert (actions == lake.predict(states)).mean() > 0.995
    assert np.array_equal(actions == 30, states[:, 0] > 1e8 + 0.5)
    with pytest.raises(ValueError, match="legal"):
        run(path, observations=states)
    facts = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert json.loads(facts["observation_names"]) == ["=1+1", "day_of_year"]


def test_onnx_of_labels_beside_numbers_and_actions_of_two_parts(tmp_path):
    rng = np.random.default_rng(0)
    seen, actions = {"mode": rng.integers(3, 5, 400), "x": rng.random((400, 1))}, rng.integers(2, size=(400, 2))
    logs = mftorch.Transitions(seen, actions, (actions[:, 0] == seen["mode"] - 3) + actions[:, 1], seen, np.ones(400))
    space = spaces.Dict({"x": spaces.Box(0, 1), "mode": spaces.Discrete(2, start=3)})
    task = mftorch.Task(target=logs, observation_space=space, action_space=spaces.MultiDiscrete([2, 2]))
    learner = mftorch.FQI(task, q=mftorch.Network(steps=20), fill=0, iterations=6).fit()
    mftorch.export_onnx(learner, tmp_path / "policy.onnx")
    assert run(tmp_path / "policy.onnx", observations=[[3, 0.5], [4, 0.5]])[0].tolist() == [[0, 1], [1, 1]]
    mftorch.export_table(learner, tmp_path / "table.csv", {"x": 0.5})
    assert (tmp_path / "table.csv").read_text() == "mode,x,action_0,action_1\n3,0.5,0,1\n4,0.5,1,1\n"


def labelled(q, **options):
    """Observations from 10 to 13, and actions from -1 to 1 of which -1 pays most."""
    seen, actions = np.repeat(np.arange(10, 14), 3), np.tile([-1, 0, 1], 4)
    logs = mftorch.Transitions(seen, actions, -1.0 * actions, seen, np.ones(12))
    return mftorch.FQI(mftorch.Task(target=logs, **options), q=q).fit()


@pytest.mark.parametrize("q", [mftorch.Network(steps=0), mftorch.Table()], ids=["network", "table"])
def test_the_command_keeps_labels_that_do_not_start_at_zero(q, tmp_path):
    labelled(q).save(tmp_path / "policy.pt")
    main([str(tmp_path / name) for name in ("policy.pt", "table.csv", "policy.onnx")] + ["--grid", "obs=10:12:2"])
    assert rows(tmp_path / "table.csv") == [["obs", "action"], ["10", "-1"], ["12", "-1"]]
    assert run(tmp_path / "policy.onnx", observations=[[10.0], [13.0]])[0].tolist() == [-1, -1]
    with pytest.raises(Exception, match="out of data bounds"):
        run(tmp_path / "policy.onnx", observations=[[9.0]])


def test_a_mask_on_discrete_states_is_inside_the_files(tmp_path):
    learner = labelled(mftorch.Network(steps=0), action_mask=lambda seen: [seen < 12, seen < 13, seen < 13])
    assert mftorch.export_onnx(learner, tmp_path / "policy.onnx") == ["observations"]
    assert run(tmp_path / "policy.onnx", observations=[[11.0], [12.0]])[0].tolist() == [-1, 0]
    mftorch.export_table(learner, tmp_path / "table.csv")
    assert [row[1] for row in rows(tmp_path / "table.csv")[1:]] == ["-1", "-1", "0", ""]
    learner.save(tmp_path / "policy.pt")
    with pytest.raises(InputError, match="describe its task"):
        main([str(tmp_path / "policy.pt"), str(tmp_path / "other.csv")])


def test_onnx_fails_on_each_input_that_predict_refuses(lake, tmp_path):
    mftorch.export_onnx(lake, tmp_path / "lake.onnx")
    states = np.indices((4, 4)).reshape(2, -1).T
    task = mftorch.Task(
        target=mftorch.Transitions(states, states[:, 1] % 2, np.ones(16), states[::-1], np.zeros(16)),
        observation_space=spaces.MultiDiscrete([4, 4]),
        action_mask=lambda observation: [observation[0] < 3] * 2,
    )
    mftorch.export_onnx(labelled := mftorch.FQI(task).fit(), tmp_path / "labels.onnx")
    assert run(tmp_path / "labels.onnx", observations=np.array([[1.0, 3.0]]))[0] == labelled.predict([1, 3])
    for state in ([1, 7], [1, 1.9999999], [3, 0], [np.nan, 0]):
        with pytest.raises(InputError):
            labelled.predict(state)
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(tmp_path / "labels.onnx", observations=np.array([state], float))
    for level, legal in ((np.nan, True), (np.inf, True), (1e8, False)):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(tmp_path / "lake.onnx", observations=np.array([[level, 9.0]]), legal=np.full((1, 4), legal))
