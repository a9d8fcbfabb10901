import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from worlds import Boiler, boiler_task

import mftorch

READING = {"temperature": [300.0], "level": [5.0]}


@pytest.mark.parametrize(
    ("names", "header"),
    [
        (None, ("temperature", "level")),
        (["temperature", "level"], ("temperature", "level")),
        (["level", "temperature"], ("temperature", "level")),  # a key's own name finds its key
        (["kelvin", "metres"], ("kelvin", "metres")),  # other names follow the space's order
        (["temperature", "metres"], ("temperature", "metres")),
        (["level", "kelvin"], ("kelvin", "level")),
    ],
)
def test_a_state_is_the_same_live_and_from_a_file(tmp_path, names, header):
    hot, full = header
    (path := tmp_path / "log.csv").write_text(
        f"{hot},{full},action,reward,next_{hot},next_{full},terminated\n300,5,0,1,301,6,0\n"
    )
    task = boiler_task(observation_names=names, periodic={hot: 400}, target=path)
    np.testing.assert_array_equal(task.target.states[0], task.observations.encode_one(READING))
    by_name = dict(zip(task.layout.names, zip(task.target.states[0], task.layout.periods, strict=True), strict=True))
    assert by_name == {hot: (300, 400), full: (5, 0)}


def test_an_index_follows_the_space_and_survives_saving(tmp_path):
    task = boiler_task(observation_names=["kelvin", "metres"], periodic={0: 400})
    mftorch.MC(task).save(tmp_path / "policy.pt")
    for layout in (task.layout, mftorch.load(tmp_path / "policy.pt").task.layout):
        assert (layout.names, layout.high.tolist(), layout.periods.tolist()) == (
            ("metres", "kelvin"),
            [10, 400],
            [0, 400],
        )


def test_a_released_run_with_swapped_names_keeps_its_meaning(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored" / "v2_dict", tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose(mftorch.load(folder).q_values(expected["observations"]), expected["values"], rtol=1e-4)
    with pytest.warns(mftorch.MftorchWarning, match="keeps them"):
        loaded = mftorch.load(folder, boiler_task())
        assert mftorch.resume(folder, boiler_task(), episodes=3, progress=False)["high_steps"] == 3 * Boiler.limit
    np.testing.assert_allclose(loaded.q_values(expected["observations"]), expected["values"], rtol=1e-4)
    np.testing.assert_array_equal(boiler_task(target=folder).target.states[:20], expected["states"])
